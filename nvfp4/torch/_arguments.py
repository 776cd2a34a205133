"""A caller's arguments as a custom op takes them, and its results as the caller does. It is all traced."""

import math
from typing import Any

import torch
from torch import Tensor

from nvfp4 import QuantizedTensor
from nvfp4.reference.arrays import RESULT_DTYPES, result_dtype

_DTYPE_NAMES = {getattr(torch, name): name for name in RESULT_DTYPES}


class _Traced(QuantizedTensor):
    """Made while compiling, when there are no values to check. The op that filled it checks them."""

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            super().__post_init__()


def quantized(parts: list[Tensor], **fields: Any) -> QuantizedTensor:
    codes, scales, global_scale = parts
    if torch.compiler.is_compiling():
        return _Traced(codes, scales, global_scale, **fields)
    q = QuantizedTensor(codes, scales, global_scale, **fields)
    if global_scale.requires_grad:  # as a number it would cut the graph, and a backward would pass in silence
        object.__setattr__(q, "global_scale", global_scale)
    return q


def check_tensor(value: Any, argument: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} is a {type(value).__name__}; pass a torch tensor")
    return value


def optional_tensor(value: Any) -> Tensor | None:
    """Values on the host stay there, where they are checked."""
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
    """Floats or a QuantizedTensor, as the first six arguments of an op."""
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
    """x holds floats or codes."""
    return _DTYPE_NAMES.get(x.dtype, "float32") if dtype is None else dtype_string(dtype, "out_dtype")
