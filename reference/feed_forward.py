"""The whole feed-forward block, dense and routed. Each is defined by the operations that it is made of."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.activation import check_parameters
from nvfp4.reference.adders import as_summation
from nvfp4.reference.arrays import Array, dtype_name, float_dtype, on_device, result_dtype, to_numpy
from nvfp4.reference.encoders import recipe_name
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.operations import activated, check_weights, default_out_dtype, gemm, run
from nvfp4.reference.quantization import quantize
from nvfp4.reference.rounding import round_result
from nvfp4.reference.tensor import (
    GLOBAL_KINDS,
    QuantizedTensor,
    check_choice,
    check_compute,
    check_pairing,
    check_weight_format,
    tensor_to_numpy,
    with_one_global,
)

SKIPPED = -1


class ActivationFormat(NamedTuple):
    """Says in which format, and with which scales, x and the hidden values are held."""

    format: str | None  # None stands for floats.
    x_global_scale: Any
    hidden_global_scale: Any
    global_kind: str
    recipe: str | None

    def options(self, global_scale: Any) -> dict[str, Any]:
        """Returns the options with which `quantize` makes this format."""
        kind = "multiply" if global_scale is None else self.global_kind
        return {
            "format": self.format,
            "recipe": self.recipe,
            "global_scale": global_scale,
            "global_kind": kind,
            "check_finite": False,
        }

    def hidden_options(self, x: Any) -> dict[str, Any]:
        """Returns the first GEMM's options. Hidden values that it cannot quantize itself wait in float32."""
        if not self.format:
            return {"out_dtype": "float16" if default_out_dtype(x) == "float16" else "bfloat16"}
        if self.hidden_global_scale is None or self.format != "nvfp4":
            return {"out_dtype": "float32"}
        return {
            "out_dtype": "nvfp4",
            "out_global_scale": self.hidden_global_scale,
            "out_global_kind": self.global_kind,
            "out_recipe": self.recipe,
        }


def check_activations(
    x: Any,
    weight_formats: tuple[str, str],
    format: str | None,
    x_global_scale: Any = None,
    hidden_global_scale: Any = None,
    global_kind: str = "multiply",
    recipe: str | None = None,
    compute: str | None = None,
) -> ActivationFormat:
    """Checks the options for quantized activations. x is None for a module that is being built."""
    for weight_format in weight_formats:
        check_compute(compute, weight_format)
    if compute and any(o is not None for o in (format, x_global_scale, hidden_global_scale, recipe)):
        raise ValueError(
            "compute='fp8' finds a scale for each token; leave out activation_format, scales and recipe"
        )
    if format is not None:
        check_choice("activation_format", format, FORMATS)
    check_choice("global_kind", global_kind, GLOBAL_KINDS)
    if isinstance(x, QuantizedTensor) and not compute:
        if format not in (None, x.format):
            raise ValueError(f"x is {x.format}, but activation_format={format!r}; leave that out")
        format = x.format
    if format is not None:
        recipe_name(recipe, format)
        for weight_format in weight_formats:
            check_pairing(format, weight_format)
        if format == "mxfp4" and not (x_global_scale is hidden_global_scale is None):
            raise ValueError("mxfp4 has no global scale; leave out x_global_scale and hidden_global_scale")
    elif any(option is not None for option in (x_global_scale, hidden_global_scale, recipe)):
        raise ValueError(
            "global scales and a recipe are for quantized activations; pass activation_format='nvfp4'"
        )
    if isinstance(x, QuantizedTensor) and x_global_scale is not None:
        raise ValueError("x is quantized already, and has its own global scale; leave out x_global_scale")
    return ActivationFormat(format, x_global_scale, hidden_global_scale, global_kind, recipe)


def check_chain(up_shape: tuple[int, ...], down_shape: tuple[int, ...]) -> None:
    if (*up_shape[:-2], up_shape[-2]) != (*down_shape[:-2], down_shape[-1]):
        wanted = ", ".join(map(str, (*up_shape[:-2], "any", up_shape[-2])))
        raise ValueError(f"up has shape {up_shape}, so down must be [{wanted}], not {down_shape}")


def check_routing(shape: tuple[int, ...], weights_shape: tuple[int, ...], ids: Array, weights: Array) -> None:
    """Checks the routing of an x of this shape. The values of `ids` are checked only if on the host."""
    if len(weights_shape) != 3:
        raise ValueError(f"the weights have shape {weights_shape}, but moe takes [E, N, K]; see nvfp4.stack")
    found = tuple(ids.shape)
    if len(found) != len(shape) or found[:-1] != shape[:-1] or tuple(weights.shape) != found:
        raise ValueError(
            f"topk_ids has shape {found} and topk_weights {tuple(weights.shape)}, but for x of shape {shape} "
            f"both must be [{', '.join(map(str, (*shape[:-1], 'top_k')))}]"
        )
    if dtype_name(ids.dtype) not in ("int32", "int64"):
        raise TypeError(f"topk_ids has dtype {dtype_name(ids.dtype)}; convert it to int32 or int64")
    float_dtype(weights, "topk_weights")
    if not on_device(ids):
        ids, experts = to_numpy(ids), weights_shape[0]
        if (bad := (ids < SKIPPED) | (ids >= experts)).any():
            where = tuple(map(int, np.unravel_index(bad.argmax(), found)))
            raise ValueError(
                f"topk_ids{list(where)} is {ids[where]}, but there are E={experts} experts; "
                f"pass 0 to {experts - 1}, or {SKIPPED} to skip"
            )


def _pair(value: Any, argument: str, names: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{argument} has {len(value)} items; pass one, or {names}")
    return value[0], value[1]


def mlp(
    x: Any,
    gate: QuantizedTensor | None,
    up: QuantizedTensor | None,
    down: QuantizedTensor,
    *,
    bias: Any = None,
    down_bias: Array = None,
    activation: str = "swiglu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation_format: str | None = None,
    x_global_scale: Any = None,
    hidden_global_scale: Any = None,
    global_kind: str = "multiply",
    recipe: str | None = None,
    expert_offsets: Any = None,
    summation: Any = "exact",
    compute: str | None = None,
    out_dtype: Any = None,
) -> np.ndarray:
    """Computes what `nvfp4.mlp` returns. `summation` is one for both GEMMs, or one for each.

    For an activation with no gate, `gate` is None and `bias` is up's alone.
    """
    x = x if isinstance(x, QuantizedTensor) else to_numpy(x)
    parts, biases = check_weights(gate, up, bias)
    op, shape = activated(activation, len(parts)), parts[0].shape
    parameters = check_parameters(activation, limit, alpha, beta)
    for weight in (parts[0], down):
        check_weight_format(weight)
    first, second = (
        as_summation(each, compute) for each in _pair(summation, "summation", "(for gate and up, for down)")
    )
    held = check_activations(
        x,
        (parts[0].format, down.format),
        activation_format,
        x_global_scale,
        hidden_global_scale,
        global_kind,
        recipe,
        first.compute or second.compute,
    )
    dtype = default_out_dtype(x) if out_dtype is None else result_dtype(out_dtype, "out_dtype")
    check_chain(shape, down.shape)
    if expert_offsets is None and len(shape) == 3:
        expert_offsets = getattr(x, "expert_offsets", None)

    if held.format and not isinstance(x, QuantizedTensor):
        x = quantize(x, expert_offsets=expert_offsets, **held.options(x_global_scale))
    options = {"expert_offsets": expert_offsets, "summation": first, **held.hidden_options(x)}
    (hidden,) = run(op, parameters, x, parts, biases, **options)
    if held.format and not isinstance(hidden, QuantizedTensor):
        hidden = quantize(hidden, expert_offsets=expert_offsets, **held.options(hidden_global_scale))
    return gemm(
        hidden, down, bias=down_bias, expert_offsets=expert_offsets, summation=second, out_dtype=dtype
    )


def moe(
    x: Any,
    gate: QuantizedTensor | None,
    up: QuantizedTensor | None,
    down: QuantizedTensor,
    topk_ids: Array,
    topk_weights: Array,
    **options: Any,
) -> np.ndarray:
    """Computes what `nvfp4.moe` returns. The options are those of `mlp`, without `expert_offsets`.

    Each expert's result is rounded to `out_dtype`. A token's are then multiplied by their weights and added
    in float32, in the order of `topk_ids`, starting from +0.
    """
    x = tensor_to_numpy(with_one_global(x, "x")) if isinstance(x, QuantizedTensor) else to_numpy(x)
    ids, weights = to_numpy(topk_ids), to_numpy(topk_weights)
    shape = check_weights(gate, up, None)[0][0].shape
    check_routing(x.shape, shape, ids, weights)
    leading, top_k = ids.shape[:-1], ids.shape[-1]
    slots = np.flatnonzero(ids.ravel() != SKIPPED)
    slots = slots[np.argsort(ids.ravel()[slots], kind="stable")]
    offsets = np.bincount(ids.ravel()[slots], minlength=shape[0]).cumsum()

    def gather(array: np.ndarray) -> np.ndarray:
        return array.reshape(math.prod(leading), array.shape[-1])[slots // max(top_k, 1)]

    if isinstance(x, QuantizedTensor):
        x = replace(x, codes=gather(x.codes), scales=gather(x.scales), expert_offsets=None)
    else:
        x = gather(x)
    results = mlp(x, gate, up, down, expert_offsets=offsets, **options)

    total = np.zeros((math.prod(leading), results.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        weighted = results.astype(np.float32) * weights.ravel()[slots, None].astype(np.float32)
        for choice in range(top_k):
            mine = slots % top_k == choice
            total[slots[mine] // top_k] += weighted[mine]
    return round_result(total, dtype_name(results.dtype)).reshape(*leading, results.shape[1])
