"""Narrow conversions against ml_dtypes and a B200, and packed FMAs against exact arithmetic."""

import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError
from tests.reference.emulator.snippets import run_on_registers

TO_E2M1 = "cvt.rn.satfinite.e2m1x2.f32 b0, r0, r1; cvt.u32.u8 r0, b0;"
FROM_E2M1 = "mov.b32 {b0, _, _, _}, r0; cvt.rn.f16x2.e2m1x2 r0, b0;"
TO_E4M3 = "cvt.rn.satfinite.e4m3x2.f32 h, r0, r1; cvt.u32.u16 r0, h;"
FROM_E4M3 = "cvt.u16.u32 h, r0; cvt.rn.f16x2.e4m3x2 r0, h;"
FORMATS = [(ml_dtypes.float4_e2m1fn, 4, TO_E2M1, FROM_E2M1), (ml_dtypes.float8_e4m3fn, 8, TO_E4M3, FROM_E4M3)]


def apply(body, *columns, target="sm_120a", **options):
    """r0 for each row of the columns, which start in r0 and up."""
    words = np.stack([np.ascontiguousarray(column).view(np.uint32) for column in columns])
    padded = np.pad(words, ((0, 0), (0, -words.shape[1] % 32)))
    warps = np.split(padded, padded.shape[1] // 32, 1)
    found = [run_on_registers(body, part, [0], target=target, **options)[0] for part in warps]
    return np.concatenate(found)[: words.shape[1]]


@pytest.mark.parametrize(("dtype", "bits", "encode", "decode"), FORMATS)
def test_every_code_and_every_tie(dtype, bits, encode, decode):
    codes = np.arange(1 << bits, dtype=np.uint8)
    values = codes.view(dtype).astype(np.float32)
    found = apply(decode, codes[::-1].astype(np.uint32) << bits | codes).view(np.float16)
    np.testing.assert_array_equal(found.reshape(-1, 2), np.stack([values, values[::-1]], 1))

    finite = np.unique(values[np.isfinite(values)])
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate(
        [finite, ties, np.nextafter(ties, 999), np.nextafter(ties, -999), np.float32([1e9, -np.inf])]
    )
    expected = np.clip(x, finite[0], finite[-1]).astype(dtype).view(np.uint8).astype(np.uint32)
    assert np.array_equal(apply(encode, x[::-1], x), expected[::-1] << bits | expected)


def test_e2m1_conversions_recorded_on_a_b200(golden):
    record = json.loads((golden / "hardware/b200_cvt_e2m1.json").read_text())
    for opcode, body in (("cvt.rn.satfinite.e2m1x2.f32", TO_E2M1), ("cvt.rn.f16x2.e2m1x2", FROM_E2M1)):
        *sources, expected = np.array(
            [[int(word, 16) for word in row] for row in record[opcode]], np.uint32
        ).T
        assert np.array_equal(apply(body, *sources), expected)


@pytest.mark.parametrize(("dtype", "bits", "encode", "decode"), FORMATS)
def test_relu_turns_negative_values_into_zero_and_leaves_nan(dtype, bits, encode, decode):
    x, ones = np.float32([1.5, -1.5, -0.0, -np.inf, -np.nan]), np.ones(5, np.float32)
    one, half_more = np.array([1, 1.5], dtype).view(np.uint8).tolist()
    found = apply(encode.replace(".rn", ".rn.relu"), ones, x)
    assert found.tolist() == [one << bits | code for code in (half_more, 0, 0, 0, (1 << bits - 1) - 1)]
    pair = np.uint32([(one | 1 << bits - 1) << bits | half_more])
    assert apply(decode.replace(".rn", ".rn.relu"), pair).view(np.float16).tolist() == [1.5, 0]


def test_exponents_from_a_pair_of_bfloat16():
    pair = np.array([3, 0.25], ml_dtypes.bfloat16)
    body = "cvt.r{}.satfinite.ue8m0x2.bf16x2 h, r0; cvt.u32.u16 r0, h;"
    assert [apply(body.format(mode), pair).item() for mode in "zp"] == [125 << 8 | 128, 125 << 8 | 129]


STOCHASTIC = {
    ml_dtypes.float4_e2m1fn: "cvt.rs.satfinite.e2m1x4.f32 h, {r0, r1, r2, r3}, r4; cvt.u32.u16 r0, h;",
    ml_dtypes.float8_e4m3fn: "cvt.rs.satfinite.e4m3x4.f32 r0, {r0, r1, r2, r3}, r4;",
}


def round_stochastically(dtype, x, rbits):
    """`x` has a row for each of the four sources, and so has the result."""
    bits, x = ml_dtypes.finfo(dtype).bits, np.broadcast_to(np.float32(x), (4, len(rbits)))
    words = apply(STOCHASTIC[dtype], *x, np.uint32(rbits), target="sm_100a", approximate=True)
    codes = words >> bits * np.arange(4)[::-1, None] & (1 << bits) - 1
    return codes.astype(np.uint8).view(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", STOCHASTIC)
def test_stochastic_rounding_gives_a_neighbour_and_has_no_bias(rng, dtype):
    x = np.array([[0.3], [-1.1], [2.9], [-5.7]])
    found = round_stochastically(dtype, x, rng.integers(0, 2**32, 2048))
    values = np.unique(np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(float))
    for row, (wanted,), above in zip(found, x, np.searchsorted(values, x[:, 0]), strict=True):
        assert set(row) == {values[above - 1], values[above]}
        assert abs(row.mean() - wanted) < 0.04 * (values[above] - values[above - 1])


@pytest.mark.parametrize("dtype", STOCHASTIC)
def test_stochastic_rounding_keeps_exact_values_and_saturates(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    found = round_stochastically(dtype, [[1.5], [-0.0], [largest * 1.01], [-np.inf]], [0, 2**32 - 1])
    assert found.T.tobytes() == np.float32([[1.5, -0.0, largest, -largest]] * 2).tobytes()


@pytest.mark.parametrize(
    ("dtype", "tie", "deciding_bits"),
    [(ml_dtypes.float4_e2m1fn, 1.25, [8, 31, 0, 23]), (ml_dtypes.float8_e4m3fn, 1.0625, [16, 31, 0, 15])],
)
def test_the_random_bit_that_decides_a_tie_is_a_b200_s(dtype, tie, deciding_bits):
    went_up = round_stochastically(dtype, tie, 1 << np.arange(32)) > tie
    assert np.argwhere(went_up).tolist() == [list(pair) for pair in enumerate(deciding_bits)]


def test_desktop_blackwell_has_no_stochastic_rounding():
    with pytest.raises(EmulationError, match=r"sm_120a does not have cvt\.rs"):
        apply(STOCHASTIC[ml_dtypes.float4_e2m1fn], np.uint32([0]), approximate=True)


HALVES = [("f16x2", "float16"), ("bf16x2", "bfloat16")]


@pytest.mark.parametrize(("kind", "dtype"), HALVES)
def test_packed_narrowing_and_subtraction_round_to_even(kind, dtype):
    ulp = float(ml_dtypes.finfo(dtype).eps)
    x = np.float32([1 + ulp / 2, 1 + 3 * ulp / 2, -1 - 3 * ulp / 4, -0.0])
    rounded = np.array([1, 1 + 2 * ulp, -1 - ulp, -0.0], dtype)
    assert np.array_equal(apply(f"cvt.rn.{kind}.f32 r0, r0, r1;", x[1::2], x[::2]), rounded.view(np.uint32))
    a, b = np.array([[1, 1 + ulp, -1, -0.0], [-ulp / 2, -ulp / 2, 3 * ulp / 4, 0]], dtype)
    assert np.array_equal(apply(f"sub.rn.{kind} r0, r0, r1;", a, b), rounded.view(np.uint32))


@pytest.mark.parametrize(("kind", "dtype"), HALVES)
def test_a_packed_fma_rounds_once(rng, kind, dtype):
    info = ml_dtypes.finfo(dtype)
    exponents = rng.integers(info.minexp // 2 - 4, 5, (3, 1024))
    exponents[2] = rng.integers(info.minexp - 6, 5, 1024)
    a, b, c = np.ldexp(rng.standard_normal((3, 1024)), exponents).astype(dtype)
    b[::2] = 1.5  # half of these products are ties, which a tiny c must break

    def nearest(exact):
        exponent = max(int(np.frexp(float(exact))[1]) - 1, info.minexp)
        unit = Fraction(2) ** (exponent - info.nmant)
        return float(round(exact / unit) * unit)

    expected = [nearest(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in np.array([a, b, c], float).T]
    exact = apply(f"fma.rn.{kind} r0, r0, r1, r2;", a, np.ones_like(a), a)  # this takes a shortcut
    assert np.array_equal(exact, (a + a).view(np.uint32))
    assert apply(f"fma.rn.{kind} r0, r0, r1, r2;", a, b, c).view(dtype).astype(float).tolist() == expected
