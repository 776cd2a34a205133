"""Blackwell's forms of float arithmetic, conversion and reduction, against NumPy and ml_dtypes."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.reference.emulator.snippets import run_on_registers

BLACKWELL = {"target": "sm_100a"}


@pytest.mark.parametrize("op", ["add", "sub", "mul", "fma"])
def test_pairs_of_float32(rng, op):
    values = rng.standard_normal((3, 2, 32), np.float32)
    loads = "".join(f"mov.b64 w{i}, {{r{2 * i}, r{2 * i + 1}}};" for i in range(3))
    body = f"{loads} {op}.rn.f32x2 w3, w0, w1{', w2' * (op == 'fma')}; mov.b64 {{r0, r1}}, w3;"
    x, y, z = np.vectorize(lambda value: Fraction(float(value)), [object])(values)
    exact = {"add": x + y, "sub": x - y, "mul": x * y, "fma": x * y + z}[op]
    found = run_on_registers(body, values, [0, 1], **BLACKWELL)
    assert np.array_equal(found.view(np.float32), exact.astype(np.float32))


def test_bfloat16_into_a_float32_sum(rng):
    x, y = rng.standard_normal((2, 32)).astype(ml_dtypes.bfloat16)
    z = rng.standard_normal(32, np.float32)
    body = "mov.b32 {h, g}, r0; fma.rn.f32.bf16 r2, h, g, r1; sub.rn.f32.bf16 r3, g, r1;"
    found = run_on_registers(body, [np.stack([x, y], 1).view(np.float32)[:, 0], z], [2, 3], **BLACKWELL)
    x, y = x.astype(np.float64), y.astype(np.float64)
    assert np.array_equal(found.view(np.float32), np.float32([x * y + z, y - z]))


@pytest.mark.parametrize(
    ("name", "bits", "dtype"),
    [("e2m1", 4, "float4_e2m1fn"), ("e4m3", 8, "float8_e4m3fn"), ("ue8m0", 8, "float8_e8m0fnu")],
)
def test_every_code_to_bfloat16(name, bits, dtype):
    codes = np.resize(np.arange(1 << bits, dtype=np.uint8), (4, 32, 2))
    source = "b0" if bits == 4 else "h"
    body = "".join(
        f"cvt.u{2 * bits}.u32 {source}, r{i}; cvt.rn.bf16x2.{name}x2 r{i}, {source};" for i in range(4)
    )
    found = run_on_registers(
        body, codes[..., 1].astype(np.uint32) << bits | codes[..., 0], range(4), **BLACKWELL
    )
    found = found.view(ml_dtypes.bfloat16).astype(np.float32).reshape(codes.shape)
    assert np.array_equal(found, codes.view(dtype).astype(np.float32), equal_nan=True)


@pytest.mark.parametrize(
    ("modifiers", "expected"),
    [
        ("rz", [127, 127, 128, 0, 0, 254, 255, 255]),
        ("rp", [127, 128, 129, 0, 1, 255, 255, 255]),
        ("rp.satfinite", [127, 128, 129, 0, 1, 254, 254, 255]),
    ],
)
def test_rounding_to_a_power_of_two(modifiers, expected):
    x = np.resize(np.float32([1, 1.5, -3, 0, 1.5 * 2.0**-127, 3e38, np.inf, np.nan]), 32)
    body = f"cvt.{modifiers}.ue8m0x2.f32 h, 0f40000000, r0; cvt.u32.u16 r0, h;"
    assert run_on_registers(body, x, [0], **BLACKWELL)[0, :8].tolist() == [
        128 << 8 | code for code in expected
    ]


@pytest.mark.parametrize(
    ("modifiers", "values", "expected"),
    [
        ("max", [-5, np.nan, 3], 3),
        ("min", [-5, np.nan, 3], -5),
        ("max.abs", [-5, np.nan, 3], 5),
        ("max.NaN", [-5, np.nan, 3], np.uint32(0x7FFF_FFFF).view(np.float32)),
        ("max", [-0.0, 0.0, -0.0], 0.0),
        ("min", [0.0, -0.0, 0.0], -0.0),
    ],
)
def test_extremes_of_a_warp_and_of_three(modifiers, values, expected):
    rows = [np.resize(np.float32(values), 32), *(np.full(32, value, np.float32) for value in values)]
    body = f"redux.sync.{modifiers}.f32 r0, r0, -1; {modifiers}.f32 r1, r1, r2, r3;"
    assert (run_on_registers(body, rows, [0, 1], **BLACKWELL) == np.float32(expected).view(np.uint32)).all()


def test_each_team_of_lanes_reduces_for_itself():
    body = "and.b32 r1, tid, 24; shl.b32 r1, 255, r1; redux.sync.add.u32 r0, tid, r1;"
    expected = np.arange(32).reshape(4, 8).sum(1).repeat(8)
    assert np.array_equal(run_on_registers(body, np.zeros(32, np.uint32), [0])[0], expected)


def floats_after(body, inputs, **options):
    """Runs `body` with each column of `inputs` in a lane, and returns r0 of those lanes as float32."""
    inputs = np.atleast_2d(np.float32(inputs))
    rows = [np.resize(row, 32) for row in inputs]
    found = run_on_registers(body, rows, [0], approximate=True, **BLACKWELL | options)
    return found.view(np.float32)[0, : inputs.shape[1]]


TINY, STEP, INF = 2.0**-130, 2.0**-23, np.inf


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        (
            "add.rz.f32 r0, r0, r1;",
            [[1, -1, 3e38], [-1e-30, -0.9 * STEP, 3e38]],
            [1 - STEP / 2, -1, 3.4028235e38],
        ),
        ("sub.rm.f32 r0, r0, r1;", [[1, 2], [1e-30, 2]], [1 - STEP / 2, -0.0]),
        ("mul.rp.f32 r0, r0, r0;", [1 + STEP, 1e-30], [1 + 3 * STEP, 2.0**-149]),
        ("fma.rm.ftz.f32 r0, r0, r1, r1;", [[-TINY, -1e-30], [1, 1]], [1, 1 - STEP / 2]),
        ("add.ftz.sat.f32 r0, r0, r0;", [TINY, 0.25, 3, np.nan], [0, 0.5, 1, 0]),
        ("cvt.rmi.ftz.f32.f32 r0, r0;", [-TINY, -0.5], [-0.0, -1]),
        ("cvt.rpi.ftz.s32.f32 r0, r0; cvt.rn.f32.s32 r0, r0;", [TINY, 0.5], [0, 1]),
        ("cvt.ftz.f64.f32 w0, r0; cvt.rn.f32.f64 r0, w0;", [TINY, 3], [0, 3]),
        ("cvt.rzi.u32.f32 r0, r0; sub.u32 r0, r0, 1; cvt.rz.f32.u32 r0, r0;", [2**26], [2**26 - 4]),
        ("cvt.rz.f16.f32 h, r0; cvt.f32.f16 r0, h;", [2 - STEP, -1e9, INF], [2 - 2**-10, -65504, INF]),
        ("cvt.rz.bf16.f32 h, r0; cvt.f32.bf16 r0, h;", [2 - STEP, 3], [2 - 2**-7, 3]),
        ("cvt.rn.relu.satfinite.f16.f32 h, r0; cvt.f32.f16 r0, h;", [-2, INF, 1.5], [0, 65504, 1.5]),
        ("max.xorsign.abs.f32 r0, r0, r1;", [[-3, -3, np.nan], [2, -2, -1]], [-3, 3, -1]),
        (
            "fma.rn.f32 r0, r0, -.5, 1e2; cvt.f64.f32 w0, r0; add.rn.f64 w0, w0, 2.; cvt.rn.f32.f64 r0, w0;",
            [3],
            [100.5],
        ),
        ("testp.finite.f32 p, r0; selp.f32 r0, 1.0, 0.0, p;", [3, INF, np.nan], [1, 0, 0]),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_the_modifiers_that_fast_math_and_quantizers_use(body, inputs, expected):
    assert floats_after(body, inputs).tobytes() == np.float32(expected).tobytes()


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_pairs_of_halves_to_e2m1(rng, kind, dtype):
    x = (3 * rng.standard_normal((32, 2))).astype(dtype)
    body = f"cvt.rn.satfinite.e2m1x2.{kind}x2 b0, r0; cvt.u32.u8 r0, b0;"
    codes = x.astype(np.float32).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert np.array_equal(run_on_registers(body, x, [0], **BLACKWELL)[0], codes[:, 1] << 4 | codes[:, 0])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("v2.f32", np.float32), ("noftz.v2.bf16x2", ml_dtypes.bfloat16)], ids=["f32", "bf16"]
)
def test_atomics_on_vectors(rng, kind, dtype):
    """Every lane adds its two words to the first two of the third row, and keeps what it found there."""
    x = rng.integers(-3, 4, (32, 8 // np.dtype(dtype).itemsize)).astype(dtype)
    body = f"atom.global.add.{kind} {{r0, r1}}, [base+256], {{r0, r1}};"
    found = run_on_registers(body, np.vstack([x.view(np.uint32).T, np.zeros((1, 32), np.uint32)]), [0, 1])
    before = np.cumsum(x.astype(np.float32), 0) - x.astype(np.float32)
    assert np.array_equal(np.ascontiguousarray(found.T).view(dtype).astype(np.float32), before)
