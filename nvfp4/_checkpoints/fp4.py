"""Reads the codes and block scales of NVFP4 and MXFP4 layers."""

import math

import numpy as np

from nvfp4._api.swizzle import swizzled_shapes
from nvfp4._checkpoints import conventions
from nvfp4._checkpoints.arrangements import NAME_IT, Arrangement, unswizzled
from nvfp4._checkpoints.faults import Fault
from nvfp4._checkpoints.parts import Part, cut
from nvfp4._checkpoints.tensors import LayerTensors
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.tensor import QuantizedTensor

CODE_DTYPES = ("U8", "I8", "F4")
SCALE_DTYPES = {"nvfp4": ("F8_E4M3", "U8"), "mxfp4": ("U8", "F8_E8M0")}


def codes_shape(layer: LayerTensors, transposed: bool) -> tuple[int, ...]:
    """Returns the shape that a layer's codes have as [..., N, K/2]."""
    shape = layer.entry(layer.convention.weight, CODE_DTYPES).array_shape
    if transposed:
        return (shape[0], shape[2], shape[1])
    # gpt-oss gives each block an axis of its own.
    if layer.convention in (conventions.GPT_OSS, conventions.OPENAI) and layer.convention.scales:
        blocked = shape[:-1] == layer.entry(layer.convention.scales).shape
        return (*shape[:-2], math.prod(shape[-2:])) if blocked else shape
    return shape


def _misfit(layer: LayerTensors, format: str, needed: tuple[int, ...]) -> Fault:
    suffix = layer.convention.scales
    assert suffix
    scales = layer.entry(suffix)
    detail = (
        f"the codes are {layer.entry(layer.convention.weight)} and the scales {scales}, but "
        f"{format.upper()} has one scale for each {FORMATS[format].block} values along K"
    )
    padded = len(needed) == 2 and scales.shape in swizzled_shapes(needed)
    if padded and layer.convention == conventions.MODELOPT:
        return Fault("shape", f"{detail}; they look swizzled, so {NAME_IT}", layer.file(suffix), layer.name)
    return layer.fault("shape", detail, suffix)


def read_fp4(
    layer: LayerTensors, format: str, transposed: bool, arrangement: Arrangement, part: Part | None
) -> QuantizedTensor:
    """Reads a layer, or only a part of it, as [N, K] or [E, N, K] with a global scale of 1."""
    assert layer.convention.scales
    shape, mapped = codes_shape(layer, transposed), part is not None
    codes = layer.read(layer.convention.weight, CODE_DTYPES, mapped).view(np.uint8)
    scales = layer.read(layer.convention.scales, SCALE_DTYPES[format], mapped).view(np.uint8)
    if transposed and scales.ndim == 3:
        codes, scales = codes.swapaxes(1, 2), scales.swapaxes(1, 2)
    blocks, rest = divmod(2 * math.prod(shape[-1:]), FORMATS[format].block)
    needed = (*shape[:-1], blocks)
    if arrangement.swizzled:
        scales = unswizzled(layer, scales, needed)
    if len(shape) not in (2, 3) or rest or not scales.size or scales.shape != needed:
        raise _misfit(layer, format, needed)
    scales, codes = (
        np.ascontiguousarray(each) if part is None else cut(each, part, 2 * shape[-1])
        for each in (scales, codes.reshape(shape))
    )
    return QuantizedTensor(
        codes << 4 | codes >> 4 if arrangement.high_first else codes, scales, format=format
    )
