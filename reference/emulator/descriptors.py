"""The shared-memory descriptors of wgmma and tcgen05, and tcgen05's instruction descriptor."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.tensor_maps import swizzle

_SWIZZLE_WIDTHS = (0, 128, 64, 32)
_MATRIX_FIELDS = 0xC000_3FFF_3FFF_3FFF
_BASE_OFFSET = 7 << 49  # Only a swizzled tile that starts off its swizzle's period needs this.
_TCGEN05_VERSION = 1 << 46
_BYTE_TYPES = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_TYPES = {"f16": {0: "f16", 1: "bf16"}, "f8f6f4": _BYTE_TYPES, "mxf8f6f4": _BYTE_TYPES}
_UNSCALED_RESERVED = (0, 1, 3, 6, 23, 29, 30, 31)
_RESERVED_BITS = {"f16": _UNSCALED_RESERVED, "f8f6f4": _UNSCALED_RESERVED, "mxf8f6f4": (0, 1, 3, 6, 31)}


@lru_cache(maxsize=1024)
def operand_addresses(
    descriptor: int, rows: int, row_bytes: int = 32, *, tcgen05: bool = False, transposed_item: int = 0
) -> np.ndarray:
    """Returns the shared address of each [row, byte of K] that one instruction reads from a tile.

    The tile is K-major, or else MN-major with elements of `transposed_item` bytes (PTX ISA 9.7.16.3.3).
    """
    width = _SWIZZLE_WIDTHS[descriptor >> 62]
    if descriptor & ~(_MATRIX_FIELDS | (0 if width else _BASE_OFFSET)) != _TCGEN05_VERSION * tcgen05:
        rule = "bit 46 must be set, and reserved bits, bit 61" if tcgen05 else "reserved bits"
        raise EmulationError(
            f"illegal descriptor {descriptor:#018x}: {rule} and a swizzled tile's base offset must be clear"
        )
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    # A tile is made of groups of 8 lines. A line runs along the major axis, in pieces as wide as the swizzle.
    line, byte = np.arange(rows)[:, None], np.arange(row_bytes)
    if transposed_item:
        line, byte = byte // transposed_item, line * transposed_item + byte % transposed_item
        leading, stride = (leading, stride) if width else (stride, leading)
    if width and start % width > width - min(int(byte.max()) + 1, width if transposed_item else 256):
        raise EmulationError(f"illegal descriptor: a line from address {start} overruns its swizzle's width")
    piece = width or 16
    return swizzle(
        start + line // 8 * stride + line % 8 * piece + byte // piece * leading + byte % piece, width
    )


def tile_addresses(warp: Warp, operand: Any, rows: int, row_bytes: int = 32, **form: Any) -> np.ndarray:
    """Returns `operand_addresses` for a descriptor that a warp gives."""
    descriptor = warp.uniform(operand, "u64")
    addresses = operand_addresses(descriptor, rows, row_bytes, **form)
    start, width = 16 * (descriptor & 0x3FFF), _SWIZZLE_WIDTHS[descriptor >> 62]
    if width and start // width % 8:  # A card swizzles the address itself, as TMA did when it wrote the tile.
        warp.breach(f"a descriptor's address, {start}, is not in the first row of a swizzle pattern")
    return addresses


class InstructionDescriptor(NamedTuple):
    """The instruction descriptor of `tcgen05.mma` (PTX ISA 9.7.16.4.2)."""

    m: int
    n: int
    k: int  # 64 packed nibbles, 32 byte containers or 16 halves
    types: tuple[str, str]
    scale_format: str | None
    a_scale_byte: int
    b_scale_byte: int
    negated: bool
    transposed: tuple[bool, bool]  # whether A and B are MN-major

    @classmethod
    def decode(cls, descriptor: int, kind: str, block_size: int, cta_group: int) -> "InstructionDescriptor":
        """Unpacks and checks a descriptor. `block_size` values share a scale; it is 0 if there are none."""

        def field(low: int, high: int) -> int:
            return descriptor >> low & (1 << high - low + 1) - 1

        m, n = 16 * field(24, 28), 8 * field(17, 22)
        k = 64 if "mxf4" in kind else 16 if kind == "f16" else 32
        step = 8 * cta_group
        heights = (128 * cta_group,) if block_size else (64 * cta_group, 128 * cta_group)
        transposed = bool(field(15, 15)), bool(field(16, 16))
        names = _TYPES.get(kind, {1: "e2m1"})
        reserved = _RESERVED_BITS.get(kind, (0, 1, 3, 6))
        types = names.get(field(7, 9), ""), names.get(field(10, 12), "")
        ids = (field(29, 30), field(4, 5)) if block_size else (0, 0)
        legal_ids = tuple(range(0, 4, k // block_size)) if block_size else (0,)
        unmodelled = {
            "sparsity": field(2, 2),
            "K = 96": k == 64 and field(31, 31),
            "block scales with M = 128 across a pair": (m, cta_group) == (128, 2) and block_size,
            "an f16 accumulator": not block_size and field(4, 5) == 0,
            "e5m2 or a 6-bit type": set(types) & {"e5m2", "e2m3", "e3m2"},
        }
        for feature, asked in unmodelled.items():
            if asked:
                raise EmulationError(
                    f"instruction descriptor {descriptor:#010x} is not modelled: it asks for {feature}"
                )
        rules = {
            f"the reserved bits {reserved} clear": not any(field(bit, bit) for bit in reserved),
            f"types for A and B from {names}": all(types),
            "one 16-bit type for both A and B": k != 16 or types[0] == types[1],
            "K-major operands for e2m1": ("e2m1", True) not in zip(types, transposed, strict=True),
            f"M = {' or M = '.join(map(str, heights))} for cta_group::{cta_group}, not {m}": m in heights,
            f"N from {step} to 256 in steps of {step}, not {n}": 0 < n <= 256 and n % step == 0,
            f"scale ids in {legal_ids} for blocks of {block_size}": set(ids) <= set(legal_ids),
            "ue8m0 scales for blocks of 32": block_size != 32 or field(23, 23),
            "type 1, f32, for D": block_size or field(4, 5) == 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise EmulationError(f"illegal instruction descriptor {descriptor:#010x}: it needs {rule}")
        scale_format = ("ue8m0" if field(23, 23) else "ue4m3") if block_size else None
        return cls(m, n, k, types, scale_format, *ids, field(13, 13) != field(14, 14), transposed)
