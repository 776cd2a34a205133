"""The operations. Each is one kernel launch for 16-bit x."""

from typing import Any

from nvfp4._api.checks import check_call
from nvfp4._backends.run import Job, job_of, perform, perform_on
from nvfp4._core.weights import PackedWeights
from nvfp4.reference.arrays import Array


def _check(w: PackedWeights, name: str, x: Any, **options: Any) -> Job:
    return job_of(check_call(name, x, w, **options), w)


def _check_project(w: PackedWeights, x: Any, **options: Any) -> Job:
    return _check(w, "gate_up" if w.paired else "gemm", x, **options)


def project(x: Any, w: PackedWeights, split_k: int | None) -> list[Array]:
    """Runs `gemm`, or `gate_up` for a pair. It serves the modules, which have no time for more options."""
    return perform_on(_check_project, (w,), x, split_k=split_k)


def gate_up_swiglu(
    x: Any,
    w: PackedWeights,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    expert_offsets: Any = None,
    out_dtype: Any = None,
    out_global_scale: Any = None,
    out_global_kind: str = "multiply",
    out_recipe: str | None = None,
    split_k: int | None = None,
    out: Array = None,
    stream: Any = None,
) -> Array:
    """Returns `silu(x @ Wg.T) * (x @ Wu.T)`, of shape [..., N] and in x's array library.

    In full it is `a * sigmoid(alpha * a) * (clip(up, -limit, limit) + beta)` with `a = min(gate, limit)`.
    Gate and up stay in float32 registers, and the result is rounded once.

    Args:
        x: [..., K] floats, or a QuantizedTensor. float32 and float64 are rounded to bfloat16 first.
        w: the result of `pack(gate, up)`.
        limit: where gate and up are clamped. None or 0 means no clamp.
        alpha: the factor in the sigmoid's argument.
        beta: a number that is added to up.
        expert_offsets: for weights [E, N, K] and x [M, K]: int32 [E], the cumulative end row of each expert.
            Later rows come back zero. A quantized x that has its own need not be given them again.
        out_dtype: "bfloat16", "float16", "float32", or "nvfp4" for a QuantizedTensor. The default is that of
            `out`, or else of x; float32 for float64 or quantized x.
        out_global_scale: the global scale that an NVFP4 result needs: a number, or one for each expert.
        out_global_kind: whether that is to "multiply" or "divide" by.
        out_recipe: the recipe of an NVFP4 result, which has the bytes that `quantize` makes of float32.
        split_k: into how many parts, at most, to split K: 1 to 8, or None for the fastest, which with
            experts is 1. With 1, a token's bits do not depend on the rest of its batch.
        out: an array to fill and return. On a GPU it must be contiguous.
        stream: a CuPy or torch stream or a raw handle; the current stream of x's library by default.
    """
    operands = {"x": x, "expert_offsets": expert_offsets, "out_global_scale": out_global_scale}
    options = {
        "name": "gate_up_swiglu",
        "limit": limit,
        "alpha": alpha,
        "beta": beta,
        "out_dtype": out_dtype,
        "out_global_kind": out_global_kind,
        "out_recipe": out_recipe,
        "split_k": split_k,
    }
    return perform(_check, (w,), operands, options, stream, out)[0]


def gate_up_geglu(
    x: Any,
    w: PackedWeights,
    *,
    expert_offsets: Any = None,
    out_dtype: Any = None,
    out_global_scale: Any = None,
    out_global_kind: str = "multiply",
    out_recipe: str | None = None,
    split_k: int | None = None,
    out: Array = None,
    stream: Any = None,
) -> Array:
    """Returns `gelu(x @ Wg.T) * (x @ Wu.T)`, with GELU in its tanh form, as Gemma has it.

    It has the options of `gate_up_swiglu`, but for `limit`, `alpha` and `beta`.
    """
    operands = {"x": x, "expert_offsets": expert_offsets, "out_global_scale": out_global_scale}
    options = {
        "name": "gate_up_geglu",
        "out_dtype": out_dtype,
        "out_global_kind": out_global_kind,
        "out_recipe": out_recipe,
        "split_k": split_k,
    }
    return perform(_check, (w,), operands, options, stream, out)[0]


def gate_up(
    x: Any,
    w: PackedWeights,
    *,
    expert_offsets: Any = None,
    out_dtype: Any = None,
    out_global_scale: Any = None,
    out_global_kind: str = "multiply",
    out_recipe: str | None = None,
    split_k: int | None = None,
    out: tuple[Array, Array] | None = None,
    stream: Any = None,
) -> tuple[Array, Array]:
    """Returns `(x @ Wg.T, x @ Wu.T)`, plus any biases. The options are those of `gate_up_swiglu`."""
    operands = {"x": x, "expert_offsets": expert_offsets, "out_global_scale": out_global_scale}
    options = {
        "name": "gate_up",
        "out_dtype": out_dtype,
        "out_global_kind": out_global_kind,
        "out_recipe": out_recipe,
        "split_k": split_k,
    }
    gate, up = perform(_check, (w,), operands, options, stream, out)
    return gate, up


def gemm(
    x: Any,
    w: PackedWeights,
    *,
    activation: str | None = None,
    expert_offsets: Any = None,
    out_dtype: Any = None,
    out_global_scale: Any = None,
    out_global_kind: str = "multiply",
    out_recipe: str | None = None,
    split_k: int | None = None,
    out: Array = None,
    stream: Any = None,
) -> Array:
    """Returns `x @ W.T` plus any bias, for `w` from `pack(weight)`.

    `activation="relu2"` makes it `max(y, 0) ** 2` of the float32 values, rounded once. The other options
    are those of `gate_up_swiglu`.
    """
    operands = {"x": x, "expert_offsets": expert_offsets, "out_global_scale": out_global_scale}
    options = {
        "name": "gemm",
        "activation": activation,
        "out_dtype": out_dtype,
        "out_global_kind": out_global_kind,
        "out_recipe": out_recipe,
        "split_k": split_k,
    }
    return perform(_check, (w,), operands, options, stream, out)[0]
