"""`mma.sync`, ldmatrix and stmatrix. Fragments are built by reshaping, as the ISA's figures draw them."""

import ml_dtypes
import numpy as np
import pytest

from nvfp4.reference import adders
from nvfp4.reference.emulator import EmulationError
from tests.reference.emulator.operands import Scaled, extreme_scales, random_scaled, scaled_product
from tests.reference.emulator.snippets import assert_fault, run, run_on_registers, vector

OPERANDS = f"{vector(6, 4)}, {vector(0, 4)}, {vector(4, 2)}, {vector(6, 4)}"
SCALED = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::{}X.f32.e2m1.e2m1.f32.{}"
HALVES = {"bf16": "bfloat16", "f16": "float16"}


def multiply(instruction, a, b, c, *scale_words, target):
    """`a` and `b` have 32 bytes a row: 8 words, as (register, thread). Rows are (register, quad)."""
    a, b, c = (np.ascontiguousarray(matrix).view(np.uint32) for matrix in (a, b, c))
    registers = [
        a.reshape(2, 8, 2, 4).transpose(2, 0, 1, 3),
        b.reshape(8, 2, 4).transpose(1, 0, 2),
        c.reshape(2, 8, 4, 2).transpose(0, 3, 1, 2),
        *scale_words,
    ]
    d = run_on_registers(
        instruction, np.concatenate([r.ravel() for r in registers]), range(6, 10), target=target
    )
    return d.reshape(2, 2, 8, 4).transpose(0, 2, 3, 1).reshape(16, 8)


def multiply_halves(kind, a, b, c, target):
    return multiply(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {OPERANDS};", a, b, c, target=target
    )


def multiply_scaled(a, b, c, threads=(0, 0), byte=0, opcode=None):
    """The lanes that the selectors do not name hold NaN."""
    count, (thread_a, thread_b) = a.scales.shape[1], threads
    words = np.full((2, 8, 4, 4), 0xFF, np.uint8)  # side, quad, thread, byte
    a_scales = a.scales.view(np.uint8).reshape(2, 8, count).swapaxes(0, 1)
    words[0, :, 2 * thread_a : 2 * thread_a + 2, byte : byte + count] = a_scales
    words[1, :, thread_b, byte : byte + count] = b.scales.view(np.uint8)
    opcode = opcode or SCALED.format(count, "ue4m3" if count == 4 else "ue8m0")
    text = f"mov.b16 h, {thread_b}; {opcode} {OPERANDS}, r10, {{{byte}, {thread_a}}}, {{r11}}, {{{byte}, h}};"
    return multiply(text, a.packed, b.packed, c, words.view(np.uint32), target="sm_120a")


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize(
    ("target", "adder"), [("sm_89", adders.ADDER_16BIT_AMPERE), ("sm_90", adders.ADDER_16BIT)]
)
def test_16_bit_products_use_their_target_s_adder(rng, kind, target, adder):
    dtype = HALVES[kind]
    a, b = (
        np.ldexp(rng.standard_normal((n, 16)), rng.integers(-18, 4, (n, 16))).astype(dtype) for n in (16, 8)
    )
    c = rng.standard_normal((16, 8), np.float32)
    terms = [
        adders.Terms(v, adders.nominal_exponents(v, dtype)) for v in (a.T.astype(float), b.T.astype(float))
    ]
    expected = adders.sum_products(*terms, c, adder)
    assert np.array_equal(multiply_halves(kind, a, b, c, target), expected.view(np.uint32))
    np.testing.assert_allclose(expected, a.astype(float) @ b.astype(float).T + c, atol=1e-4)


@pytest.mark.parametrize("threads", [(a, b) for a in range(2) for b in range(4)])
@pytest.mark.parametrize(("block", "byte"), [(16, 0), (32, 0), (32, 2)])
def test_scaled_products_with_every_selector(rng, threads, block, byte):
    a, b = (random_scaled(rng, rows, 64, block) for rows in (16, 8))
    c = rng.standard_normal((16, 8), np.float32)
    assert np.array_equal(multiply_scaled(a, b, c, threads, byte), scaled_product(a, b, c))


def test_a_scale_s_top_bit_is_ignored_and_nan_spoils_only_its_row(rng):
    a, b, c = random_scaled(rng, 16, 64), random_scaled(rng, 8, 64), np.zeros((16, 8), np.float32)
    a.codes[5] = 0
    expected = scaled_product(a, b)
    expected[5] = 0x7FFF_FFFF
    a.scales[5, 2] = np.nan
    assert np.array_equal(multiply_scaled(a, Scaled(b.codes, -b.scales), c), expected)


@pytest.mark.parametrize(("size", "byte"), [("", 0), (".scale_vec::2X", 2)])
def test_the_least_and_the_nan_ue8m0_scales(size, byte):
    (a, b, expected), c = extreme_scales(16, 8, 64), np.zeros((16, 8), np.float32)
    opcode = f"mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale{size}.f32.e2m1.e2m1.f32.ue8m0"
    assert np.array_equal(multiply_scaled(a, b, c, byte=byte, opcode=opcode), expected)


@pytest.mark.parametrize(("exponent", "expected"), [(-35, 0x3F7F_FFFF), (-36, 0x3F80_0000)])
def test_the_adder_keeps_35_bits_as_measured_on_blackwell(exponent, expected):
    codes, ones = np.zeros((16, 64), np.uint8), np.ones((16, 4), ml_dtypes.float8_e4m3fn)
    codes[:, 0] = 2  # 1.0
    c = np.full((16, 8), -(2.0**exponent), np.float32)
    assert (multiply_scaled(Scaled(codes, ones), Scaled(codes[:8], ones[:8]), c) == expected).all()


@pytest.mark.parametrize("selectors", ["{1, 0}, r1, {0, 0}", "{0, 2}, r1, {0, 0}", "{0, 0}, r1, {0, 4}"])
def test_illegal_selectors(selectors):
    with pytest.raises(EmulationError, match="illegal scale selectors"):
        run(f"{SCALED.format(4, 'ue4m3')} {OPERANDS}, r1, {selectors};", target="sm_120a")


def test_mma_needs_the_whole_warp():
    with pytest.raises(EmulationError, match="every lane"):
        run(f"@first mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {OPERANDS};")


FILL = f"shl.b32 r20, tid, 4; st.shared.v4.b32 [r20], {vector(0, 4)}; xor.b32 r21, r20, 48;"


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_and_stmatrix(count, trans):
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    matrices = rows[np.arange(32) ^ 3].reshape(4, 8, 8)[:count]
    fragments = np.ascontiguousarray(matrices.swapaxes(1, 2) if trans else matrices).view(np.uint32)
    form, words = f"sync.aligned.m8n8.x{count}{trans}.shared.b16", rows.view(np.uint32).T
    unused = f"setp.ge.u32 p, tid, {8 * count}; @p mov.b32 r21, -1;"
    load = f"{FILL} {unused} ldmatrix.{form} {vector(8, count)}, [r21];"
    assert np.array_equal(run_on_registers(load, words, range(8, 8 + count)), fragments.reshape(count, 32))
    store = f"""st.shared.v4.b32 [r20], {{0, 0, 0, 0}}; stmatrix.{form} [r21], {vector(8, count)};
    ld.shared.v4.b32 {vector(0, 4)}, [r20];"""
    assert np.array_equal(
        run_on_registers(load + store, words, range(4)), words * (np.arange(32) < 8 * count)
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[r21]", "[r21+8]", "misaligned 16-byte"),
        ("[r21]", "[r21+1552]", "out of bounds"),
        (".x4", ".x2", "4 registers"),
    ],
)
def test_ldmatrix_faults(old, new, message):
    body = f"{FILL} ldmatrix.sync.aligned.m8n8.x4.shared.b16 {vector(8, 4)}, [r21];"
    run(body)
    assert_fault(body, old, new, message, seeds=1)


@pytest.mark.parametrize(("card", "target"), [("h100", "sm_90"), ("b200", "sm_100")])
@pytest.mark.parametrize(("kind", "name"), [("bf16", "bf16"), ("f16", "fp16")])
def test_16_bit_products_recorded_on_gpus(golden, card, target, kind, name):
    a, b, c, d = (np.load(golden / f"hardware/{card}_dot_{name}.npz")[key] for key in "abcd")
    for start in range(0, len(d), 8):
        cases = np.arange(start, start + 8) % len(d)  # on the diagonal
        found = multiply_halves(kind, a[np.tile(cases, 2)], b[cases], np.tile(c[cases], (16, 1)), target)
        assert np.array_equal(found.diagonal(), d[cases])


@pytest.mark.parametrize(("name", "dtype"), [("ue4m3", "float8_e4m3fn"), ("ue8m0", "float8_e8m0fnu")])
def test_scaled_products_of_mma_sim(golden, name, dtype):
    vectors = dict(np.load(golden / f"hardware/simulated_fp4_dot_{name}.npz"))

    def operand(side, cases):
        codes = np.stack([vectors[side][cases] & 15, vectors[side][cases] >> 4], -1).reshape(-1, 64)
        return Scaled(codes, vectors[f"s{side}"][cases].view(dtype))

    for cases in np.arange(len(vectors["d"])).reshape(-1, 8):
        c = np.tile(vectors["c"][cases], (16, 1))
        found = multiply_scaled(operand("a", np.tile(cases, 2)), operand("b", cases), c)
        assert np.array_equal(found.diagonal(), vectors["d"][cases])


def test_movmatrix_transposes():
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    found = run_on_registers("movmatrix.sync.aligned.m8n8.trans.b16 r0, r0;", matrix, [0])
    assert np.array_equal(found.view(np.uint16).reshape(8, 8), matrix.T)
