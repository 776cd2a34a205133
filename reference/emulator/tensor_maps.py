"""Tiled TMA descriptors. The hardware's 128 bytes are opaque, so ours have a layout of their own."""

import struct
from dataclasses import dataclass

import numpy as np

from nvfp4.reference.emulator.data import GARBAGE, UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory

_MAGIC = b"tmap"
_MAX_RANK = 5
_LAYOUT = struct.Struct("<4s3B?Q5Q5Q5H22x")
_PADDED_ROW = 128  # nibbles in a row of a padded box, and its bytes in shared memory


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """XORs the index of each 16-byte piece with the address bits from 7 up. A width of 0 changes nothing."""
    return addresses ^ ((addresses >> 7) % max(width // 16, 1) << 4)


def with_gaps(packed: Data) -> Data:
    """Inserts 8 uninitialised bytes after every 8, since nothing promises that a copy preserves the gaps."""
    values = np.full((len(packed.bytes) // 8, 16), GARBAGE, np.uint8)
    marks = np.full(values.shape, UNWRITTEN, np.int32)
    values[:, :8] = packed.bytes.reshape(-1, 8)
    marks[:, :8] = 0 if packed.marks is None else packed.marks.reshape(-1, 8)
    return Data(values.ravel(), marks.ravel())


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost axis first, checked against its rules.

    `padded_nibbles` is the type `16U4_ALIGN16B`. The first size, box side and coordinate then count nibbles.
    """

    pointer: int
    item_bytes: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    padded_nibbles: bool = False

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
        if self.padded_nibbles:
            rules |= {
                "items of 1 byte for padded nibbles": self.item_bytes == 1,
                "a box row of 128 nibbles": self.box[:1] == (_PADDED_ROW,),
                "rows in multiples of 128 nibbles": not any(size % _PADDED_ROW for size in self.sizes[:1]),
                "an address and strides in multiples of 32 bytes for padded nibbles": not any(
                    value % 32 for value in (self.pointer, *self.byte_strides)
                ),
            }
        for rule, holds in rules.items():
            if not holds:
                raise EmulationError(f"illegal {self}: it needs {rule}")

    def __bytes__(self) -> bytes:
        axes = [
            value for part in (self.sizes, self.byte_strides, self.box) for value in (*part, *[0] * 5)[:5]
        ]
        form = len(self.sizes), self.item_bytes, self.swizzle_bytes, self.padded_nibbles
        return _LAYOUT.pack(_MAGIC, *form, self.pointer, *axes)

    @classmethod
    def load(cls, memory: GlobalMemory, address: int) -> "TensorMap":
        raw = memory.read(address + np.arange(_LAYOUT.size)).tobytes()
        magic, rank, item_bytes, swizzle_bytes, padded, pointer, *axes = _LAYOUT.unpack(raw)
        if magic != _MAGIC or address % 64:
            raise EmulationError(f"there is no tensor map, aligned to 64 bytes, at {address:#x}")
        sizes, strides, box = tuple(axes[:rank]), tuple(axes[5 : 4 + rank]), tuple(axes[10 : 10 + rank])
        return cls(pointer, item_bytes, sizes, strides, box, swizzle_bytes, padded)

    def box_addresses(self, corner: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the address of each byte of a box, in row-major order, and whether it is in the tensor."""
        if len(corner) != len(self.sizes):
            raise EmulationError(f"{len(corner)} coordinates were given for {len(self.sizes)} axes")
        if self.padded_nibbles and corner[0] % _PADDED_ROW:
            raise EmulationError(f"misaligned: a box starts at nibble {corner[0]}, not on a multiple of 128")
        if corner[0] * self.item_bytes % 16:
            raise EmulationError(
                f"misaligned: a box starts at element {corner[0]}, not on a multiple of 16 bytes"
            )
        addresses, inside = np.array([self.pointer]), np.array([True])
        axes = list(zip(corner, self.box, self.sizes, (self.item_bytes, *self.byte_strides), strict=True))
        if self.padded_nibbles:
            axes[0] = corner[0] // 2, self.box[0] // 2, self.sizes[0] // 2, 1
        for start, side, size, stride in axes:
            index = start + np.arange(side)[:, None]
            addresses = (index * stride + addresses).ravel()
            inside = ((index >= 0) & (index < size) & inside).ravel()
        return (addresses[:, None] + np.arange(self.item_bytes)).ravel(), np.repeat(inside, self.item_bytes)
