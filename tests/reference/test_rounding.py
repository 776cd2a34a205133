from fractions import Fraction

import numpy as np

from nvfp4.reference.rounding import fma, round_result, truncate
from tests.reference.exact import to_float32
from tests.support import assert_bits


def exact_fma(a, b, c):
    rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    return np.float32([to_float32(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in rows])


def test_fma_on_random_values(rng):
    a, b, c = np.ldexp(rng.standard_normal((3, 3000)), rng.integers(-20, 20, (3, 3000))).astype(np.float32)
    assert_bits(fma(a, b, c), exact_fma(a, b, c))


def test_fma_does_not_round_twice():
    # The product is 2**-46 of itself short of half an ulp of c, which float64 cannot see beside c.
    a = np.float32([1 + 2**-23, -1 - 2**-23, (1 + 2**-23) * 2**-75])
    b = np.float32([(1 - 2**-23) * 2**-24] * 2 + [(1 - 2**-23) * 2**-75])
    c = np.float32([1 + 2**-23, 1 + 2**-23, 2**-127 + 2**-149])
    assert ((a.astype(float) * b + c).astype(np.float32) != c).all()
    assert_bits(fma(a, b, c), exact_fma(a, b, c))


def test_truncate():
    x = np.array(
        [1 + 2**-23 - 2**-50, -1 + 2**-50, 1.9 * 2**-149, -(2.0**-150), 2.0**128 - 2.0**90, -(2.0**128)]
    )
    with np.errstate(over="ignore"):
        assert_bits(truncate(x), np.float32([1, -1 + 2**-24, 2**-149, 0, np.finfo(np.float32).max, -np.inf]))


def test_nan_results_have_one_pattern():
    nans = np.uint32([0xFFC00000, 0x7F800001]).view(np.float32)
    assert round_result(nans, "float32").view(np.uint32).tolist() == [0x7FFFFFFF] * 2
    assert round_result(nans, "bfloat16").view(np.uint16).tolist() == [0x7FFF] * 2
    assert round_result(nans, "float16").view(np.uint16).tolist() == [0x7FFF] * 2
