"""The custom ops, `torch.ops.nvfp4.*`. Each calls the function of its name, so it has the same bits.

A quantized tensor is spread over six arguments, and comes back as the list [codes, scales, global scale].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import nvfp4
from nvfp4 import QuantizedTensor
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.operations import OPERATIONS
from nvfp4.reference.tensor import check_shape
from nvfp4.torch._autograd import backward, remember
from nvfp4.torch._handles import weights_of

_X = "Tensor x, Tensor? scales, Tensor? x_global, Tensor? x_offsets, str x_format, str x_kind"
_GATING = "float? limit, float alpha, float beta"
_ACTIVATION = 'str activation="swiglu"'
_OPERATION = (
    f"{_X}, Tensor w, SymInt n, Tensor? expert_offsets, str out_dtype, Tensor? out_global_scale, "
    "str out_global_kind, str? out_recipe, int? split_k"
)
_BLOCK = (
    f"{_X}, Tensor w_gate_up, SymInt hidden, Tensor w_down, SymInt n, {_GATING}, str? activation_format, "
    "Tensor? x_global_scale, Tensor? hidden_global_scale, str global_kind, str? recipe, str out_dtype, "
    "int? split_k"
)
_QUANTIZE = (
    "Tensor x, str format, str? recipe, Tensor? amax, Tensor? global_scale, str global_kind, "
    "bool? check_finite, Tensor? expert_offsets, str method, Tensor? hessian"
)


def _gather_x(
    x: Tensor, scales: Any, x_global: Any, x_offsets: Any, x_format: str, x_kind: str, **options: Any
) -> tuple[Any, dict[str, Any]]:
    if scales is not None:
        layout = {"expert_offsets": x_offsets, "flat_shape": options.pop("flat_shape", None)}
        x = QuantizedTensor(x, scales, x_global, format=x_format, global_kind=x_kind, **layout)
    return x, options


def _spread(q: QuantizedTensor, global_shape: tuple[int, ...]) -> list[Tensor]:
    """Returns a tensor's three parts, which torch requires to share no memory with any other tensor."""
    scale, device = q.global_scale, q.codes.device
    if isinstance(scale, Tensor):
        scale = scale.clone(memory_format=torch.contiguous_format)
    elif scale.size == 1:  # A copy from the host could not be captured.
        scale = torch.full((), scale.item(), dtype=torch.float32, device=device)
    else:
        scale = torch.tensor(scale, device=device)
    scales = q.scales.contiguous() if q.scales.numel() else q.scales.new_empty(q.scales.shape)
    return [q.codes.contiguous(), scales, scale.reshape(global_shape)]


def _global_shape(offsets: Tensor | None, source: Tensor | None) -> tuple[int, ...]:
    """Returns a global scale's shape. Each expert has one, unless it comes from a single number."""
    each = offsets is not None and (source is None or (source.ndim > 0 and len(source) == len(offsets)))
    return (offsets.shape[0],) if each and offsets is not None else ()


def _empty_quantized(
    x: Tensor, shape: tuple[int, ...], format: str, globals: tuple[int, ...]
) -> list[Tensor]:
    check_shape(shape, format)
    shapes = *FORMATS[format].shapes(shape), globals
    dtypes = "uint8", FORMATS[format].scale_dtype, "float32"
    return [
        x.new_empty(size, dtype=getattr(torch, dtype)) for size, dtype in zip(shapes, dtypes, strict=True)
    ]


def _result_globals(arguments: dict[str, Any]) -> tuple[int, ...]:
    given, own = arguments["expert_offsets"], arguments["x_offsets"]
    return _global_shape(own if given is None else given, arguments["out_global_scale"])


def _operation(op: str, w: Tensor, n: int, **arguments: Any) -> list[Tensor]:
    x, options = _gather_x(**arguments)
    results = getattr(nvfp4, op)(x, weights_of(w, n, arguments["x"]), **options)
    results = results if OPERATIONS[op].results > 1 else [results]
    if options["out_dtype"] == "nvfp4":
        return [part for q in results for part in _spread(q, _result_globals(arguments))]
    return [result.contiguous() for result in results]


def _fake_operation(op: str, x: Tensor, n: int, out_dtype: str, **arguments: Any) -> list[Tensor]:
    shape, results = (*x.shape[:-1], n), range(OPERATIONS[op].results)
    if out_dtype == "nvfp4":
        return [t for _ in results for t in _empty_quantized(x, shape, "nvfp4", _result_globals(arguments))]
    return [x.new_empty(shape, dtype=getattr(torch, out_dtype)) for _ in results]


def _block(op: str, w_gate_up: Tensor, hidden: int, w_down: Tensor, n: int, **arguments: Any) -> Tensor:
    x, options = _gather_x(**arguments)
    weights = weights_of(w_gate_up, hidden, arguments["x"]), weights_of(w_down, n, arguments["x"])
    return getattr(nvfp4, op)(x, *weights, **options).contiguous()


def _fake_block(x: Tensor, n: int, out_dtype: str, **_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], n), dtype=getattr(torch, out_dtype))


def _quantize_globals(
    format: str, expert_offsets: Any, amax: Any, global_scale: Any, **_: Any
) -> tuple[int, ...]:
    if format == "mxfp4":  # Its global scale is always 1.
        return ()
    return _global_shape(expert_offsets, amax if global_scale is None else global_scale)


def _quantize(x: Tensor, **options: Any) -> list[Tensor]:
    return _spread(nvfp4.quantize(x, **options), _quantize_globals(**options))


def _fake_quantize(x: Tensor, **options: Any) -> list[Tensor]:
    return _empty_quantized(x, tuple(x.shape), options["format"], _quantize_globals(**options))


def _dequantize(**arguments: Any) -> Tensor:
    q, options = _gather_x(**arguments)
    return nvfp4.dequantize(q, **options).contiguous()


def _fake_dequantize(x: Tensor, x_format: str, dtype: str, flat_shape: Any, **_: Any) -> Tensor:
    shape = flat_shape or (*x.shape[:-1], x.shape[-1] * FORMATS[x_format].per_byte)
    return x.new_empty(shape, dtype=getattr(torch, dtype))


def _register(
    op: str, arguments: str, result: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """Registers an op. The dispatcher passes arguments by position, and `run` and `fake` get names."""
    names = [argument.split()[1].split("=")[0] for argument in arguments.split(",")]

    def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
        # The dispatcher leaves out the last arguments if they have their defaults.
        return lambda *values: function(**dict(zip(names, values, strict=False)))

    schema = f"({arguments}) -> {result}"
    definition = torch.library.custom_op(f"nvfp4::{op}", by_name(run), mutates_args=(), schema=schema)
    definition.register_fake(by_name(fake))
    definition.register_autograd(partial(backward, op), setup_context=partial(remember, op, names))


for _op, _arguments in (
    ("gemm", f"{_OPERATION}, str? activation=None"),
    ("gate_up", _OPERATION),
    ("gate_up_swiglu", f"{_OPERATION}, {_GATING}"),
    ("gate_up_geglu", _OPERATION),
):
    _register(_op, _arguments, "Tensor[]", partial(_operation, _op), partial(_fake_operation, _op))
_register(
    "mlp", f"{_BLOCK}, Tensor? expert_offsets, {_ACTIVATION}", "Tensor", partial(_block, "mlp"), _fake_block
)
_register(
    "moe",
    f"{_BLOCK}, Tensor topk_ids, Tensor topk_weights, {_ACTIVATION}",
    "Tensor",
    partial(_block, "moe"),
    _fake_block,
)
_register("quantize", _QUANTIZE, "Tensor[]", _quantize, _fake_quantize)
_register("dequantize", f"{_X}, SymInt[]? flat_shape, str dtype", "Tensor", _dequantize, _fake_dequantize)
