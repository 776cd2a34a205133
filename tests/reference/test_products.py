import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4 import QuantizedTensor, reference
from nvfp4.reference import Summation, products
from tests.support import E2M1, assert_bits, random_pair, random_tensor, random_x

ADDERS = ["exact", "ampere", "hopper", "blackwell"]


def values(q):
    codes = np.stack([q.codes & 15, q.codes >> 4], -1).reshape(q.shape)
    return np.float64(E2M1)[codes] * np.repeat(q.scales.view(ml_dtypes.float8_e4m3fn).astype(float), 16, -1)


def test_exact_is_the_float64_sum_then_the_globals_then_the_bias(rng):
    x, w = random_x(rng, 7, 160, "nvfp4"), random_tensor(rng, 33, 160, kind="divide")
    bias = rng.standard_normal(33, np.float32)
    expected = (values(x) @ values(w).T).astype(np.float32) * (
        x.global_scale * (np.float32(1) / w.global_scale)
    )
    assert_bits(reference.matmul(x, w), expected)
    assert_bits(reference.gemm(x, w, bias=bias), expected + bias)


@pytest.mark.parametrize("summation", ADDERS)
def test_chunk_sizes_do_not_matter(rng, monkeypatch, summation):
    x, w = random_x(rng, 11, 96, "nvfp4"), random_tensor(rng, 37, 96)
    whole = reference.matmul(x, w, summation=summation)
    small = {
        "BLAS_VALUES": 960,
        "BLAS_TOKENS": 4,
        "DECODE_VALUES": 300,
        "ADDER_TOKENS": 3,
        "ADDER_COLUMNS": 5,
    }
    for name, value in small.items():
        monkeypatch.setattr(products, f"_{name}", value)
    assert_bits(reference.matmul(x, w, summation=summation), whole)


@pytest.mark.parametrize("summation", ADDERS)
def test_rows_and_cols_pick_from_the_whole(rng, summation):
    x, pair = random_x(rng, 12, 64).reshape(3, 4, 64), random_pair(rng, 20, 64)
    options = {"bias": tuple(rng.standard_normal((2, 20))), "summation": summation, "limit": 1.0}
    whole = reference.gate_up_swiglu(x, *pair, **options)
    assert whole.shape == (3, 4, 20)
    part = reference.gate_up_swiglu(x, *pair, rows=[11, 0, -1], cols=slice(3, 20, 4), **options)
    assert_bits(part, whole.reshape(12, 20)[[11, 0, 11], 3::4])
    assert reference.gate_up_swiglu(x, *pair, rows=[], **options).shape == (0, 20)


@pytest.mark.parametrize("adder", ADDERS)
def test_split_sums_are_added_in_order(rng, adder):
    a, b = random_tensor(rng, 16, 400, 1.0), random_tensor(rng, 16, 400, 1.0)

    def part(begin, end):
        cut = [
            QuantizedTensor(q.codes[:, begin // 2 : end // 2], q.scales[:, begin // 16 : end // 16])
            for q in (a, b)
        ]
        return reference.matmul(*cut, summation=adder)

    got = reference.matmul(a, b, summation=Summation(adder, (128, 256)))
    assert_bits(got, (part(0, 128) + part(128, 256)) + part(256, 400))


@given(
    st.integers(0, 999),
    st.integers(1, 40),
    st.sampled_from(["bfloat16", "float16", "nvfp4"]),
    st.integers(-135, 0),
)
def test_adders_stay_within_the_bound(seed, blocks, dtype, exponent):
    rng = np.random.default_rng(seed)
    x, w = random_x(rng, 4, 16 * blocks, dtype), random_tensor(rng, 9, 16 * blocks)
    if dtype != "nvfp4":
        x = np.ldexp(x.astype(float), exponent // (1 if dtype == "bfloat16" else 6)).astype(dtype)
    exact, bound = reference.matmul(x, w).astype(float), reference.error_bound(x, w)
    for adder in ("ampere", "hopper", "blackwell", Summation("hopper", weight_shift=-7)):
        assert (np.abs(reference.matmul(x, w, summation=adder) - exact) <= bound).all()


@pytest.mark.parametrize("adder", ["exact", "hopper"])
def test_a_weight_shift_changes_no_bit_of_usual_sums(rng, adder):
    x, w = random_x(rng, 8, 256), random_tensor(rng, 64, 256)
    shifted = Summation(adder, (64,), weight_shift=-7)
    assert_bits(
        reference.matmul(x, w, summation=shifted), reference.matmul(x, w, summation=Summation(adder, (64,)))
    )
    assert repr(shifted).endswith("weight_shift=-7)") and "2**-7" in str(shifted)


def test_bad_weight_shifts():
    with pytest.raises(ValueError, match="weight_shift=3 must be 0 or -7"):
        Summation("hopper", weight_shift=3)
    for options in ({"adder": "ampere"}, {"adder": "hopper", "compute": "fp8"}):
        with pytest.raises(ValueError, match="Hopper's 16-bit"):
            Summation(**options, weight_shift=-7)


def test_the_bound_is_tight_enough_to_mean_something(rng):
    x, w = random_x(rng, 8, 256), random_tensor(rng, 64, 256)
    assert np.median(reference.error_bound(x, w) / np.abs(reference.matmul(x, w))) < 1e-3


@pytest.mark.parametrize("summation", ADDERS)
def test_infinity_and_nan(summation):
    x = np.zeros((4, 32), "bfloat16")
    x[:, 0], x[:, 16] = [np.inf, np.inf, np.nan, 3e38], [1, -np.inf, 1, 3e38]
    got = reference.matmul(x, np.ones((1, 32), "bfloat16"), summation=summation)
    assert got.view(np.uint32).ravel().tolist() == [0x7F800000, 0x7FFFFFFF, 0x7FFFFFFF, 0x7F800000]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"summation": "volta"}, "summation='volta' is unknown"),
        ({"summation": Summation("hopper", (64,))}, "do not fit K=64"),
        ({"rows": [2]}, "rows must select from 0 to 1"),
        ({"cols": [0.5]}, "cols must select"),
    ],
)
def test_bad_options(rng, options, message):
    with pytest.raises(ValueError, match=message):
        reference.matmul(random_x(rng, 2, 64), random_tensor(rng, 3, 64), **options)


@pytest.mark.parametrize("adder", ADDERS)
def test_bit_7_of_a_scale_is_a_sign_unless_the_summation_ignores_it(adder):
    ones = np.full((1, 32), 0x22, np.uint8)
    x = QuantizedTensor(ones, np.uint8([[0x38, 0xB8, 0xC0, 0x38]]))  # 1, -1, -2 and 1
    w = QuantizedTensor(ones, np.uint8([[0x38, 0x38, 0x38, 0xC4]]))  # 1, 1, 1 and -3
    assert reference.matmul(x, w, summation=adder) == 16 * (1 - 1 - 2 - 3)
    unsigned = Summation(adder, unsigned_scales=True)
    assert reference.matmul(x, w, summation=unsigned) == 16 * (1 + 1 + 2 + 3)
    assert reference.gemm(x, w, summation=unsigned, out_dtype="float32") == 16 * (1 + 1 + 2 + 3)


def test_unsigned_scales_leave_mxfp4_alone(rng):
    x, w = (reference.quantize(1000 * rng.standard_normal((3, 64)), "mxfp4") for _ in range(2))
    assert x.scales.min() >= 0x80
    unsigned = Summation("blackwell", unsigned_scales=True)
    assert_bits(reference.matmul(x, w, summation=unsigned), reference.matmul(x, w, summation="blackwell"))
