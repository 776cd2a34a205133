"""Defines `Placeholder`, an array with a shape and no values."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np

ADDRESS = 1 << 40  # It is aligned, and it is not 0, which would mean that an argument is absent.


@dataclass(frozen=True)
class Placeholder:
    """Stands for a contiguous GPU array in a rehearsal, which finds a call's kernels without running it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rehearsal: Any

    device: ClassVar[int] = 0
    flags: ClassVar[Any] = SimpleNamespace(c_contiguous=True)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    def data_ptr(self) -> int:
        return ADDRESS

    def reshape(self, size: int) -> Self:
        return replace(self, shape=(size,))

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.device  # DLPack gives CUDA this number.
