"""Random block-scaled operands, and their product by the oracle."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from nvfp4.reference.adders import DEAD, Adder, Terms, nominal_exponents, sum_blocks, sum_products
from nvfp4.reference.rounding import round_result


class Scaled(NamedTuple):
    codes: np.ndarray  # [rows, K], one to a byte
    scales: np.ndarray  # [rows, blocks], as ml_dtypes floats

    @property
    def packed(self):
        return self.codes[:, ::2] | self.codes[:, 1::2] << 4

    @property
    def terms(self):
        name = "e4m3" if self.scales.dtype == ml_dtypes.float8_e4m3fn else "e8m0"
        scales = np.abs(self.scales.astype(np.float64))
        scales = scales.repeat(self.codes.shape[1] // 16 // scales.shape[1], 1).T
        values = self.codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64).T
        return Terms(values * scales.repeat(16, 0), nominal_exponents(scales, name))


def random_scaled(rng, rows, k, block=16):
    codes = rng.integers(0, 16, (rows, k), np.uint8)
    if block == 16:
        return Scaled(codes, rng.integers(0, 0x7F, (rows, k // 16), np.uint8).view(ml_dtypes.float8_e4m3fn))
    return Scaled(codes, rng.integers(110, 140, (rows, k // 32), np.uint8).view(ml_dtypes.float8_e8m0fnu))


def scaled_product(a, b, c=None):
    c = np.zeros((len(a.codes), len(b.codes)), np.float32) if c is None else c
    return round_result(sum_blocks(a.terms, b.terms, c), "float32").view(np.uint32)


def extreme_scales(m, n, k):
    """MXFP4 operands of ones, and the bits of their product, worked out by hand.

    A's scales are byte 0, which is 2**-127 and not zero. B's are 2**127, but 1 in row 1 and 2**-20 in row 2,
    whose sums are tiny. Row 3 of A has a NaN scale over zeros.
    """
    a, b = (Scaled(np.full((r, k), 2, np.uint8), np.zeros((r, k // 32), np.uint8)) for r in (m, n))
    b.scales[:], b.scales[1], b.scales[2] = 254, 127, 107
    a.codes[3], a.scales[3, -1] = 0, 255
    expected = np.full((m, n), k, np.float32)
    expected[:, 1], expected[:, 2] = k * 2.0**-127, k * 2.0**-147
    expected = expected.view(np.uint32)
    expected[3] = 0x7FFF_FFFF
    return *(Scaled(x.codes, x.scales.view(ml_dtypes.float8_e8m0fnu)) for x in (a, b)), expected


class Bytes(NamedTuple):
    """An operand of the kinds f8f6f4 and mxf8f6f4."""

    kind: str
    codes: np.ndarray  # [rows, K], one to a byte
    scales: np.ndarray  # [rows, K / 32], as ue8m0 bytes

    @property
    def containers(self):
        """As registers hold them."""
        return self.codes << 2 if self.kind == "e2m1" else self.codes

    @property
    def packed(self):
        """As shared memory holds them. The padding is not zero."""
        if self.kind == "e4m3":
            return self.codes
        pairs = Scaled(self.codes, None).packed.reshape(len(self.codes), -1, 8)
        return np.concatenate([pairs, ~pairs], -1).reshape(self.codes.shape)

    @property
    def terms(self):
        dtype = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": ml_dtypes.float8_e4m3fn}[self.kind]
        values, powers = (
            self.codes.view(dtype).astype(np.float64),
            self.scales.repeat(32, 1).astype(int) - 127,
        )
        exponents = np.maximum(np.frexp(values)[1] - 1, ml_dtypes.finfo(dtype).minexp) + powers
        return Terms(np.ldexp(values, powers).T, np.where(values == 0, DEAD, exponents).T)


def random_bytes(rng, kind, rows, k, scaled):
    codes = rng.integers(0, 16 if kind == "e2m1" else 256, (rows, k), np.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    return Bytes(
        kind, codes, rng.integers(*((115, 140) if scaled else (127, 128)), (rows, k // 32), np.uint8)
    )


def byte_product(a, b, c=None):
    c = np.zeros((len(a.codes), len(b.codes)), np.float32) if c is None else c
    adder = Adder(terms=32, aligned_bits=25, min_exponent=-133)  # as MMA-Sim measured it
    return sum_products(a.terms, b.terms, c, adder).view(np.uint32)
