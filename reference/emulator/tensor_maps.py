"""Tiled TMA descriptors. The hardware's 128 bytes are opaque, so ours have a layout of their own."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nvfp4.reference.emulator.data import GARBAGE, UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory

_MAGIC = b"tmap"
_MAX_RANK = 5
# The fields and their codes are those of `tensormap.replace`.
LAYOUT = np.dtype(
    [
        ("magic", "S4"),
        ("global_address", "<u8"),
        ("global_stride", "<u8", _MAX_RANK),
        ("global_dim", "<u8", _MAX_RANK),
        ("box_dim", "<u2", _MAX_RANK),
        ("element_stride", "u1", _MAX_RANK),
        *[(name, "u1") for name in ("rank", "elemtype", "swizzle_mode")],
        *[(name, "u1") for name in ("interleave_layout", "swizzle_atomicity", "fill_mode")],
        ("unused", "V15"),
    ]
)
# Each elemtype has a name and the bytes of one item.
_DTYPES, _ITEM_BYTES = zip(
    ("uint8", 1), ("uint16", 2), ("uint32", 4), ("int32", 4), ("uint64", 8), ("int64", 8), ("float16", 2),
    ("float32", 4), ("float32.ftz", 4), ("float64", 8), ("bfloat16", 2), ("tfloat32", 4), ("tfloat32.ftz", 4),
    ("nibbles", 1), ("nibbles", 1),
    strict=True,
)  # fmt: skip
_PACKED, _PADDED = 13, 14
_SWIZZLES = (0, 32, 64, 128)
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


def replace_field(raw: np.ndarray, field: str, axis: int | None, value: int) -> np.ndarray:
    """Returns the bytes of a map with one field changed, as a kernel does to build a map of its own."""
    record = raw.copy().view(LAYOUT)
    record[field][0 if axis is None else (0, axis)] = np.uint64(value)
    record["magic"] = _MAGIC
    return record.view(np.uint8)


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost axis first, checked against its rules.

    `padded_nibbles` is the type `16U4_ALIGN16B`, and `packed_nibbles` is `16U4_ALIGN8B`. With either, the
    first size, box side and coordinate count nibbles. `dtype` matters only to a copy that reduces.
    If maps have no such type, the items count as unsigned integers.
    """

    pointer: int
    item_bytes: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    padded_nibbles: bool = False
    packed_nibbles: bool = False
    dtype: str = ""

    def __post_init__(self) -> None:
        row = (self.box or (0,))[0] * self.item_bytes / (2 if self.packed_nibbles else 1)
        rules = {
            "1 to 5 axes": len(self.sizes) == len(self.box) == len(self.byte_strides) + 1 <= _MAX_RANK,
            "items of 1, 2, 4 or 8 bytes": self.item_bytes in _ITEM_BYTES,
            "sizes of 1 to 2**32": all(1 <= size <= 2**32 for size in self.sizes),
            "box sides of 1 to 256": all(1 <= side <= 256 for side in self.box),
            "an address, strides and a box row in multiples of 16 bytes": not any(
                value % 16 for value in (self.pointer, row, *self.byte_strides)
            ),
            "no swizzle, or one of 32, 64 or 128 bytes that is as wide as a box row": (
                self.swizzle_bytes == 0 or (self.swizzle_bytes == row and row in (32, 64, 128))
            ),
        }
        if self.packed_nibbles:
            rules["items of 1 byte and no padding for packed nibbles"] = (
                self.item_bytes == 1 and not self.padded_nibbles
            )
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
        record, rank = np.zeros((), LAYOUT), len(self.sizes)
        record["magic"], record["rank"], record["global_address"] = _MAGIC, rank - 1, self.pointer
        nibbles = _PADDED if self.padded_nibbles else _PACKED * self.packed_nibbles
        dtype = self.dtype if self.dtype in _DTYPES else f"uint{8 * self.item_bytes}"
        record["elemtype"] = nibbles or _DTYPES.index(dtype)
        record["swizzle_mode"], record["element_stride"] = _SWIZZLES.index(self.swizzle_bytes), 1
        record["global_dim"][:rank], record["box_dim"][:rank] = self.sizes, self.box
        record["global_stride"][: rank - 1] = self.byte_strides
        return record.tobytes()

    @classmethod
    def load(cls, memory: GlobalMemory, address: int) -> "TensorMap":
        raw = memory.read(address + np.arange(LAYOUT.itemsize)).tobytes()
        if address % 64 or not raw.startswith(_MAGIC):
            raise EmulationError(f"there is no tensor map, aligned to 64 bytes, at {address:#x}")
        return _decoded(raw)

    def box_addresses(self, corner: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the address of each byte of a box, in row-major order, and whether it is in the tensor."""
        if len(corner) != len(self.sizes):
            raise EmulationError(f"{len(corner)} coordinates were given for {len(self.sizes)} axes")
        if self.padded_nibbles and corner[0] % _PADDED_ROW:
            raise EmulationError(f"misaligned: a box starts at nibble {corner[0]}, not on a multiple of 128")
        if corner[0] * self.item_bytes % (32 if self.packed_nibbles else 16):
            raise EmulationError(
                f"misaligned: a box starts at element {corner[0]}, not on a multiple of 16 bytes"
            )
        addresses, inside = np.array([self.pointer]), np.array([True])
        axes = list(zip(corner, self.box, self.sizes, (self.item_bytes, *self.byte_strides), strict=True))
        if self.padded_nibbles or self.packed_nibbles:
            axes[0] = corner[0] // 2, self.box[0] // 2, self.sizes[0] // 2, 1
        for start, side, size, stride in axes:
            index = start + np.arange(side)[:, None]
            addresses = (index * stride + addresses).ravel()
            inside = ((index >= 0) & (index < size) & inside).ravel()
        return (addresses[:, None] + np.arange(self.item_bytes)).ravel(), np.repeat(inside, self.item_bytes)


@lru_cache(maxsize=64)
def _decoded(raw: bytes) -> TensorMap:
    record = np.frombuffer(raw, LAYOUT)[0]
    rank, kind, mode = int(record["rank"]) + 1, int(record["elemtype"]), int(record["swizzle_mode"])
    options = record["interleave_layout"] or record["swizzle_atomicity"] or record["fill_mode"]
    if options or (record["element_stride"][:rank] != 1).any() or kind > _PADDED or mode >= len(_SWIZZLES):
        raise EmulationError("only dense tiled tensor maps that fill with zeros are modelled")
    sizes, box = (tuple(record[name][:rank].tolist()) for name in ("global_dim", "box_dim"))
    strides = tuple(record["global_stride"][: rank - 1].tolist())
    form = _SWIZZLES[mode], kind == _PADDED, kind == _PACKED, _DTYPES[kind]
    return TensorMap(int(record["global_address"]), _ITEM_BYTES[kind], sizes, strides, box, *form)
