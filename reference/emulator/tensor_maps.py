"""Tiled TMA descriptors. The hardware's 128 bytes are opaque, so ours have a layout of their own."""

import struct
from dataclasses import dataclass

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory

_MAGIC = b"tmap"
_MAX_RANK = 5
_LAYOUT = struct.Struct("<4s3BxQ5Q5Q5H22x")


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """XORs the index of a 16-byte piece with the address bits from 7 up. A width of 0 is none."""
    return addresses ^ ((addresses >> 7) % max(width // 16, 1) << 4)


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost axis first, held to its rules."""

    pointer: int
    item_bytes: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 0

    def __post_init__(self) -> None:
        row = (self.box or (0,))[0] * self.item_bytes
        rules = {
            "1 to 5 axes": len(self.sizes) == len(self.box) == len(self.byte_strides) + 1 <= _MAX_RANK,
            "sizes of 1 to 2**32": all(1 <= size <= 2**32 for size in self.sizes),
            "box sides of 1 to 256": all(1 <= side <= 256 for side in self.box),
            "an address, strides and a box row in multiples of 16 bytes": not any(
                value % 16 for value in (self.pointer, row, *self.byte_strides)
            ),
            "no swizzle, or one of 32, 64 or 128 bytes that is as wide as a box row": (
                self.swizzle_bytes == 0 or (self.swizzle_bytes == row and row in (32, 64, 128))
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise EmulationError(f"illegal {self}: it needs {rule}")

    def __bytes__(self) -> bytes:
        axes = [
            value for part in (self.sizes, self.byte_strides, self.box) for value in (*part, *[0] * 5)[:5]
        ]
        return _LAYOUT.pack(_MAGIC, len(self.sizes), self.item_bytes, self.swizzle_bytes, self.pointer, *axes)

    @classmethod
    def load(cls, memory: GlobalMemory, address: int) -> "TensorMap":
        raw = memory.read(address + np.arange(_LAYOUT.size)).tobytes()
        magic, rank, item_bytes, swizzle_bytes, pointer, *axes = _LAYOUT.unpack(raw)
        if magic != _MAGIC or address % 64:
            raise EmulationError(f"there is no tensor map, aligned to 64 bytes, at {address:#x}")
        sizes, strides, box = tuple(axes[:rank]), tuple(axes[5 : 4 + rank]), tuple(axes[10 : 10 + rank])
        return cls(pointer, item_bytes, sizes, strides, box, swizzle_bytes)

    def box_addresses(self, corner: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The address of each byte of a box, in row-major order, and whether it lies in the tensor."""
        if len(corner) != len(self.sizes):
            raise EmulationError(f"{len(corner)} coordinates were given for {len(self.sizes)} axes")
        if corner[0] * self.item_bytes % 16:
            raise EmulationError(
                f"misaligned: a box starts at element {corner[0]}, not on a multiple of 16 bytes"
            )
        addresses, inside = np.array([self.pointer]), np.array([True])
        axes = zip(corner, self.box, self.sizes, (self.item_bytes, *self.byte_strides), strict=True)
        for start, side, size, stride in axes:
            index = start + np.arange(side)[:, None]
            addresses, inside = (
                (index * stride + addresses).ravel(),
                ((index >= 0) & (index < size) & inside).ravel(),
            )
        return (addresses[:, None] + np.arange(self.item_bytes)).ravel(), np.repeat(inside, self.item_bytes)
