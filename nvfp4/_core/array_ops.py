"""The few array operations that NumPy, CuPy and torch spell differently. None waits for a GPU."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nvfp4.reference.arrays import Array, is_cupy, is_torch


def device_of(array: Array) -> AbstractContextManager[Any]:
    """CuPy allocates and computes on the current device, which need not be the array's."""
    return sys.modules["cupy"].cuda.Device(array.device.id) if is_cupy(array) else nullcontext()


def zeros_beside(array: Array, shape: tuple[int, ...], dtype: str) -> Array:
    if is_torch(array):
        return array.new_zeros(shape, dtype=getattr(sys.modules["torch"], dtype))
    return (sys.modules["cupy"] if is_cupy(array) else np).zeros(shape, dtype)


def contiguous(array: Array) -> Array:
    """`array` in row-major order, copied only if it is not."""
    if is_torch(array):
        return array.contiguous()
    return array if array.flags.c_contiguous else array.copy(order="C")


def fill(array: Array, value: np.float32) -> None:
    """The value travels as a kernel's argument. Assigning it could be a copy that waits."""
    if is_torch(array):
        array.fill_(float(value))
    else:
        array.fill(value)
