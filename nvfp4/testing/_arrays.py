"""Hands a case's NumPy inputs to a kernel in its own array library."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nvfp4._core.interop import Origin
from nvfp4.reference.arrays import Array
from nvfp4.reference.tensor import QuantizedTensor

GPU_LIBRARIES = ("cupy", "torch-cuda")
LIBRARIES = ("numpy", "torch", *GPU_LIBRARIES)
_PADDING_ROWS = 256


def mapped(change: Callable[[Array], Array], value: Any) -> Any:
    """Applies `change` to an array, or to the codes and the block scales of a QuantizedTensor."""
    if isinstance(value, QuantizedTensor):
        return replace(value, codes=change(value.codes), scales=change(value.scales))
    return change(value)


def overwrite(target: Any, source: Any, rows: slice = slice(None)) -> None:
    if isinstance(target, QuantizedTensor):
        target.codes[rows], target.scales[rows] = source.codes, source.scales
    else:
        target[rows] = source


class Library:
    def __init__(self, name: str) -> None:
        self.name = name.removesuffix("-cuda")
        self.module = importlib.import_module(self.name)
        device = None
        if name in GPU_LIBRARIES:
            device = self.module.cuda.Device().id if name == "cupy" else self.module.cuda.current_device()
        self._origin = Origin(self.name, device)

    def move(self, value: Any, padding: int | None = None) -> Any:
        """Copies a value into this library, so that a kernel cannot spoil the original.

        If `padding` is given, the memory after each array is filled with that byte.
        """

        def one(array: np.ndarray) -> Array:
            if padding is None or not array.size:
                return self._origin.from_numpy(np.array(array, order="C"))
            whole = np.empty((len(array) + _PADDING_ROWS, *array.shape[1:]), array.dtype)
            whole.view(np.uint8)[...] = padding
            whole[: len(array)] = array
            return self._origin.from_numpy(whole)[: len(array)]

        return None if value is None else mapped(one, value)
