"""Faults met in other NVFP4 libraries, each with a result that is known without the oracle."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4 import QuantizedTensor
from nvfp4.reference.arrays import to_numpy
from tests.support import (
    E2M1,
    assert_bits,
    exact_tensor,
    random_pair,
    random_tensor,
    random_x,
    run_and_compare,
)

ONE_HOT = np.eye(1, 64, dtype="bfloat16")


def hot(value, n=1, **scales):
    return exact_tensor(np.tile(value * np.eye(1, 64), (n, 1)), **scales)


def either_x(op, x, w, **options):
    """Blackwell has a kernel for each kind of x, so where NVFP4 holds x exactly, both must agree."""
    result = op(x, w, **options)
    if isinstance(x, np.ndarray) and np.isin(x, E2M1).all():
        assert_bits(op(exact_tensor(x), w, **options), result)
    return result


def swiglu(backend, gate, up, x=ONE_HOT, **options):
    w = nvfp4.pack(gate, up, backend=backend)
    return either_x(nvfp4.gate_up_swiglu, x, w, out_dtype="float32", **options)


def gemm(backend, x, weight, out_dtype="float32"):
    return either_x(nvfp4.gemm, x, nvfp4.pack(weight, backend=backend), out_dtype=out_dtype)


def test_gate_and_up_keep_their_own_globals(backend):
    assert swiglu(backend, hot(1), hot(1, global_scale=4)) == pytest.approx(2.92423, abs=1e-5)
    assert swiglu(backend, hot(1, global_scale=4), hot(1)) == pytest.approx(3.92806, abs=1e-5)


def test_a_global_is_not_folded_into_block_scales(backend):
    w = nvfp4.pack(hot(1), hot(1, scale=0x39, global_scale=0.75), backend=backend)
    for x in (ONE_HOT, hot(1)):
        assert [half.item() for half in nvfp4.gate_up(x, w, out_dtype="float32")] == [1, 0.84375]


@pytest.mark.parametrize(("stored", "kind"), [(2688, "divide"), (1 / 2688, "multiply")])
def test_multiplier_or_divisor(backend, stored, kind):
    q = hot(6, scale=0x7E, global_scale=stored, kind=kind)
    assert gemm(backend, ONE_HOT, q) == pytest.approx(1, abs=2**-23)
    assert gemm(backend, q, hot(1)) == pytest.approx(1, abs=2**-23)
    back = nvfp4.unpack(nvfp4.pack(q, backend=backend))
    assert (back.global_scale, back.global_kind) == (np.float32(stored), kind)


def test_the_activation_global_counts(rng, backend):
    values, pair = rng.choice(E2M1, (5, 64)), random_pair(rng, 40, 64)
    plain, scaled = exact_tensor(values), exact_tensor(values, scale=0x78, global_scale=1 / 256)
    assert_bits(swiglu(backend, *pair, scaled), swiglu(backend, *pair, plain))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("quantized", [False, True])
def test_nan_stays_in_its_row(rng, backend, library, bad, quantized):
    x, w = random_x(rng, 19, 80), nvfp4.pack(*random_pair(rng, 40, 80), backend=backend)
    spoiled, results = [0, 7, 18], []
    for value in (0, bad):
        x[spoiled] = value
        given = nvfp4.quantize(library(x), check_finite=False) if quantized else library(x)
        results.append(to_numpy(nvfp4.gate_up_swiglu(given, w, out_dtype="float32")))
    assert_bits(np.delete(results[1], spoiled, 0), np.delete(results[0], spoiled, 0))
    assert np.isnan(results[1][spoiled]).all()


def test_a_negative_scale_in_x_negates_its_block(backend):
    x = exact_tensor(np.ones((1, 32)), scale=[[0xC0, 0x38]])
    assert gemm(backend, x, exact_tensor(np.ones((1, 32)))).item() == -2 * 16 + 16


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "nvfp4"])
def test_a_nan_scale_spoils_only_its_column(rng, backend, dtype):
    weight = random_tensor(rng, 70, 144)
    weight.scales[[3, 69], [0, 8]] = 0x7F
    weight.codes[3] = 0
    got = run_and_compare("gemm", random_x(rng, 4, 144, dtype), [weight], backend, out_dtype="float32")
    assert np.array_equal(np.isnan(got), np.tile(np.isin(np.arange(70), [3, 69]), (4, 1)))


@pytest.mark.parametrize("k", [16, 48, 80, 576, pytest.param(2880, marks=pytest.mark.slow_to_emulate)])
def test_k_tail(backend, library, k):
    x = np.full((3, k + 64), np.nan, "bfloat16")
    x[:, :k] = 1
    wide = exact_tensor(np.ones((20, k + 64)))
    wide.scales[:, k // 16 :] = 0x7F
    wide = library(wide)
    ones = QuantizedTensor(wide.codes[:, : k // 2], wide.scales[:, : k // 16])
    assert_bits(gemm(backend, library(x)[:, :k], ones), np.full((3, 20), k, np.float32))
    assert_bits(gemm(backend, ones, ones), np.full((20, 20), k, np.float32))


@pytest.mark.slow_to_emulate
def test_scales_advance_along_k(backend):
    scales = np.arange(8, 8 + 112, dtype=np.uint8) * np.ones((3, 1), np.uint8)
    first_of_each_block = np.eye(112 * 16, dtype="bfloat16")[::16]
    got = gemm(backend, first_of_each_block, exact_tensor(np.ones((3, 112 * 16)), scale=scales))
    assert_bits(got.T, scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32))


@pytest.mark.parametrize(
    "n", [1, 17, 144, 160, 176, 352, pytest.param(2880, marks=pytest.mark.slow_to_emulate)]
)
def test_padding_does_not_move_the_seam(backend, n):
    assert swiglu(backend, hot(1, n), hot(4, n)) == pytest.approx(np.full((1, n), 2.92423), abs=1e-5)


def test_nibble_order(backend):
    weight = QuantizedTensor(np.uint8([[0x72] + [0] * 7]), np.uint8([[0x38]]))
    assert gemm(backend, np.eye(2, 16, dtype="bfloat16"), weight).tolist() == [[1], [6]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "nvfp4"])
def test_every_code_times_every_scale(backend, dtype):
    scales = np.arange(127, dtype=np.uint8)[:, None]
    table = (scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * np.float32(E2M1)).T + np.float32(0)
    for shift in range(16):  # each code passes through each position of the packed word
        q = exact_tensor(np.tile(np.roll(E2M1, shift), (127, 1)), scale=scales)
        identity = exact_tensor(np.eye(16)) if dtype == "nvfp4" else np.eye(16, dtype=dtype)
        assert_bits(gemm(backend, identity, q), np.roll(table, shift, 0))
    assert_bits(gemm(backend, q, exact_tensor(np.eye(16))).T, np.roll(table, shift, 0))


def test_float16_does_not_overflow_before_the_global(backend):
    weight = exact_tensor(np.full((1, 128), 6), scale=0x7E, global_scale=1 / 2688)
    assert gemm(backend, np.ones((1, 128), np.float16), weight, "float16").item() == 128


def test_the_clamp(backend):
    def sixteen(sign):
        return hot(4 * sign, global_scale=4)

    assert swiglu(backend, sixteen(1), sixteen(-1), limit=7, alpha=1.702, beta=1) == pytest.approx(
        -41.99972, abs=1e-5
    )
    assert swiglu(backend, sixteen(1), sixteen(-1), limit=10) == pytest.approx(-99.99546, abs=2e-5)
    assert swiglu(backend, sixteen(-1), hot(2, global_scale=0.5), limit=10) == pytest.approx(
        -1.80056e-6, rel=1e-5
    )
    assert_bits(swiglu(backend, sixteen(1), sixteen(-1), limit=0), swiglu(backend, sixteen(1), sixteen(-1)))


def test_the_type_of_x_chooses_the_arithmetic(backend):
    x = np.pad([[6, 1.25]], ((0, 0), (0, 14))).astype("bfloat16")
    second_column = exact_tensor(np.eye(1, 16, 1))
    assert gemm(backend, x, second_column).item() == 1.25
    assert gemm(backend, nvfp4.quantize(x, global_scale=1), second_column).item() == 1


@pytest.mark.parametrize("prepare", [np.asarray, partial(nvfp4.quantize, amax=6)], ids=["float", "nvfp4"])
@pytest.mark.slow_to_emulate
def test_a_token_s_bits_do_not_depend_on_its_batch(rng, backend, prepare):
    x, w = random_x(rng, 257, 2048), nvfp4.pack(*random_pair(rng, 96, 2048), backend=backend)
    together = nvfp4.gate_up_swiglu(prepare(x), w, split_k=1, out_dtype="float32")
    for token in (0, 100, 256):
        assert_bits(
            nvfp4.gate_up_swiglu(prepare(x[token]), w, split_k=1, out_dtype="float32"), together[token]
        )


@pytest.mark.parametrize("split_k", [None, 1, 5])
@pytest.mark.parametrize("dtype", ["bfloat16", "nvfp4"])
@pytest.mark.too_big_to_emulate
def test_twenty_runs_give_the_same_bits(rng, backend, split_k, dtype):
    x, w = random_x(rng, 33, 2048, dtype), nvfp4.pack(*random_pair(rng, 200, 2048), backend=backend)
    assert (
        len({nvfp4.gate_up_swiglu(x, w, split_k=split_k, out_dtype="float32").tobytes() for _ in range(20)})
        == 1
    )
