"""Decodes FP8 and MXFP8 layers to float32."""

from collections.abc import Iterable

import numpy as np

from nvfp4._checkpoints.files import DTYPES, FLOATS
from nvfp4._checkpoints.tensors import LayerTensors
from nvfp4._checkpoints.values import fp8_scale_flaws
from nvfp4.reference.arrays import ceil_div

CODE_DTYPES = ("F8_E4M3", "F8_E5M2")
EXPONENT_DTYPES = ("U8", "F8_E8M0")
MX_BLOCK = 32
_USUAL_TILES = ((128, 128), (1, MX_BLOCK))

Shape = tuple[int, ...]


def read_scales(layer: LayerTensors) -> np.ndarray:
    """Reads a layer's scales, of which those that are stored as bytes are E8M0."""
    assert layer.convention.scales
    scales = layer.read(layer.convention.scales, (*FLOATS, *EXPONENT_DTYPES))
    return scales.view(np.uint8) if scales.itemsize == 1 else scales


def _spread(layer: LayerTensors, scales: np.ndarray, shape: Shape, tiles: Iterable[Shape]) -> np.ndarray:
    """Returns the scales in a shape that broadcasts against the codes."""
    *experts, n, k = shape
    if scales.size == 1:
        return scales.reshape([1] * len(shape))
    if scales.shape == shape[:1]:  # There is one for each expert of a stack, or for each row of a matrix.
        return scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for rows, columns in (*tiles, (n, k), (1, k), *_USUAL_TILES, *[(n, 1)] * len(experts)):
        down, across = ceil_div(n, rows), ceil_div(k, columns)
        # ModelOpt keeps the axes that it took each tile's maximum over.
        if scales.shape in ((*experts, down, across), (*experts, down, 1, across, 1)):
            scales = scales.reshape(*experts, down, across)
            scales = scales.take(np.arange(k) // columns, -1) if across > 1 else scales
            return scales.take(np.arange(n) // rows, -2) if 1 < down < n else scales
    detail = (
        f"the codes have shape {list(shape)} and the scales {list(scales.shape)}, but FP8 has one scale for "
        "the tensor, each row, each 128 x 128 tile, each 32 values or each tile that the config states"
    )
    raise layer.fault("shape", detail, layer.convention.scales)


def decode_fp8(layer: LayerTensors, scales: np.ndarray, tiles: Iterable[Shape]) -> np.ndarray:
    """Returns each code times its scale, rounded once to float32, with the axes as they are stored."""
    entry = layer.entry(layer.convention.weight, CODE_DTYPES)
    if len(entry.shape) not in (2, 3) or not all(entry.shape):
        raise layer.fault("shape", f"the weight is {entry}, and is not a matrix")
    values = layer.read(layer.convention.weight).astype(np.float32)
    scales = (scales.view(DTYPES["F8_E8M0"]) if scales.dtype == np.uint8 else scales).astype(np.float32)
    steps = _spread(layer, scales, entry.shape, tiles)
    for fault in layer.faults(fp8_scale_flaws(scales, steps, values), layer.convention.scales):
        raise fault
    with np.errstate(over="ignore", invalid="ignore"):
        values *= steps
    return values
