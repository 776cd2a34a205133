"""The shared-memory descriptors of wgmma and tcgen05, and tcgen05's instruction descriptor."""

from typing import NamedTuple

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.tensor_maps import swizzle

_SWIZZLE_WIDTHS = (0, 128, 64, 32)
_MATRIX_FIELDS = 0xC000_3FFF_3FFF_3FFF  # without the base offset, for tiles off their swizzle's period
_TCGEN05_VERSION = 1 << 46


def operand_addresses(
    descriptor: int, rows: int, row_bytes: int = 32, *, tcgen05: bool = False
) -> np.ndarray:
    """The shared address of each [row, byte] that one instruction reads from a K-major tile."""
    if descriptor & ~_MATRIX_FIELDS != _TCGEN05_VERSION * tcgen05:
        rule = "bit 46 must be set, and reserved bits, bit 61" if tcgen05 else "reserved bits"
        raise EmulationError(
            f"illegal descriptor {descriptor:#018x}: {rule} and the base offset must be clear"
        )
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width, row, byte = _SWIZZLE_WIDTHS[descriptor >> 62], np.arange(rows)[:, None], np.arange(row_bytes)
    if width == 0:
        return start + row // 8 * stride + row % 8 * 16 + byte // 16 * leading + byte % 16
    if start % (8 * width) > width - row_bytes:
        raise EmulationError(
            f"illegal descriptor: address {start} is not in the first row of a swizzle pattern"
        )
    return swizzle(start + row // 8 * stride + row % 8 * width + byte, width)


class ScaledProduct(NamedTuple):
    """The instruction descriptor of the kinds mxf4 and mxf4nvf4 (PTX ISA 9.7.16.4.2)."""

    m: int
    n: int
    scale_format: str
    a_scale_byte: int
    b_scale_byte: int
    negated: bool

    @classmethod
    def decode(cls, descriptor: int, block: int, cta_group: int) -> "ScaledProduct":
        def field(low: int, high: int) -> int:
            return descriptor >> low & (1 << high - low + 1) - 1

        m, n, step, ids = 16 * field(24, 28), 8 * field(17, 22), 8 * cta_group, (field(29, 30), field(4, 5))
        if field(2, 2) or field(31, 31) or (m, cta_group) == (128, 2):
            raise EmulationError(
                f"instruction descriptor {descriptor:#010x} is not modelled:"
                " it asks for sparsity, K = 96, or M = 128 across a pair"
            )
        legal_ids = (0,) if block == 16 else (0, 2)
        rules = {
            "the reserved bits 0, 1, 3 and 6 clear": not field(0, 3) and not field(6, 6),
            "type 1, e2m1, for both A and B": field(7, 9) == field(10, 12) == 1,
            "K-major operands, with bits 15 and 16 clear": not field(15, 16),
            f"M = {128 * cta_group} for cta_group::{cta_group}, not {m}": m == 128 * cta_group,
            f"N from {step} to 256 in steps of {step}, not {n}": 0 < n <= 256 and n % step == 0,
            f"scale ids in {legal_ids} for blocks of {block}": set(ids) <= set(legal_ids),
            "ue8m0 scales for blocks of 32": block == 16 or field(23, 23),
        }
        for rule, holds in rules.items():
            if not holds:
                raise EmulationError(f"illegal instruction descriptor {descriptor:#010x}: it needs {rule}")
        return cls(m, n, "ue8m0" if field(23, 23) else "ue4m3", *ids, field(13, 13) != field(14, 14))
