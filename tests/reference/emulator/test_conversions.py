"""Narrow conversions against ml_dtypes and a B200, and packed FMAs against exact arithmetic."""

import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.reference.emulator.snippets import run_on_registers

TO_E2M1 = "cvt.rn.satfinite.e2m1x2.f32 b0, r0, r1; cvt.u32.u8 r0, b0;"
FROM_E2M1 = "mov.b32 {b0, _, _, _}, r0; cvt.rn.f16x2.e2m1x2 r0, b0;"
TO_E4M3 = "cvt.rn.satfinite.e4m3x2.f32 h, r0, r1; cvt.u32.u16 r0, h;"
FROM_E4M3 = "cvt.u16.u32 h, r0; cvt.rn.f16x2.e4m3x2 r0, h;"
FORMATS = [(ml_dtypes.float4_e2m1fn, 4, TO_E2M1, FROM_E2M1), (ml_dtypes.float8_e4m3fn, 8, TO_E4M3, FROM_E4M3)]


def apply(body, *columns):
    """r0 for each row of the columns, which start in r0 and up."""
    words = np.stack([np.ascontiguousarray(column).view(np.uint32) for column in columns])
    padded = np.pad(words, ((0, 0), (0, -words.shape[1] % 32)))
    warps = np.split(padded, padded.shape[1] // 32, 1)
    return np.concatenate([run_on_registers(body, part, [0], target="sm_120a")[0] for part in warps])[
        : words.shape[1]
    ]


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
