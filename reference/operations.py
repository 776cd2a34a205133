"""The operations. Each is a GEMM, a bias, perhaps the activation, and the rounding of the result.

With weights [E, N, K] each expert takes its own rows of x, as a dense call would, and later rows are +0.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.activation import ACTIVATIONS, Parameters, activate, check_gating
from nvfp4.reference.adders import Summation, as_summation
from nvfp4.reference.arrays import Array, dtype_name, float_dtype, on_device, result_dtype, to_numpy
from nvfp4.reference.encoders import recipe_name
from nvfp4.reference.experts import check_offsets
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.operands import mxfp4_misfit
from nvfp4.reference.products import pick, project
from nvfp4.reference.quantization import Request, check_given_global, quantize
from nvfp4.reference.rounding import round_result
from nvfp4.reference.tensor import (
    QuantizedTensor,
    check_choice,
    check_pairing,
    check_quantized,
    check_weight_format,
    has_group_globals,
    tensor_to_numpy,
)


class Operation(NamedTuple):
    """What one kernel computes.

    Attributes:
        weights: 1, or 2 for a gate and up pair.
        activation: its name in `ACTIVATIONS`, or None. It takes as many inputs as there are weights.
    """

    weights: int
    activation: str | None = None

    @property
    def gated(self) -> bool:
        return self.weights == 2 and self.activation is not None

    @property
    def results(self) -> int:
        return 1 if self.activation else self.weights

    @property
    def name(self) -> str:
        projection = "gate_up" if self.weights == 2 else "gemm"
        return f"{projection}_{self.activation}" if self.activation else projection

    @property
    def function(self) -> str:
        """The name of the public function that runs it."""
        return self.name if self.weights == 2 else "gemm"

    @property
    def default_parameters(self) -> Parameters:
        return ACTIVATIONS[self.activation].defaults if self.activation else ()


GEMM, GATE_UP = Operation(weights=1), Operation(weights=2)
OPERATIONS = {
    op.name: op for op in (GEMM, GATE_UP, *(Operation(a.inputs, name) for name, a in ACTIVATIONS.items()))
}


def activated(activation: Any, weights: int) -> Operation:
    """Returns the operation that applies this activation to the GEMM of one weight or of a pair."""
    check_choice("activation", activation, ACTIVATIONS)
    if ACTIVATIONS[activation].inputs == weights:
        return Operation(weights, activation)
    if weights == 1:
        raise ValueError(
            f"activation={activation!r} takes a gate and up pair, but there is one weight; "
            "give both, as in pack(gate, up)"
        )
    raise ValueError(
        f"activation={activation!r} takes one weight, but there is a gate and up pair; "
        "give only up, as in pack(up)"
    )


class Output(NamedTuple):
    """What a result is rounded to."""

    dtype: str
    request: Request | None = None  # Only "nvfp4" has one.


def default_out_dtype(x: Any) -> str:
    name = "float32" if isinstance(x, QuantizedTensor) else dtype_name(x.dtype)
    return "float32" if name == "float64" else name


def check_output(
    dtype: Any, global_scale: Any, global_kind: str, recipe: str | None, n: int, offsets: Array
) -> Output:
    if not (isinstance(dtype, str) and dtype == "nvfp4"):
        if global_scale is not None or recipe is not None or global_kind != "multiply":
            raise ValueError(
                "out_global_scale, its kind and out_recipe need out_dtype='nvfp4'; pass it, or none"
            )
        return Output(result_dtype(dtype, "out_dtype"))
    if global_scale is None:
        raise ValueError(
            "out_dtype='nvfp4' needs out_global_scale, since blocks are written before the maximum is known; "
            "pass a calibrated one, or quantize a float32 result"
        )
    if n == 0 or n % BLOCK:
        raise ValueError(
            f"N={n} is not a positive multiple of {BLOCK}, which out_dtype='nvfp4' needs; pad it"
        )
    recipe = recipe_name(recipe, dtype)
    return Output(dtype, check_given_global(recipe, "float32", global_scale, global_kind, offsets, "out_"))


def check_bias(bias: Array, shape: tuple[int, ...]) -> np.ndarray:
    """Checks the bias of weights of this shape, and returns it as float32 on the host."""
    bias = to_numpy(bias)
    float_dtype(bias, "bias")
    if bias.shape != shape[:-1]:
        raise ValueError(
            f"bias has shape {bias.shape}, but the weight has N={shape[-2]} rows; pass {list(shape[:-1])}"
        )
    with np.errstate(over="ignore"):
        return bias.astype(np.float32)


def check_pair(gate: Any, up: Any, bias: Any) -> tuple[Any, Any]:
    """Checks gate and up weights, and returns the bias of each."""
    check_quantized(gate, "gate")
    check_quantized(up, "up")
    if gate.shape != up.shape:
        raise ValueError(f"gate has shape {gate.shape} and up {up.shape}; both must be the same [N, K]")
    if gate.format != up.format:
        raise ValueError(f"gate is {gate.format} and up {up.format}; quantize both to one format")
    if bias is None:
        return None, None
    if not isinstance(bias, tuple | list) or len(bias) != 2:
        raise TypeError("a gate and up pair takes bias=(gate_bias, up_bias); either may be None")
    return bias[0], bias[1]


def check_weights(gate: Any, up: Any, bias: Any) -> tuple[list[QuantizedTensor], list[Any]]:
    """Checks a gate and up pair, or one weight and None, and returns the weights and their biases."""
    if gate is not None and up is not None:
        return [gate, up], list(check_pair(gate, up, bias))
    weight = up if gate is None else gate
    check_quantized(weight, "the weight")
    return [weight], [bias]


def misfit(parts: Sequence[QuantizedTensor], dtype: str) -> str | None:
    """Says why a tensor core cannot be given these weights in `dtype`, or returns None if it can."""
    return next(filter(None, (mxfp4_misfit(q, dtype) for q in parts if q.format == "mxfp4")), None)


def check_groups(x: Any, weights_shape: tuple[int, ...], given: Any) -> Array:
    """Returns a call's expert offsets, which a quantized x may bring itself, or None for a dense call."""
    if len(weights_shape) not in (2, 3):
        raise ValueError(
            f"the weight has shape {weights_shape}, but must be a matrix [N, K] or a stack [E, N, K]"
        )
    if len(weights_shape) == 2:
        if given is not None:
            raise ValueError(
                "expert_offsets need weights [E, N, K], but these are one matrix; see nvfp4.stack"
            )
        return None
    own = x.expert_offsets if isinstance(x, QuantizedTensor) else None
    if given is None and own is None:
        raise ValueError(
            f"the weights are a stack of {weights_shape[0]} experts; "
            "pass expert_offsets, or use one expert, q[e]"
        )
    offsets = check_offsets(own if given is None else given, tuple(x.shape), weights_shape[0])
    if own is not None and has_group_globals(x):
        unread = on_device(own) or on_device(offsets)
        if own.shape[0] != offsets.shape[0] or not (unread or np.array_equal(own, offsets)):
            raise ValueError(
                "x has a global scale for each of its own groups, which differ from expert_offsets; "
                "leave those out"
            )
    return offsets


def _expert_x(x: Any, expert: int) -> Any:
    if not (isinstance(x, QuantizedTensor) and has_group_globals(x)):
        return x
    return replace(x, global_scale=x.global_scale[expert], expert_offsets=None)


def run(
    op: Operation,
    parameters: Parameters,
    x: Any,
    parts: Sequence[QuantizedTensor],
    biases: Sequence[Any],
    *,
    expert_offsets: Any = None,
    summation: str | Summation = "exact",
    compute: str | None = None,
    out_dtype: Any = None,
    out_global_scale: Any = None,
    out_global_kind: str = "multiply",
    out_recipe: str | None = None,
    rows: Any = None,
    cols: Any = None,
) -> list[Any]:
    """Returns the results of any operation. `parts` and `biases` have an item for each of its weights."""
    x, shape = tensor_to_numpy(x) if isinstance(x, QuantizedTensor) else to_numpy(x), parts[0].shape
    offsets = check_groups(x, shape, None if expert_offsets is None else to_numpy(expert_offsets))
    check_weight_format(parts[0])
    summation = as_summation(summation, compute)
    if isinstance(x, QuantizedTensor):
        check_pairing(x.format, parts[0].format, summation.compute)
    elif float_dtype(x, "x") == "float16" and not summation.compute and (reason := misfit(parts, "float16")):
        raise ValueError(reason)
    dtype = default_out_dtype(x) if out_dtype is None else out_dtype
    global_scale = to_numpy(out_global_scale) if on_device(out_global_scale) else out_global_scale
    output = check_output(dtype, global_scale, out_global_kind, out_recipe, shape[-2], offsets)
    biases = tuple(None if bias is None else check_bias(bias, shape) for bias in biases)
    if output.request and cols is not None:
        _check_whole_blocks(pick(cols, shape[-2], "cols"))

    def finish(*projections: np.ndarray) -> list[np.ndarray]:
        return [activate(op.activation, projections, parameters)] if op.activation else list(projections)

    if offsets is None:
        results = finish(
            *(project(x, q, bias, summation, rows, cols) for q, bias in zip(parts, biases, strict=True))
        )
        return [_round(result, output, None) for result in results]

    picked = pick(slice(None) if rows is None else rows, x.shape[0], "rows")
    parts = list(map(tensor_to_numpy, parts))
    owners = np.searchsorted(offsets, picked, side="right")
    if output.request and (np.diff(owners) < 0).any():
        raise ValueError("an NVFP4 result keeps its rows grouped by expert; pass rows in ascending order")

    def expert_results(expert: int, its_rows: np.ndarray) -> list[np.ndarray]:
        return finish(
            *(
                project(
                    _expert_x(x, expert),
                    q[expert],
                    None if b is None else b[expert],
                    summation,
                    its_rows,
                    cols,
                )
                for q, b in zip(parts, biases, strict=True)
            )
        )

    results = [np.zeros((len(picked), empty.shape[1]), np.float32) for empty in expert_results(0, picked[:0])]
    for expert in np.unique(owners[owners < len(offsets)]):
        for result, part in zip(results, expert_results(expert, picked[owners == expert]), strict=True):
            result[owners == expert] = part
    ends = np.searchsorted(owners, np.arange(len(offsets)), side="right")
    return [_round(result, output, ends) for result in results]


def _check_whole_blocks(cols: np.ndarray) -> None:
    whole = (cols[::BLOCK, None] // BLOCK * BLOCK + np.arange(BLOCK)).ravel()
    if not np.array_equal(cols, whole):
        raise ValueError(f"cols of an NVFP4 result must be whole blocks of {BLOCK}; pass slice(32, 64), say")


def _round(result: np.ndarray, output: Output, offsets: Array) -> Any:
    if output.request is None:
        return round_result(result, output.dtype)
    return quantize(
        result,
        recipe=output.request.recipe,
        global_scale=output.request.global_scale,
        global_kind=output.request.global_kind,
        expert_offsets=offsets,
        check_finite=False,
    )


def gemm(
    x: Any, weight: QuantizedTensor, *, bias: Array = None, activation: str | None = None, **options: Any
) -> Any:
    """Computes what `nvfp4.gemm` returns.

    Args:
        x: floats or a QuantizedTensor.
        weight: [N, K] or [E, N, K].
        bias: as for `nvfp4.pack`.
        activation: one that has no gate, or None.
        **options: `expert_offsets`, `out_dtype`, `out_global_scale`, `out_global_kind` and `out_recipe`, as
            for the operation; `summation`, which is "exact", an adder's name or a plan's; `compute`, as for
            `nvfp4.pack`, which a plan's summation brings with it; and `rows` (tokens, counted over all
            leading axes) and `cols`, which pick a part of the result, [rows, cols].
    """
    check_quantized(weight, "weight")
    op = GEMM if activation is None else activated(activation, weights=1)
    return run(op, (), x, [weight], [bias], **options)[0]


def gate_up(
    x: Any, gate: QuantizedTensor, up: QuantizedTensor, *, bias: Any = None, **options: Any
) -> tuple[Any, Any]:
    """Computes what `nvfp4.gate_up` returns. It has `gemm`'s options, but for `activation`."""
    first, second = run(GATE_UP, (), x, [gate, up], check_pair(gate, up, bias), **options)
    return first, second


def gate_up_swiglu(
    x: Any,
    gate: QuantizedTensor,
    up: QuantizedTensor,
    *,
    bias: Any = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    **options: Any,
) -> Any:
    """Computes what `nvfp4.gate_up_swiglu` returns: the activation of float32 gate and up, rounded once.

    It also has `gemm`'s options, but for `activation`.
    """
    gating, biases = check_gating(limit, alpha, beta), check_pair(gate, up, bias)
    return run(Operation(2, "swiglu"), gating, x, [gate, up], biases, **options)[0]


def gate_up_geglu(
    x: Any, gate: QuantizedTensor, up: QuantizedTensor, *, bias: Any = None, **options: Any
) -> Any:
    """Computes what `nvfp4.gate_up_geglu` returns. It has `gemm`'s options, but for `activation`."""
    return run(Operation(2, "geglu"), (), x, [gate, up], check_pair(gate, up, bias), **options)[0]
