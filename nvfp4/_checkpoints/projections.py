"""Reads a projection whole: experts are stacked, and fused gate and up rows are separated."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nvfp4._api.stack import stack
from nvfp4._checkpoints.faults import Fault
from nvfp4._checkpoints.layers import Layer, Weight
from nvfp4._checkpoints.model import Model, check_alike
from nvfp4.reference.tensor import QuantizedTensor


def describe(weight: Weight) -> str:
    kind = weight.format if isinstance(weight, QuantizedTensor) else weight.dtype.name
    return f"{kind} {list(weight.shape)}"


def read_weight(model: Model, projection: str) -> Weight:
    members = model.members(projection)
    weights = [layer.weight() for layer in members]
    if projection in model.layers:
        return weights[0]
    for fault in check_alike(members, [describe(weight) for weight in weights]):
        raise fault
    quantized = [weight for weight in weights if isinstance(weight, QuantizedTensor)]
    if not quantized:
        return np.stack([np.asarray(weight) for weight in weights])
    if (shape := quantized[0].flat_shape) is None:
        return stack(quantized)
    if math.prod(shape) % 64:
        detail = f"NF4 blocks would straddle experts of shape {list(shape)}; read each by its own name"
        raise Fault("unsupported", detail, model.label, projection)
    codes, scales = np.stack([q.codes for q in quantized]), np.stack([q.scales for q in quantized])
    return QuantizedTensor(codes, scales, format="nf4", flat_shape=(len(quantized), *shape))


def _read_optional(
    model: Model, projection: str, read: Callable[[Layer], np.ndarray | None], what: str
) -> np.ndarray | None:
    """Reads an optional tensor of a projection, stacked over its experts, of which all or none have it."""
    members = model.members(projection)
    values = [read(layer) for layer in members]
    present = [value for value in values if value is not None]
    if projection in model.layers or not present:
        return values[0]
    for layer, value in zip(members, values, strict=True):
        if value is None:
            raise layer.fault("missing", f"its {what} is missing, though other experts have one")
    for fault in check_alike(members, [f"with a {what} of shape {list(value.shape)}" for value in present]):
        raise fault
    return np.stack(present)


def read_bias(model: Model, projection: str) -> np.ndarray | None:
    return _read_optional(model, projection, Layer.bias, "bias")


def read_input_scale(model: Model, projection: str) -> np.ndarray | None:
    return _read_optional(model, projection, Layer.input_scale, "input scale")


def _half(values: np.ndarray, which: int, interleaved: bool, axis: int) -> np.ndarray:
    n = values.shape[axis] // 2
    return values.take(np.arange(which, 2 * n, 2) if interleaved else np.arange(n) + which * n, axis)


def _interleaved(model: Model, fused: str, shape: tuple[int, ...], axis: int) -> bool:
    if len(shape) < -axis or shape[axis] % 2:
        detail = f"shape {list(shape)} does not split into gate and up; check the model's export"
        raise Fault("shape", detail, model.label, fused)
    return model.family(fused).startswith("gpt_oss")


def half_of_bias(model: Model, fused: str, bias: np.ndarray, which: int) -> np.ndarray:
    """Returns the gate's part of a fused layer's bias if `which` is 0, and up's part if it is 1."""
    return _half(bias, which, _interleaved(model, fused, bias.shape, -1), -1)


def half_of_weight(model: Model, fused: str, weight: Weight, which: int) -> Weight:
    """Returns the gate's rows of a fused layer's weight if `which` is 0, and up's rows if it is 1."""
    interleaved = _interleaved(model, fused, weight.shape, -2)
    if not isinstance(weight, QuantizedTensor):
        return _half(weight, which, interleaved, -2)
    *experts, rows, k = weight.shape
    if weight.flat_shape is None:
        codes, scales = (_half(part, which, interleaved, -2) for part in (weight.codes, weight.scales))
        return replace(weight, codes=codes, scales=scales)
    if interleaved or rows * k % 128:
        detail = f"NF4 blocks straddle gate and up in shape {list(weight.shape)}; dequantize it whole"
        raise Fault("unsupported", detail, model.label, fused)
    codes, scales = (
        part.reshape(math.prod(experts), 2, -1)[:, which].copy() for part in (weight.codes, weight.scales)
    )
    return QuantizedTensor(codes, scales, format="nf4", flat_shape=(*experts, rows // 2, k))
