"""The tcgen05 kinds f8f6f4 and mxf8f6f4, in the kernel of `test_tcgen05.py`."""

import itertools

import numpy as np
import pytest

from tests.reference.emulator.operands import Bytes, byte_product, extreme_scales, random_bytes
from tests.reference.emulator.snippets import assert_fault
from tests.reference.emulator.test_tcgen05 import SCALE_DESCRIPTOR, SFA, SFB, SWIZZLE_BITS, B, Case

TYPE_CODES = {"e4m3": 0, "e2m1": 5}
PLAIN, SCALED = "f8f6f4", "mxf8f6f4.block_scale.block32"


class ByteCase(Case):
    """Four steps of K = 32, which take scale ids 0 to 3."""

    def __init__(self, kind, types=("e2m1", "e4m3"), **options):
        self.types = types
        super().__init__(kind=kind, **options)

    def make_operands(self, rng):
        sides = zip(self.types, (128 * self.cta_group, self.n), strict=True)
        return [random_bytes(rng, kind, rows, 128, self.kind != PLAIN) for kind, rows in sides]

    def make_steps(self, a_descriptors, b_descriptors):
        g, scaled = f"cta_group::{self.cta_group}", self.kind != PLAIN
        self.instruction = TYPE_CODES[self.a.kind] << 7 | TYPE_CODES[self.b.kind] << 10
        self.instruction |= self.n >> 3 << 17 | 8 * self.cta_group << 24 | (1 << 23 if scaled else 1 << 4)
        copies = [(256, SFA), *((272 + 4 * t, SFB + 512 * t) for t in range(-(-self.n // 128)))]
        steps = [
            f"tcgen05.cp.{g}.32x128b.warpx4 [r0+{column}], {SCALE_DESCRIPTOR + start // 16:#x};"
            for column, start in copies * scaled
        ]
        return steps + [
            f"tcgen05.mma.{g}.kind::{self.kind} [r0], {a:#x}, {b + B // 16:#x},"
            f" {self.instruction | scaled * (step << 29 | step << 4):#x},"
            f" {'[r0+256], [r0+272], ' * scaled}{min(step, 1)};"
            for step, (a, b) in enumerate(zip(a_descriptors, b_descriptors, strict=True))
        ]

    @property
    def expected(self):
        return byte_product(self.a, self.b)


@pytest.mark.parametrize("kind", [PLAIN, SCALED])
@pytest.mark.parametrize(
    "shape",
    [
        *({"width": width, "cta_group": cta_group} for width in SWIZZLE_BITS for cta_group in (1, 2)),
        *({"types": types, "n": 8} for types in itertools.product(TYPE_CODES, repeat=2)),
        {"types": ("e2m1", "e2m1"), "n": 144, "cta_group": 2},
    ],
    ids=str,
)
def test_products(kind, shape):
    case = ByteCase(kind, **shape)
    assert np.array_equal(case.product(), case.expected)


@pytest.mark.parametrize("size", ["", ".scale_vec::1X"])
def test_the_least_and_the_nan_scales(size):
    *sides, expected = extreme_scales(128, 16, 128)
    operands = [Bytes("e2m1", side.codes, side.scales.view(np.uint8)) for side in sides]
    assert np.array_equal(ByteCase(f"mxf8f6f4.block_scale{size}", operands=operands).product(), expected)


CASES = {kind: ByteCase(kind) for kind in (PLAIN, SCALED)}


def test_a_and_b_have_scale_ids_of_their_own():
    case = CASES[SCALED]
    body = case.body.replace(f"{case.instruction:#x}", f"{case.instruction | 3 << 29 | 1 << 4:#x}")
    a, b = case.a._replace(scales=case.a.scales[:, [3, 1, 2, 3]]), case.b
    assert np.array_equal(case.product(body), byte_product(a, b._replace(scales=b.scales[:, [1, 1, 2, 3]])))


@pytest.mark.parametrize("a_type", TYPE_CODES)
@pytest.mark.parametrize(("bits", "sign"), [(1, -1), (2, -1), (3, 1)])
def test_negation(a_type, bits, sign):
    case = ByteCase(PLAIN, (a_type, "e4m3"), n=8)
    body = case.body.replace(f"{case.instruction:#x}", f"{case.instruction | bits << 13:#x}")
    assert np.array_equal(case.product(body).view(np.float32), sign * case.expected.view(np.float32))


def test_a_mask_of_disabled_lanes_must_be_empty():
    case = CASES[PLAIN]
    body = case.body.replace(f"{case.instruction:#x},", f"{case.instruction:#x}, {{0, 0, 0, 0}},")
    assert np.array_equal(case.product(body), case.expected)
    assert_fault(body, "{0, 0, 0, 0}", "{0, 0, 4, 0}", "lanes are not modelled", seeds=1, **case.options)
    assert_fault(body, "{0, 0, 0, 0}", "{0, 0}", "needs 4 words", seeds=1, **case.options)


@pytest.mark.parametrize(
    ("kind", "bits", "message"),
    [
        *((PLAIN, 1 << bit, "illegal.*reserved") for bit in (0, 1, 3, 6, 23, 29, 30, 31)),
        *((SCALED, 1 << bit, "illegal.*reserved") for bit in (0, 1, 3, 6, 31)),
        (PLAIN, 1 << 4, "not modelled.*f16 accumulator"),
        (PLAIN, 1 << 5, "illegal.*f32, for D"),
        (PLAIN, 3 << 27, "illegal.*M = 128 for cta_group::1, not 256"),
        (PLAIN, 1 << 18, "illegal.*not 0"),
        (SCALED, 3 << 26, "illegal.*M = 128 for cta_group::1, not 64"),
        (SCALED, 1 << 22, "illegal.*not 272"),
        (SCALED, 1 << 23, "illegal.*ue8m0"),
        (SCALED, 1 << 2, "not modelled.*sparsity"),
        (SCALED, 1 << 9, "not modelled.*e5m2"),  # the code that e2m1 has in mxf4
        (SCALED, 1 << 8, "illegal.*types"),
        (SCALED, 1 << 11, "illegal.*types"),
        (SCALED, 1 << 15, "illegal.*K-major"),
    ],
)
def test_faults_in_the_instruction_descriptor(kind, bits, message):
    case = CASES[kind]
    old, new = f"{case.instruction:#x}", f"{case.instruction ^ bits:#x}"
    assert_fault(case.body, old, new, message, seeds=1, **case.options)


def test_a_pair_takes_n_in_steps_of_16():
    case = ByteCase(PLAIN, cta_group=2)
    old, new = f"{case.instruction:#x}", f"{case.instruction + (1 << 17):#x}"
    assert_fault(case.body, old, new, "steps of 16, not 24", seeds=1, **case.options)


def test_only_the_padding_is_free_during_an_mma():
    case = CASES[PLAIN]
    body = case.body.replace(case.commit, f"{case.commit} st.shared.b64 [8], 0;")
    assert np.array_equal(case.product(body), case.expected)
    for data in (0, B + 8):
        assert_fault(body, "b64 [8], 0", f"b64 [{data}], 0", "overwritten before the tcgen05", **case.options)


def test_an_mma_does_not_queue_behind_one_of_another_k():
    case = CASES[SCALED]
    last = case.steps[-1]
    dense = last.replace("mxf8f6f4", "mxf4").replace(f"{case.instruction | 3 << 29 | 3 << 4:#x}", "0x8840480")
    assert_fault(case.body, last, dense, "read before the tcgen05.mma", seeds=1, **case.options)
