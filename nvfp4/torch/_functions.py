"""The functions that torch can trace. They are `nvfp4`'s own as custom ops, without `out` and `stream`."""

from typing import Any

import torch
from torch import Tensor

from nvfp4 import PackedWeights, QuantizedTensor
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.recipes import RECIPES
from nvfp4.reference.tensor import check_choice
from nvfp4.torch import _ops  # noqa: F401 (registers them)
from nvfp4.torch._arguments import (
    check_tensor,
    dtype_string,
    optional_tensor,
    out_dtype_string,
    quantized,
    scale_tensor,
    spread,
)
from nvfp4.torch._autograd import StraightThrough
from nvfp4.torch._handles import handle_and_n


def _operation(
    op: Any,
    x: Any,
    w: PackedWeights,
    *activation: Any,
    expert_offsets: Any = None,
    out_dtype: Any = None,
    out_global_scale: Any = None,
    out_global_kind: str = "multiply",
    out_recipe: str | None = None,
    split_k: int | None = None,
) -> list[Any]:
    parts, offsets = spread(x), optional_tensor(expert_offsets)
    quantizes = isinstance(out_dtype, str) and out_dtype == "nvfp4"
    dtype = "nvfp4" if quantizes else out_dtype_string(out_dtype, parts[0])
    scale = scale_tensor(out_global_scale, "out_global_scale", parts[0])
    output = dtype, scale, out_global_kind, out_recipe
    results = op(*parts, *handle_and_n(w, "w"), offsets, *output, split_k, *activation)
    if not quantizes:
        return results
    if offsets is None and w.experts is not None:
        offsets = parts[3]
    return [
        quantized(results[i : i + 3], global_kind=out_global_kind, expert_offsets=offsets)
        for i in range(0, len(results), 3)
    ]


def gemm(x: Any, w: PackedWeights, *, activation: str | None = None, **options: Any) -> Any:
    """Runs `nvfp4.gemm` as a custom op, with `w` from `nvfp4.torch.pack`."""
    return _operation(torch.ops.nvfp4.gemm.default, x, w, activation, **options)[0]


def gate_up(x: Any, w: PackedWeights, **options: Any) -> tuple[Any, Any]:
    """Runs `nvfp4.gate_up` as a custom op, with `w` from `nvfp4.torch.pack`."""
    gate, up = _operation(torch.ops.nvfp4.gate_up.default, x, w, **options)
    return gate, up


def gate_up_swiglu(
    x: Any,
    w: PackedWeights,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    **options: Any,
) -> Any:
    """Runs `nvfp4.gate_up_swiglu` as a custom op, with `w` from `nvfp4.torch.pack`."""
    return _operation(torch.ops.nvfp4.gate_up_swiglu.default, x, w, limit, alpha, beta, **options)[0]


def gate_up_geglu(x: Any, w: PackedWeights, **options: Any) -> Any:
    """Runs `nvfp4.gate_up_geglu` as a custom op, with `w` from `nvfp4.torch.pack`."""
    return _operation(torch.ops.nvfp4.gate_up_geglu.default, x, w, **options)[0]


def _block_arguments(
    x: Any,
    w_gate_up: PackedWeights,
    w_down: PackedWeights,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation_format: str | None = None,
    x_global_scale: Any = None,
    hidden_global_scale: Any = None,
    global_kind: str = "multiply",
    recipe: str | None = None,
    out_dtype: Any = None,
    split_k: int | None = None,
) -> tuple[Any, ...]:
    parts = spread(x)
    return (
        *parts,
        *handle_and_n(w_gate_up, "w_gate_up"),
        *handle_and_n(w_down, "w_down"),
        *(limit, alpha, beta, activation_format),
        scale_tensor(x_global_scale, "x_global_scale", parts[0]),
        scale_tensor(hidden_global_scale, "hidden_global_scale", parts[0]),
        *(global_kind, recipe, out_dtype_string(out_dtype, parts[0]), split_k),
    )


def mlp(
    x: Any,
    w_gate_up: PackedWeights,
    w_down: PackedWeights,
    *,
    activation: str = "swiglu",
    expert_offsets: Any = None,
    **options: Any,
) -> Tensor:
    """Runs `nvfp4.mlp` as a custom op, with weights from `nvfp4.torch.pack`."""
    arguments = _block_arguments(x, w_gate_up, w_down, **options)
    return torch.ops.nvfp4.mlp.default(*arguments, optional_tensor(expert_offsets), activation)


def moe(
    x: Any,
    w_gate_up: PackedWeights,
    w_down: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "swiglu",
    **options: Any,
) -> Tensor:
    """Runs `nvfp4.moe` as a custom op, with weights from `nvfp4.torch.pack`."""
    routing = check_tensor(topk_ids, "topk_ids"), check_tensor(topk_weights, "topk_weights")
    return torch.ops.nvfp4.moe.default(
        *_block_arguments(x, w_gate_up, w_down, **options), *routing, activation
    )


def quantize(
    x: Tensor,
    format: str = "nvfp4",
    *,
    recipe: str | None = None,
    method: str = "nearest",
    hessian: Any = None,
    amax: Any = None,
    global_scale: Any = None,
    global_kind: str = "multiply",
    check_finite: bool | None = None,
    expert_offsets: Any = None,
) -> QuantizedTensor:
    """Runs `nvfp4.quantize` as a custom op."""
    check_choice("format", format, FORMATS)
    x, offsets = check_tensor(x, "x"), optional_tensor(expert_offsets)
    sources = scale_tensor(amax, "amax", x), scale_tensor(global_scale, "global_scale", x)
    options = global_kind, check_finite, offsets, method, optional_tensor(hessian)
    parts = torch.ops.nvfp4.quantize.default(x, format, recipe, *sources, *options)
    if global_scale is None and recipe in RECIPES:
        global_kind = RECIPES[recipe].global_kind
    flat_shape = tuple(x.shape) if x.shape[-1] % FORMATS[format].k_unit else None
    return quantized(
        parts, format=format, global_kind=global_kind, expert_offsets=offsets, flat_shape=flat_shape
    )


def dequantize(q: QuantizedTensor, dtype: Any = "float32") -> Tensor:
    """Runs `nvfp4.dequantize` as a custom op."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q is a {type(q).__name__}, not a QuantizedTensor; call quantize")
    return torch.ops.nvfp4.dequantize.default(*spread(q, "q"), q.flat_shape, dtype_string(dtype, "dtype"))


def fake_quantize(x: Tensor, format: str = "nvfp4", **options: Any) -> Tensor:
    """Returns the values that `quantize` with these options would store, for quantization-aware training.

    They have the dtype of x. The gradient passes straight through to x, and no scale gets one.
    """
    with torch.no_grad():
        q = quantize(x, format, **options)
        values = dequantize(q, torch.float32 if x.dtype == torch.float64 else x.dtype)
    return StraightThrough.apply(x, values)
