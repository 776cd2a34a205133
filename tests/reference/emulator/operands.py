"""Random block-scaled operands, and their product by the oracle."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from nvfp4.reference.adders import Terms, nominal_exponents, sum_blocks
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
