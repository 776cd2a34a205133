"""`mma.sync` on byte containers, and the ldmatrix that unpacks nibbles into them."""

import itertools

import numpy as np
import pytest

from nvfp4.reference.adders import ADDER_FP8_HOPPER
from nvfp4.reference.emulator import EmulationError, tensor_cores
from tests.reference.emulator.operands import Bytes, byte_product, extreme_scales, random_bytes
from tests.reference.emulator.snippets import assert_fault, run, run_on_registers, vector
from tests.reference.emulator.test_mma import FILL, OPERANDS, multiply

PLAIN = "mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.{}.{}.f32"
SCALED = "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.{}.{}.f32.ue8m0"
UNPACK = "ldmatrix.sync.aligned.m8n16.x{}.shared.b8x16.b4x16_p64"
TYPES = list(itertools.product(("e2m1", "e4m3"), repeat=2))
ZEROS = np.zeros((16, 8), np.float32)


def multiply_plain(a, b, c):
    text = f"{PLAIN.format(a.kind, b.kind)} {OPERANDS};"
    return multiply(text, a.containers, b.containers, c, target="sm_120a")


def multiply_scaled(a, b, c, selectors=(0, 0, 0, 0)):
    """The bytes that the selectors do not name hold NaN."""
    byte_a, thread_a, byte_b, thread_b = selectors
    words = np.full((2, 8, 4, 4), 0xFF, np.uint8)  # side, quad, thread, byte
    words[0, :, 2 * thread_a : 2 * thread_a + 2, byte_a] = a.scales.reshape(2, 8).T
    words[1, :, thread_b, byte_b] = b.scales[:, 0]
    scaling = f"r10, {{{byte_a}, {thread_a}}}, r11, {{{byte_b}, {thread_b}}}"
    text = f"{SCALED.format(a.kind, b.kind)} {OPERANDS}, {scaling};"
    return multiply(text, a.containers, b.containers, c, words.view(np.uint32), target="sm_120a")


@pytest.mark.parametrize(("a_type", "b_type"), TYPES)
def test_products(rng, a_type, b_type):
    c = rng.standard_normal((16, 8), np.float32)
    for scaled, product in enumerate((multiply_plain, multiply_scaled)):
        a, b = random_bytes(rng, a_type, 16, 32, scaled), random_bytes(rng, b_type, 8, 32, scaled)
        assert np.array_equal(product(a, b, c), byte_product(a, b, c))


def test_the_fp8_form_with_no_kind_is_refused_where_its_sums_are_not_known():
    with pytest.raises(EmulationError, match="is not modelled for sm_89"):
        run(f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {OPERANDS};", target="sm_89")


def test_every_selector(rng):
    a, b = random_bytes(rng, "e2m1", 16, 32, True), random_bytes(rng, "e4m3", 8, 32, True)
    for selectors in itertools.product(range(4), range(2), range(4), range(4)):
        assert np.array_equal(multiply_scaled(a, b, ZEROS, selectors), byte_product(a, b)), selectors


@pytest.mark.parametrize(
    ("kind", "code", "c", "expected"),
    [
        ("e2m1", 2, -(2.0**-25), 0x3F7F_FFFF),  # 1 * 1 keeps 25 bits below it
        ("e2m1", 2, -(2.0**-26), 0x3F80_0000),
        ("e2m1", 1, -(2.0**-25), 0x3EFF_FFFF),  # 0.5 is subnormal, and counts at exponent 0
        ("e2m1", 1, -(2.0**-26), 0x3F00_0000),
        ("e4m3", 1, -(2.0**-31), 0x3AFF_FFFC),  # 2**-9 counts at exponent -6
        ("e4m3", 1, -(2.0**-32), 0x3B00_0000),
        ("e4m3", 0, -(2.0**-40), 0xAB80_0000),  # a zero product does not count
        ("e4m3", 0x7F, 0, 0x7FFF_FFFF),
    ],
)
def test_one_product_sets_the_alignment(kind, code, c, expected):
    a, b = Bytes(kind, np.zeros((16, 32), np.uint8), None), Bytes("e2m1", np.full((8, 32), 2, np.uint8), None)
    a.codes[:, 5] = code
    assert (multiply_plain(a, b, ZEROS + np.float32(c)) == expected).all()


def test_the_least_and_the_nan_scales():
    *sides, expected = extreme_scales(16, 8, 32)
    a, b = (Bytes("e2m1", side.codes, side.scales.view(np.uint8)) for side in sides)
    assert np.array_equal(multiply_scaled(a, b, ZEROS), expected)


def test_e4m3_products_recorded_on_an_h100_given_its_adder(golden, monkeypatch):
    """No recording has Blackwell's adder. This one still proves the operands' values and exponents."""
    monkeypatch.setitem(tensor_cores.multiply_bytes.__kwdefaults__, "adder", ADDER_FP8_HOPPER)
    a, b, c, d = (np.load(golden / "hardware/h100_dot_e4m3.npz")[key] for key in "abcd")
    for start in range(0, len(d), 8):
        cases = np.arange(start, start + 8) % len(d)  # on the diagonal
        left, right = Bytes("e4m3", a[np.tile(cases, 2)], None), Bytes("e4m3", b[cases], None)
        assert np.array_equal(multiply_plain(left, right, np.tile(c[cases], (16, 1))).diagonal(), d[cases])


@pytest.mark.parametrize("bit", [0, 1, 6, 7])
@pytest.mark.parametrize("side", "AB")
def test_padding_bits_must_be_clear(side, bit):
    containers = {"A": np.zeros((16, 32), np.uint8), "B": np.zeros((8, 32), np.uint8)}
    containers[side][6, 21] = 1 << bit
    with pytest.raises(EmulationError, match=f"container of {side} at row 6, k = 21 has padding bits"):
        multiply(f"{PLAIN.format('e2m1', 'e2m1')} {OPERANDS};", *containers.values(), ZEROS, target="sm_120a")


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        (", r1, {4, 0}, r1, {0, 0}", "illegal scale selectors .* for A"),
        (", r1, {0, 2}, r1, {0, 0}", "illegal scale selectors .* for A"),
        (", r1, {0, 0}, r1, {0, 4}", "illegal scale selectors .* for B"),
        ("", "takes 4 operands after c"),
    ],
)
def test_illegal_scaling(scaling, message):
    with pytest.raises(EmulationError, match=message):
        run(f"{SCALED.format('e4m3', 'e4m3')} {OPERANDS}{scaling};", target="sm_120a")


@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_unpacks_nibbles_and_skips_uninitialised_padding(rng, count):
    codes = rng.integers(0, 16, (32, 16), np.uint8)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.uint32).T
    fill = FILL.replace("v4.b32 [r20], {r0, r1, r2, r3}", "v2.b32 [r20], {r0, r1}")
    body = f"{fill} {UNPACK.format(count)} {vector(8, count)}, [r21];"
    found = run_on_registers(body, words, range(8, 8 + count), target="sm_120a")
    assert np.array_equal(found, codes[np.arange(32) ^ 3].view(np.uint32).reshape(4, 32)[:count])


# A is ones in rows 0 to 7, and uninitialised in the others, whose results are discarded. B is ones.
UNPACKED = f"""shl.b32 r20, tid, 4; and.b32 r21, tid, 8; setp.eq.u32 p, r21, 0;
@p st.shared.v2.b32 [r20], {{0x22222222, 0x22222222}}; {UNPACK.format(4)} {vector(0, 4)}, [r20];
shl.b32 r0, r0, 2; shl.b32 r1, r1, 2; shl.b32 r2, r2, 2; shl.b32 r3, r3, 2; mov.b32 r4, 0x38383838;
{PLAIN.format("e2m1", "e4m3")} {vector(6, 4)}, {vector(0, 4)}, {{r4, r4}}, {{0, 0, 0, 0}};
st.global.b32 [mine], r6;"""


def test_uninitialised_codes_may_be_multiplied_and_discarded():
    assert (run(UNPACKED, target="sm_120a")[:32].view(np.float32) == 32).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[mine], r6", "[mine], r8", "uninitialised value is stored"),
        ("shl.b32 r0, r0, 2;", "", "container of A at row 0, k = 0"),
        ("shl.b32 r1, r1, 2;", "", "container of A at row 8, k = 0"),
        ("}, [r20];", "}, [r20+8];", "misaligned 16-byte"),
        ("}, [r20];", "}, [r20+2048];", "out of bounds"),
        (".x4", ".x2", "4 registers"),
        (".x4", ".x4.trans", "not modelled"),
    ],
)
def test_faults_in_unpacking(old, new, message):
    assert_fault(UNPACKED, old, new, message, seeds=1, target="sm_120a")
