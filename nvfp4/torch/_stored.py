"""Converts one linear layer to and from the tensors of a state_dict, under the exporters' names.

This is a stored format: every later release must read what `write_weight` and `write_input_scale` write.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nvfp4 import QuantizedTensor
from nvfp4._checkpoints import conventions
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.formats import FORMATS, NF4_VALUES

Tensors = Mapping[str, Tensor]


def _key(suffix: str | None) -> str:
    """Returns a tensor's key within its layer, which is the convention's suffix without the leading dot."""
    assert suffix is not None
    return suffix.removeprefix(".")


# ModelOpt multiplies by its global scales and compressed-tensors divides, so a name tells the kind.
_EXPORTERS = conventions.MODELOPT, conventions.COMPRESSED_TENSORS
_CODES = {each.global_kind: _key(each.weight) for each in _EXPORTERS}
_GLOBAL = {each.global_kind: _key(each.weight_global) for each in _EXPORTERS}
_INPUT = {each.global_kind: _key(each.input_global) for each in _EXPORTERS}
_GLOBAL_SHAPE = {each.global_kind: each.global_shape for each in _EXPORTERS}
SCALES = _key(conventions.COMPRESSED_TENSORS.scales)  # ModelOpt uses the same name.
_MXFP4_CODES = _key(conventions.COMPRESSED_TENSORS.weight)
_NF4_CODES = _key(conventions.BITSANDBYTES.weight)
_NF4_SCALES = _key(conventions.BITSANDBYTES.scales)
_NF4_CODEBOOK = _key(conventions.NF4_CODEBOOK)
_NF4_STATE = _key(conventions.NF4_STATE)
_NF4_BLOCK = FORMATS["nf4"].block

INPUT_SCALES = frozenset(_INPUT.values())


def _own(array: Any) -> Tensor:
    """Copies an array to a CPU tensor, since safetensors refuses shared memory, such as a stack's."""
    return torch.from_numpy(np.array(to_numpy(array), order="C"))


def _write_nf4(q: QuantizedTensor) -> dict[str, Tensor]:
    state = {"quant_type": "nf4", "blocksize": _NF4_BLOCK, "dtype": "bfloat16", "shape": q.shape}
    return {
        _NF4_CODES: _own(q.codes).reshape(-1, 1),
        _NF4_SCALES: _own(q.scales).reshape(-1),
        _NF4_CODEBOOK: _own(NF4_VALUES),
        _NF4_STATE: _own(np.frombuffer(json.dumps(state).encode(), np.uint8)),
    }


def _read_nf4(tensors: Tensors) -> QuantizedTensor:
    state = json.loads(to_numpy(tensors[_NF4_STATE]).tobytes())
    if state.get("blocksize") != _NF4_BLOCK or "nested_offset" in state:
        raise ValueError(f"its NF4 state is {state}; load such a checkpoint with nvfp4.torch.load_model")
    if not np.array_equal(to_numpy(tensors[_NF4_CODEBOOK]), NF4_VALUES):
        raise ValueError("its weight.quant_map is not NF4's; load NF4 weights")
    rows = state["shape"][0]
    codes, scales = (tensors[name].reshape(rows, -1) for name in (_NF4_CODES, _NF4_SCALES))
    return QuantizedTensor(codes, scales, format="nf4")


def check_storable(q: QuantizedTensor) -> None:
    if q.format in ("mxfp4", "nf4") and np.any(to_numpy(q.global_scale) != 1):
        raise ValueError(f"{q.format} is stored with no global scale, but this tensor has one; leave it at 1")


def write_weight(q: QuantizedTensor) -> dict[str, Tensor]:
    """Returns the CPU tensors that store one quantized matrix, by their keys."""
    if q.format == "nf4":
        return _write_nf4(q)
    if q.format == "mxfp4":
        return {_MXFP4_CODES: _own(q.codes), SCALES: _own(q.scales)}
    kind = q.global_kind
    tensors = {_CODES[kind]: _own(q.codes), _GLOBAL[kind]: _own(q.global_scale).reshape(_GLOBAL_SHAPE[kind])}
    if q.format == "nvfp4":
        tensors[SCALES] = _own(q.scales).view(torch.float8_e4m3fn)
    return tensors


def weight_names(format: str, kind: str) -> set[str]:
    if format == "nf4":
        return {_NF4_CODES, _NF4_SCALES, _NF4_CODEBOOK, _NF4_STATE}
    if format == "mxfp4":
        return {_MXFP4_CODES, SCALES}
    return {_CODES[kind], _GLOBAL[kind]} | ({SCALES} if format == "nvfp4" else set())


def read_weight(tensors: Tensors, format: str, kind: str) -> QuantizedTensor:
    """Rebuilds a quantized matrix from `tensors`, which has at least the keys that `weight_names` gives."""
    if format == "nf4":
        return _read_nf4(tensors)
    if format == "mxfp4":
        return QuantizedTensor(tensors[_MXFP4_CODES], tensors[SCALES], format=format)
    codes = tensors[_CODES[kind]]
    if codes.dtype != torch.uint8:
        raise TypeError(f"its weight has dtype {codes.dtype}; load float weights before they are replaced")
    scales = tensors.get(SCALES)
    return QuantizedTensor(codes, scales, to_numpy(tensors[_GLOBAL[kind]]), format=format, global_kind=kind)


def write_input_scale(value: Any, kind: str) -> dict[str, Tensor]:
    return {_INPUT[kind]: _own(value).reshape(_GLOBAL_SHAPE[kind])}


def has_input_scale(keys: Iterable[str]) -> bool:
    return any(key.endswith(tuple(INPUT_SCALES)) for key in keys)


def read_input_scale(tensors: Tensors) -> tuple[float, str] | None:
    """Returns a layer's input scale and its global kind, or None if it has no input scale."""
    found = [(float(tensors[name]), kind) for kind, name in _INPUT.items() if name in tensors]
    if len(found) > 1:
        raise ValueError(f"it has both {' and '.join(_INPUT.values())}; keep one")
    return found[0] if found else None
