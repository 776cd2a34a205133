"""The few array operations that NumPy, CuPy and torch spell differently. None waits for a GPU."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nvfp4.reference.arrays import Array, is_cupy, is_torch


def device_of(array: Array) -> AbstractContextManager[Any]:
    """Returns a context in which the array's GPU is current, since CuPy works on the current device."""
    return sys.modules["cupy"].cuda.Device(array.device.id) if is_cupy(array) else nullcontext()


def zeros_beside(array: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """Returns zeros in the library of `array`, and on its device if called inside `device_of(array)`."""
    if is_torch(array):
        return array.new_zeros(shape, dtype=getattr(sys.modules["torch"], dtype))
    return (sys.modules["cupy"] if is_cupy(array) else np).zeros(shape, dtype)


def contiguous(array: Array) -> Array:
    """Returns `array` in row-major order, copying it only if it is not."""
    if is_torch(array):
        return array.contiguous()
    return array if array.flags.c_contiguous else array.copy(order="C")


def fill(array: Array, value: np.float32) -> None:
    """Fills `array` with a value passed as a kernel's argument. Assigning could be a copy that waits."""
    if is_torch(array):
        array.fill_(float(value))
    else:
        array.fill(value)
