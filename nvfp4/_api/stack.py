"""`stack`, which joins the experts' matrices into one tensor."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from nvfp4._backends.wait import copying
from nvfp4._core.array_ops import fill, zeros_beside
from nvfp4._core.interop import Origin, adopt, check_same_place
from nvfp4.reference.arrays import Array, dtype_name, is_torch, on_device
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.tensor import QuantizedTensor, check_k, check_quantized, has_group_globals


def _checked_experts(experts: Any) -> list[QuantizedTensor]:
    if not isinstance(experts, Iterable):
        raise TypeError(f"experts is a {type(experts).__name__}; pass a list of QuantizedTensors")
    parts = list(experts)
    if not parts:
        raise ValueError("experts is empty, so N and K are unknown; pass at least one")
    for index, q in enumerate(parts):
        name = f"experts[{index}]"
        check_quantized(q, name)
        if len(q.shape) != 2:
            raise ValueError(f"{name} has shape {q.shape}, but must be a matrix [N, K]; pass each by itself")
        if has_group_globals(q):
            raise ValueError(
                f"{name} has a global scale for each group of rows, but a stack has one for each matrix; "
                "quantize it without expert_offsets"
            )
        if q.shape != parts[0].shape:
            raise ValueError(
                f"{name} has shape {q.shape} and experts[0] {parts[0].shape}, but all must be the same "
                "[N, K]; stack each shape separately"
            )
        if q.format != parts[0].format:
            raise ValueError(f"{name} is {q.format} and experts[0] {parts[0].format}; stack one format")
        check_k(q.shape[1], FORMATS[q.format].k_unit)
        if q.global_kind != parts[0].global_kind:
            raise ValueError(
                f"{name} has global_kind={q.global_kind!r} and experts[0] {parts[0].global_kind!r}, but a "
                "stack has one kind, and converting would change bits; quantize them with one recipe"
            )
    return parts


def _adopt_beside(value: Array, argument: str, origin: Origin) -> Array:
    array, where = adopt(value, argument)
    check_same_place(where, argument, origin, "experts[0].codes")
    return array.detach() if is_torch(array) else array


def _stack_bytes(arrays: list[Array], field: str, like: Array, origin: Origin) -> Array:
    """Stacks arrays with a plain copy each, since CuPy's own `stack` may upload pointers from the host."""
    stacked = zeros_beside(like, (len(arrays), *arrays[0].shape), dtype_name(arrays[0].dtype))
    for index, array in enumerate(arrays):
        stacked[index] = _adopt_beside(array, f"experts[{index}].{field}", origin)
    return origin.export(stacked)


def _stack_globals(values: list[Any], like: Array, origin: Origin) -> Array:
    if not any(map(on_device, values)):
        return np.array(values, np.float32)
    stacked = zeros_beside(like, (len(values),), "float32")
    for index, value in enumerate(values):
        slot = stacked[index : index + 1]
        if on_device(value):
            slot[...] = _adopt_beside(value, f"experts[{index}].global_scale", origin).reshape(1)
        else:
            fill(slot, value)
    return origin.export(stacked)


def stack(experts: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """Copies E matrices [N, K] into one tensor [E, N, K], in which each keeps its own global scale.

    They must share a shape, a format, a `global_kind`, a library and a device. The result's `global_scale` is
    float32 [E]: a NumPy array, or a GPU array if any expert's was one. The call does not wait for a GPU.
    """
    parts = _checked_experts(experts)
    like, origin = adopt(parts[0].codes, "experts[0].codes")
    with copying(like, origin, parts):
        return replace(
            parts[0],
            codes=_stack_bytes([q.codes for q in parts], "codes", like, origin),
            scales=_stack_bytes([q.scales for q in parts], "scales", like, origin),
            global_scale=_stack_globals([q.global_scale for q in parts], like, origin),
        )
