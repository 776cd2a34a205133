"""Reads a call's signature, which is all that its checks and its launches depend on but for addresses.

Nothing here raises for bad input. Whatever is not known to be good has no signature, and is checked in full.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from nvfp4.reference.arrays import Array
from nvfp4.reference.tensor import QuantizedTensor

ALIGNMENT = 16  # TMA and vector loads need addresses that are multiples of this.
MAX_LAUNCHES = 256  # Each set of weights keeps this many, at about 3 KB each.

_NUMBERS = frozenset({int, float, np.float32, np.float64})
_CONSTANTS = (type(None), int, float, str, type, np.number, np.dtype)
# The second is for other things than GPU weights, and the third for a tensor with no address.
_UNREADABLE = TypeError, AttributeError, RuntimeError


class Repeats:
    """The recorded calls of one set of weights. It keeps neither them nor any caller's array alive."""

    def __init__(self) -> None:
        self.token = object()  # This stands for the weights in the signatures that others keep.
        self.recordings: dict[tuple[Any, ...], Any] = {}
        self._launches = 0

    def add(self, signature: tuple[Any, ...], recording: Any) -> None:
        self._launches += len(recording.launches)
        if self._launches > MAX_LAUNCHES:
            self.recordings.clear()  # This is one step, so threads need no lock.
            self._launches = len(recording.launches)
        self.recordings[signature] = recording


@dataclass(slots=True)
class Arguments:
    """A call's arrays, and the signature that it shares with every call that has the same launches."""

    signature: tuple[Any, ...]
    arrays: list[Array]
    addresses: list[int]
    outs: int  # This many arrays at the end are the caller's own for the results.


def _read_torch(array: Array) -> tuple[int, tuple[Any, ...]]:
    address = array.data_ptr()
    if array.is_neg() or (not address and array.numel()):
        raise TypeError("its memory does not hold its values")
    return address, (array.device, array.dtype, array.shape, array.stride(), address % ALIGNMENT)


def _read_cupy(array: Array) -> tuple[int, tuple[Any, ...]]:
    data = array.data
    return data.ptr, (data.device_id, array.dtype, array.shape, array.strides, data.ptr % ALIGNMENT)


@cache
def _reader(kind: type) -> Callable[[Array], tuple[int, tuple[Any, ...]]] | None:
    """Returns the function that reads such an array. A subclass has none, as it could hold more."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return _read_torch
    return _read_cupy if cupy and kind is cupy.ndarray else None


@lru_cache(maxsize=1024, typed=True)  # split_k=True is an error, though it equals 1.
def _token(*options: Any) -> object:
    """Returns an object that stands for these options. One that could change, like a tensor, is an error."""
    torch = sys.modules.get("torch")
    if not all(isinstance(option, (*_CONSTANTS, torch.dtype) if torch else _CONSTANTS) for option in options):
        raise TypeError("an option is not a constant")
    return object()


def forget_all() -> None:
    """Gives every later call a new signature, so that it is planned again."""
    _token.cache_clear()


def read_one(
    function: object, weights: tuple[Any, ...], x: Any, options: tuple[Any, ...]
) -> Arguments | None:
    """Does what `read` does for a call whose only operand is x, in less time."""
    try:
        address, description = _reader(type(x))(x)  # type: ignore[arg-type, misc]
        signature = function, weights[-1]._repeats.token, _token(*options), False, description
    except _UNREADABLE:
        return None
    return Arguments(signature, [x], [address], 0)


def read(
    function: object, weights: tuple[Any, ...], operands: dict[str, Any], options: dict[str, Any], out: Any
) -> Arguments | None:
    """Reads the arguments of a function, or returns None if no signature describes them."""
    several = type(out) in (tuple, list)
    outs = out if several else () if out is None else (out,)
    arrays, addresses = [], []
    try:
        signature = [function, weights and weights[-1]._repeats.token, _token(*options.values()), several]
        for value in (*operands.values(), *outs):
            if value is None:
                signature.append(None)
                continue
            parts = (value,)
            if type(value) is QuantizedTensor:
                signature += value.format, value.global_kind, value.flat_shape
                parts = value.codes, value.scales, value.global_scale, value.expert_offsets  # type: ignore[assignment]
            for part in parts:
                kind: type = type(part)
                if reader := _reader(kind):
                    address, description = reader(part)
                    arrays.append(part)
                    addresses.append(address)
                    signature.append(description)
                elif part is None or kind in _NUMBERS:
                    signature.append(part)
                else:
                    return None
    except _UNREADABLE:
        return None
    return Arguments(tuple(signature), arrays, addresses, len(outs))
