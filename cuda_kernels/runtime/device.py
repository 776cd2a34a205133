"""Defines what launch code may ask of a GPU, real or emulated."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from nvfp4.cuda_kernels.runtime.signature import KernelSpec


class Allocation(Protocol):
    """Device memory, freed with the last reference to this."""

    pointer: int


class TiledTensor(NamedTuple):
    """What a TMA descriptor says, innermost axis first. It reads zeros beyond `sizes`."""

    pointer: int
    item_bytes: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # The first axis has none.
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    padded_nibbles: bool = False  # If so, the first axis counts nibbles, and each 16 arrive in 16 bytes.


class Grid(NamedTuple):
    """A grid of `ctas` by `splits` CTAs. A cluster spans the whole y axis, and `tile_ctas` along x."""

    ctas: int
    splits: int = 1
    dependent: bool = False  # If so, it may start before the previous kernel ends, and must itself wait.
    tile_ctas: int = 1
    apart: bool = False  # If so, no two of its CTAs may share an SM.

    @property
    def cluster_shape(self) -> tuple[int, int, int]:
        return self.tile_ctas, self.splits, 1


class Device(ABC):
    index: int | None  # The emulator has None.
    name: str
    target: str  # This is what its kernels are built for.
    capability: tuple[int, ...]
    driver: str  # This is the driver's version.
    sms: int
    max_cluster: int  # This is the most CTAs that a cluster can have, when each takes a whole SM.
    bytes_per_nanosecond: float

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation: ...

    @abstractmethod
    def zero(self, pointer: int, words: int, stream: int) -> None: ...

    @abstractmethod
    def write(self, pointer: int, host: np.ndarray, stream: int) -> None:
        """Copies a contiguous array in, and waits, since the caller may free or change it next."""

    @abstractmethod
    def read(self, pointer: int, shape: tuple[int, ...], dtype: Any, stream: int) -> np.ndarray: ...

    @abstractmethod
    def tensor_map(self, tensor: TiledTensor) -> bytes: ...

    @abstractmethod
    def launch(self, spec: KernelSpec, arguments: tuple[Any, ...], grid: Grid, stream: int) -> None:
        """Compiles the kernel if need be, and queues it."""
