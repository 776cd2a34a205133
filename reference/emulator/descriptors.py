"""The shared-memory descriptors of wgmma and tcgen05, and tcgen05's instruction descriptor."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.tensor_maps import swizzle

_SWIZZLE_WIDTHS = (0, 128, 64, 32)
# The base offset is left out: only a tile that starts off its swizzle's period needs it.
_MATRIX_FIELDS = 0xC000_3FFF_3FFF_3FFF
_TCGEN05_VERSION = 1 << 46
_BYTE_TYPES = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_RESERVED_BITS = {"f8f6f4": (0, 1, 3, 6, 23, 29, 30, 31), "mxf8f6f4": (0, 1, 3, 6, 31)}


@lru_cache(maxsize=1024)
def operand_addresses(
    descriptor: int, rows: int, row_bytes: int = 32, *, tcgen05: bool = False
) -> np.ndarray:
    """Returns the shared address of each [row, byte] that one instruction reads from a K-major tile."""
    if descriptor & ~_MATRIX_FIELDS != _TCGEN05_VERSION * tcgen05:
        rule = "bit 46 must be set, and reserved bits, bit 61" if tcgen05 else "reserved bits"
        raise EmulationError(
            f"illegal descriptor {descriptor:#018x}: {rule} and the base offset must be clear"
        )
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = _SWIZZLE_WIDTHS[descriptor >> 62]
    row, byte = np.arange(rows)[:, None], np.arange(row_bytes)
    if width == 0:
        return start + row // 8 * stride + row % 8 * 16 + byte // 16 * leading + byte % 16
    if start % (8 * width) > width - row_bytes:
        raise EmulationError(
            f"illegal descriptor: address {start} is not in the first row of a swizzle pattern"
        )
    return swizzle(start + row // 8 * stride + row % 8 * width + byte, width)


class InstructionDescriptor(NamedTuple):
    """The instruction descriptor of `tcgen05.mma` (PTX ISA 9.7.16.4.2)."""

    m: int
    n: int
    k: int  # 64 packed nibbles, or 32 byte containers
    types: tuple[str, str]
    scale_format: str | None
    a_scale_byte: int
    b_scale_byte: int
    negated: bool

    @classmethod
    def decode(cls, descriptor: int, kind: str, block_size: int, cta_group: int) -> "InstructionDescriptor":
        """Unpacks and checks a descriptor. `block_size` values share a scale; it is 0 if there are none."""

        def field(low: int, high: int) -> int:
            return descriptor >> low & (1 << high - low + 1) - 1

        m, n = 16 * field(24, 28), 8 * field(17, 22)
        k = 64 if "mxf4" in kind else 32
        step = 8 * cta_group
        names = _BYTE_TYPES if k == 32 else {1: "e2m1"}
        reserved = _RESERVED_BITS.get(kind, (0, 1, 3, 6))
        types = names.get(field(7, 9), ""), names.get(field(10, 12), "")
        ids = (field(29, 30), field(4, 5)) if block_size else (0, 0)
        legal_ids = tuple(range(0, 4, k // block_size)) if block_size else (0,)
        unmodelled = {
            "sparsity": field(2, 2),
            "K = 96": k == 64 and field(31, 31),
            "M = 128 across a pair": (m, cta_group) == (128, 2),
            "M = 64": (m, cta_group, block_size) == (64, 1, 0),
            "an f16 accumulator": not block_size and field(4, 5) == 0,
            "e5m2 or a 6-bit type": set(types) - {"e2m1", "e4m3", ""},
            "an MN-major operand": any(field(15 + i, 15 + i) and types[i] == "e4m3" for i in range(2)),
        }
        for feature, asked in unmodelled.items():
            if asked:
                raise EmulationError(
                    f"instruction descriptor {descriptor:#010x} is not modelled: it asks for {feature}"
                )
        rules = {
            f"the reserved bits {reserved} clear": not any(field(bit, bit) for bit in reserved),
            f"types for A and B from {names}": all(types),
            "K-major operands, with bits 15 and 16 clear": not field(15, 16),
            f"M = {128 * cta_group} for cta_group::{cta_group}, not {m}": m == 128 * cta_group,
            f"N from {step} to 256 in steps of {step}, not {n}": 0 < n <= 256 and n % step == 0,
            f"scale ids in {legal_ids} for blocks of {block_size}": set(ids) <= set(legal_ids),
            "ue8m0 scales for blocks of 32": block_size != 32 or field(23, 23),
            "type 1, f32, for D": block_size or field(4, 5) == 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise EmulationError(f"illegal instruction descriptor {descriptor:#010x}: it needs {rule}")
        scale_format = ("ue8m0" if field(23, 23) else "ue4m3") if block_size else None
        return cls(m, n, k, types, scale_format, *ids, field(13, 13) != field(14, 14))
