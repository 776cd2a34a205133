"""Converts a caller's arguments to what a custom op takes, and the op's results to what the caller gets.

torch.compile traces all of this code.
"""

import math
from typing import Any

import torch
from torch import Tensor

from nvfp4 import QuantizedTensor
from nvfp4.reference.arrays import RESULT_DTYPES, result_dtype

_DTYPE_NAMES = {getattr(torch, name): name for name in RESULT_DTYPES}


class _Traced(QuantizedTensor):
    """A QuantizedTensor that skips its checks while it is traced, when it has no values to check.

    The op that fills it checks them.
    """

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            super().__post_init__()


def quantized(parts: list[Tensor], **fields: Any) -> QuantizedTensor:
    """Builds a QuantizedTensor from an op's list of codes, block scales and global scale."""
    codes, scales, global_scale = parts
    if torch.compiler.is_compiling():
        return _Traced(codes, scales, global_scale, **fields)
    q = QuantizedTensor(codes, scales, global_scale, **fields)
    # As a number the scale would cut the autograd graph, and a backward pass would succeed in silence.
    if global_scale.requires_grad:
        object.__setattr__(q, "global_scale", global_scale)
    return q


def check_tensor(value: Any, argument: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} is a {type(value).__name__}; pass a torch tensor")
    if hasattr(type(value), "to_local"):
        raise TypeError(
            f"{argument} is a DTensor, whose values are not in plain memory; pass {argument}.to_local()"
        )
    return value


def optional_tensor(value: Any) -> Tensor | None:
    """Returns the value as a tensor, or None. Values on the host stay there, where they are checked."""
    return value if value is None or isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")


def scale_tensor(value: Any, argument: str, beside: Tensor) -> Tensor | None:
    if not isinstance(value, int | float):
        return optional_tensor(value)
    if not (0 < value < math.inf or (argument == "amax" and value == 0)):
        raise ValueError(f"{argument}={value} must be positive and finite; leave it out to have it found")
    # A host tensor in a compiled graph would keep that graph from being captured.
    device = beside.device if torch.compiler.is_compiling() else "cpu"
    return torch.full((), value, dtype=torch.float32, device=device)


def spread(x: Any, argument: str = "x") -> tuple[Any, ...]:
    """Returns a float tensor or a QuantizedTensor as the first six arguments of an op."""
    if not isinstance(x, QuantizedTensor):
        return check_tensor(x, argument), None, None, None, "", ""
    if not isinstance(x.codes, Tensor):
        raise TypeError(f"{argument}.codes is a {type(x.codes).__name__}; quantize a torch tensor")
    offsets = optional_tensor(x.expert_offsets)
    return x.codes, x.scales, optional_tensor(x.global_scale), offsets, x.format, x.global_kind


def dtype_string(dtype: Any, argument: str) -> str:
    if isinstance(dtype, torch.dtype) and dtype in _DTYPE_NAMES:
        return _DTYPE_NAMES[dtype]
    return dtype if isinstance(dtype, str) and dtype in RESULT_DTYPES else result_dtype(dtype, argument)


def out_dtype_string(dtype: Any, x: Tensor) -> str:
    """Returns the name of the result's dtype. The default is x's own, or float32 if x holds codes."""
    return _DTYPE_NAMES.get(x.dtype, "float32") if dtype is None else dtype_string(dtype, "out_dtype")
