"""The oracle of `compute="fp8"`, against ml_dtypes' E4M3 and sums that are worked out by hand."""

import ml_dtypes
import numpy as np
import pytest

from nvfp4 import reference
from nvfp4.reference import Summation
from tests.support import assert_bits, awkward_values, every_product, exact_tensor, random_tensor, random_x

FP8 = {"compute": "fp8", "out_dtype": "float32"}
each_adder = pytest.mark.parametrize("adder", ["exact", "hopper"])


def e4m3(values):
    return np.asarray(values, np.float32).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def weights_seen(weight, **options):
    """Returns the weights as the tensor core gets them. A one-hot token reads a column."""
    x = reference.quantize(np.eye(weight.shape[-1]), "fp8", global_scale=1.0)
    return reference.gemm(x, weight, **FP8, **options).T


@each_adder
@pytest.mark.parametrize(("largest", "shift"), [(448, -3), (320, -3), (288, -2), (1, 6), (2**-9, 15)])
def test_each_nvfp4_product_is_shifted_to_fill_e4m3_and_rounded(adder, largest, shift):
    weight = every_product("nvfp4", np.arange(reference.encode_e4m3(largest) + 1))
    expected = e4m3(reference.dequantize(weight) * 2.0**shift)
    assert 224 <= expected.max() <= 448
    np.testing.assert_array_equal(weights_seen(weight, summation=adder), expected * 2.0**-shift)


@pytest.mark.parametrize("largest", [20, 127, 250])
def test_mxfp4_is_exact_down_to_a_scale_14_binades_below_the_largest(largest):
    weight = every_product("mxfp4", np.arange(largest, largest - 20, -1))
    exact = (weights_seen(weight) == reference.dequantize(weight)).all(1)
    assert exact.tolist() == [True] * 15 + [False] * 5


def test_fp4_is_exact(rng):
    weight = random_tensor(rng, 8, 32, 0.25, format="fp4")
    np.testing.assert_array_equal(weights_seen(weight), reference.dequantize(weight))


def test_the_shift_is_the_whole_matrix_s_and_ignores_nan():
    weight = every_product("nvfp4", [0x7F, 0x7E, 0x01])
    seen = weights_seen(weight)
    assert np.isnan(seen[0]).all() and np.isfinite(seen[1:]).all() and not seen[2, :7].any()
    assert_bits(weights_seen(weight, cols=[2]), seen[2:])


def test_each_token_is_rounded_under_its_own_scale(rng):
    x = np.ldexp(rng.standard_normal((9, 64), np.float32), np.arange(-40, 50, 10)[:, None])
    weight, scales = random_tensor(rng, 5, 64, 1.0, format="fp4"), np.abs(x).max(1)[:, None] / np.float32(448)
    sums = e4m3(x / scales) @ reference.dequantize(weight).astype(np.float64).T
    assert_bits(reference.gemm(x, weight, **FP8), sums.astype(np.float32) * scales)


@each_adder
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_token_is_what_quantize_makes_of_it_alone(rng, adder, dtype):
    x, weight, options = awkward_values(rng, 20, dtype), random_tensor(rng, 7, 64), FP8 | {"summation": adder}
    alone = [
        reference.gemm(reference.quantize(row, "fp8", check_finite=False), weight, **options) for row in x
    ]
    got = reference.gemm(x, weight, **options)
    assert_bits(got, np.stack(alone))
    assert np.isnan(got).any(1).nonzero()[0].tolist() == [4, 5]


def test_hopper_keeps_13_bits_below_the_largest_product():
    """The first product is 2**8 * 2**8. With 2**3 it is the smallest that counts, in that step or a later."""
    weight = exact_tensor([[4] + [1] * 63])
    for k, value, counts in [(1, 2**-3, True), (1, 2**-4, False), (40, 2**-3, True), (40, 2**-4, False)]:
        x = np.zeros(64)
        x[0], x[k] = 256, value
        q = reference.quantize(x, "fp8", global_scale=1.0)
        assert reference.gemm(q, weight, summation="hopper", **FP8).item() == 1024 + value * counts
        assert reference.gemm(
            q, weight, summation=Summation("hopper", (32,)), **FP8
        ).item() == 1024 + value * (counts or k > 32)
        assert reference.gemm(q, weight, **FP8).item() == 1024 + value


def test_a_summation_brings_its_compute(rng):
    x, weight, summation = random_x(rng, 3, 64), random_tensor(rng, 7, 64), Summation("hopper", compute="fp8")
    expected = reference.gemm(x, weight, summation="hopper", **FP8)
    assert_bits(reference.matmul(x, weight, summation=summation), expected)
    assert (expected != reference.matmul(x, weight, summation="hopper")).all()
    assert str(summation) == "hopper on FP8" and eval(repr(summation)) == summation


def test_bad_arguments(rng):
    x, weight = random_x(rng, 3, 64), random_tensor(rng, 64, 64)
    for words, given, q, options in [
        ("compute='int8' is unknown", x, weight, {"compute": "int8"}),
        ("no 'ampere' adder", x, weight, FP8 | {"summation": "ampere"}),
        ("not nf4", x, random_tensor(rng, 8, 64, format="nf4"), FP8),
        ("x is nvfp4, but weights with compute='fp8' take float or fp8", reference.quantize(x), weight, FP8),
    ]:
        with pytest.raises(ValueError, match=words):
            reference.gemm(given, q, **options)
    with pytest.raises(ValueError, match="leave out activation_format"):
        reference.mlp(x, weight, weight, weight, compute="fp8", activation_format="fp8")
    with pytest.raises(TypeError, match="the weight is floats"):
        reference.matmul(x, x, summation=Summation(compute="fp8"))
