from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from nvfp4 import QuantizedTensor, reference
from nvfp4.reference import adders
from nvfp4.reference.adders import Terms, nominal_exponents
from tests.reference.exact import exponent, instruction
from tests.support import assert_bits, random_tensor


def terms(values, format):
    values = np.asarray(values, np.float64).reshape(-1, 1)
    return Terms(values, nominal_exponents(values, format))


def blocks(values, scales, format="e4m3"):
    scales = np.repeat(scales, 4 // len(scales)).astype(np.float64)
    return Terms(
        (values * np.repeat(scales, 16)).reshape(-1, 1), nominal_exponents(scales.reshape(-1, 1), format)
    )


def unscaled(q):
    return reference.dequantize(QuantizedTensor(q.codes, q.scales)).astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "least", "exponents"),
    [("bfloat16", -126, (-12, 12)), ("bfloat16", -126, (-140, -120)), ("float16", -14, (-26, 4))],
)
@pytest.mark.parametrize(
    ("adder", "at_once", "bits", "floor", "shift"),
    [
        ("ampere", 8, 24, -132, 0),
        ("hopper", 16, 25, -133, 0),
        ("hopper", 16, 25, -133, -7),
        ("blackwell", 16, 25, -133, 0),
    ],
)
def test_16_bit_sums_against_fractions(rng, dtype, least, exponents, adder, at_once, bits, floor, shift):
    x = np.ldexp(rng.standard_normal((5, 80)), rng.integers(*exponents, (5, 80))).astype(dtype)
    w = random_tensor(rng, 6, 80, 1.0)
    expected = np.zeros((5, 6), np.float32)
    for i, j in np.ndindex(5, 6):
        pairs = list(zip(x[i].astype(float), unscaled(w)[j] * 2.0**shift, strict=True))
        for k in range(0, 80, at_once):
            live = [
                (Fraction(a * b), exponent(a, least) + exponent(b, least))
                for a, b in pairs[k : k + at_once]
                if a * b
            ]
            expected[i, j] = instruction(expected[i, j], live, bits, floor)
    expected *= np.float32(2.0**-shift)
    assert_bits(reference.matmul(x, w, summation=reference.Summation(adder, weight_shift=shift)), expected)
    assert (reference.matmul(x, w) != expected).any()


def test_blackwell_sum_against_fractions(rng):
    a, b = random_tensor(rng, 9, 208, 1.0), random_tensor(rng, 8, 208, 1.0)
    a.codes[rng.random(a.codes.shape) < 0.7] = 0
    sa, sb = (reference.decode_e4m3(q.scales).astype(float) for q in (a, b))
    expected = np.zeros((9, 8), np.float32)
    for i, j in np.ndindex(9, 8):
        products = (unscaled(a)[i] * unscaled(b)[j]).reshape(13, 16)
        for first in range(0, 13, 4):
            live = [
                (Fraction(products[k].sum()), exponent(sa[i, k], -6) + exponent(sb[j, k], -6))
                for k in range(first, min(first + 4, 13))
                if products[k].any()
            ]
            expected[i, j] = instruction(expected[i, j], live, 35, -139)
    assert_bits(reference.matmul(a, b, summation="blackwell"), expected)
    assert (reference.matmul(a, b, summation="hopper") != expected).any()


@pytest.mark.parametrize(
    ("products", "c", "bits"),
    [
        ([1], -(2**-35), 0x3F7FFFFF),
        ([1], -(2**-36), 0x3F800000),
        ([1, -1], -(2**-40), 0),
        ([], -(2**-40), 0xAB800000),
    ],
)
def test_published_blackwell_spot_values(products, c, bits):
    a = np.pad(np.float64(products), (0, 64 - len(products)))
    got = adders.sum_blocks(blocks(a, np.ones(4)), blocks(np.ones(64), np.ones(4)), np.float32([[c]]))
    assert got.view(np.uint32).item() == bits


@pytest.mark.parametrize(
    ("name", "dtype", "format", "adder"),
    [
        ("h100_dot_bf16", ml_dtypes.bfloat16, "bfloat16", adders.ADDER_16BIT),
        ("b200_dot_bf16", ml_dtypes.bfloat16, "bfloat16", adders.ADDER_16BIT),
        ("h100_dot_fp16", np.float16, "float16", adders.ADDER_16BIT),
        ("b200_dot_fp16", np.float16, "float16", adders.ADDER_16BIT),
        ("h100_dot_e4m3", ml_dtypes.float8_e4m3fn, "e4m3", adders.ADDER_FP8_HOPPER),
    ],
)
def test_recorded_dot_products(golden, name, dtype, format, adder):
    data = np.load(golden / f"hardware/{name}.npz")
    cases = zip(data["a"].view(dtype), data["b"].view(dtype), data["c"].view(np.float32), strict=True)
    got = [
        adders.sum_products(terms(a, format), terms(b, format), c.reshape(1, 1), adder) for a, b, c in cases
    ]
    assert_bits(np.ravel(got), data["d"].view(np.float32))


@pytest.mark.parametrize("format", ["e4m3", "e8m0"])
def test_simulated_fp4_dot_products(golden, format):
    data = np.load(golden / f"hardware/simulated_fp4_dot_u{format}.npz")
    a, b = (reference.decode_e2m1(reference.unpack_nibbles(data[side])) for side in "ab")
    sa, sb = (getattr(reference, f"decode_{format}")(data[side]) for side in ("sa", "sb"))
    with np.errstate(over="ignore"):
        got = [
            adders.sum_blocks(blocks(a[i], sa[i], format), blocks(b[i], sb[i], format), c.reshape(1, 1))
            for i, c in enumerate(data["c"].view(np.float32))
        ]
    assert_bits(np.ravel(got), data["d"].view(np.float32))


@pytest.mark.parametrize(("prefix", "dtype"), [("bf16", "bfloat16"), ("f16", "float16")])
@pytest.mark.parametrize("case", ["w4a16", "w4a4", "wide"])
def test_recorded_h100_products(golden, prefix, dtype, case):
    data = np.load(golden / "hardware/h100_gemm.npz")
    a, b = (data[f"{prefix}_{case}_{side}"].astype(dtype) for side in "ab")
    got = reference.matmul(a, b, summation="hopper")
    assert_bits(got, data[f"{prefix}_{case}_wgmma"])
    assert_bits(got, data[f"{prefix}_{case}_mma"])
