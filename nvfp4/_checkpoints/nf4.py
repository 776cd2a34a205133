"""Reads the NF4 layers that bitsandbytes writes."""

import math
from typing import Any

import numpy as np

from nvfp4._checkpoints.conventions import NF4_CODEBOOK, NF4_NESTED_CODEBOOK, NF4_NESTED_SCALES, NF4_STATE
from nvfp4._checkpoints.faults import unsupported
from nvfp4._checkpoints.files import FLOATS, parse_object
from nvfp4._checkpoints.tensors import LayerTensors, label
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import FORMATS, NF4_VALUES
from nvfp4.reference.tensor import QuantizedTensor

_BLOCK = FORMATS["nf4"].block


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _vector(layer: LayerTensors, suffix: str | None, dtypes: tuple[str, ...], size: int) -> np.ndarray:
    assert suffix
    values = layer.read(suffix, dtypes).reshape(-1)
    if values.size != size:
        raise layer.fault("shape", f"{label(suffix)} has {values.size} values, not {size}", suffix)
    return values


def _nested_absmax(layer: LayerTensors, state: dict[str, Any], blocks: int) -> np.ndarray:
    """Undoes double quantization. The product and the sum are each rounded, as bitsandbytes rounds them."""
    size, offset = state.get("nested_blocksize"), state.get("nested_offset")
    if not _is_count(size) or type(offset) not in (int, float):
        raise layer.fault("damaged", f"its quant_state has nested_blocksize {size} and offset {offset}")
    assert size is not None
    codes = _vector(layer, layer.convention.scales, ("U8",), blocks)
    table = _vector(layer, NF4_NESTED_CODEBOOK, ("F32",), 256)
    outer = _vector(layer, NF4_NESTED_SCALES, ("F32",), ceil_div(blocks, size))
    with np.errstate(all="ignore"):
        return table[codes] * np.repeat(outer, min(size, blocks))[:blocks] + np.float32(offset)


def nf4_state(layer: LayerTensors) -> dict[str, Any]:
    """Reads and checks a layer's settings, which hold its shape."""
    file = layer.file(NF4_STATE)
    state = parse_object(layer.read(NF4_STATE, ("U8",)).tobytes(), file, layer.name)
    if state.get("quant_type") != "nf4":
        raise unsupported(f"bitsandbytes {state.get('quant_type')}", file, layer.name)
    if state.get("blocksize") != _BLOCK:
        raise unsupported(f"NF4 with blocksize {state.get('blocksize')}, not {_BLOCK},", file, layer.name)
    if not np.array_equal(layer.read(NF4_CODEBOOK, ("F32",)), NF4_VALUES):
        raise unsupported("a quant_map that is not NF4's codebook", file, layer.name)
    shape = state.get("shape")
    if not (isinstance(shape, list) and shape and all(map(_is_count, shape))):
        raise layer.fault("damaged", f"its quant_state has shape {shape}", NF4_STATE)
    return state


def read_nf4(layer: LayerTensors) -> QuantizedTensor:
    state = nf4_state(layer)
    shape = state["shape"]
    count = math.prod(shape)
    # For sharded training the same bytes are stored under a float dtype.
    codes = layer.read(layer.convention.weight, ("U8", "I8", *FLOATS)).reshape(-1).view(np.uint8)
    if codes.size != ceil_div(count, 2):
        raise layer.fault("shape", f"the weight has {codes.size:,} bytes, but its quant_state says {shape}")
    blocks = ceil_div(count, _BLOCK)
    if "nested_offset" in state or layer.has(NF4_NESTED_SCALES):
        absmax = _nested_absmax(layer, state, blocks)
    else:
        absmax = _vector(layer, layer.convention.scales, ("F32",), blocks)
    return QuantizedTensor(codes, absmax, format="nf4", flat_shape=tuple(shape))
