"""Expected values are worked out from the PTX ISA's definitions."""

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError
from nvfp4.reference.emulator.tensor_maps import TensorMap
from tests.reference.emulator.snippets import run


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("sub.s32 r0, 1, 2;", 0xFFFFFFFF),
        ("min.s32 r0, -1, 1;", 0xFFFFFFFF),
        ("min.u32 r0, -1, 1;", 1),
        ("div.s32 r0, -7, 2;", 0xFFFFFFFD),
        ("rem.s32 r0, -7, 2;", 0xFFFFFFFF),
        ("shl.b32 r0, 1, 32;", 0),
        ("shr.s32 r0, -8, 300;", 0xFFFFFFFF),
        ("shr.u32 r0, -8, 1;", 0x7FFFFFFC),
        ("shf.l.wrap.b32 r0, 0x80000000, 1, 33;", 3),
        ("shf.r.wrap.b32 r0, 2, 1, 1;", 0x80000001),
        ("bfi.b32 r0, 0xff, 0x1001, 4, 4;", 0x10F1),
        ("bfe.u32 r0, 0x1234, 4, 8;", 0x23),
        ("lop3.b32 r0, 0xF0, 0xCC, 0xAA, 0x1A;", 0x1A),
        ("mul.wide.s32 w0, -2, 3; mov.b64 {r1, r0}, w0;", 0xFFFFFFFF),
        ("mul.wide.u32 w0, -2, 3; mov.b64 {r1, r0}, w0;", 2),
        ("cvt.s32.s8 r0, 0x180;", 0xFFFFFF80),
        ("mov.b16 h, 7; mov.b32 r0, {h, 1};", 0x10007),
        ("{.reg .b32 r1; mov.b32 r1, 5; {.reg .b32 r1; mov.b32 r1, 6;} mov.b32 r0, r1;}", 5),
        ("fma.rn.f32 r0, 0f3F800001, 0f3F7FFFFE, 0fBF800000;", 0xA8800000),
        ("add.rn.f32 r0, 0f7F800000, 0fFF800000;", 0x7FFFFFFF),
        ("max.f32 r0, 0fFFC00000, 0f3F800000;", 0x3F800000),
        ("max.NaN.f32 r0, 0fFFC00000, 0f3F800000;", 0x7FFFFFFF),
        ("min.f32 r0, 0f00000000, 0f80000000;", 0x80000000),
        ("max.f32 r0, 0f80000000, 0f00000000;", 0),
        ("setp.ne.f32 p, 0f7FC00000, 0f00000000; selp.b32 r0, 1, 2, p;", 2),
        ("setp.neu.f32 p, 0f7FC00000, 0f00000000; selp.b32 r0, 1, 2, p;", 1),
        ("cvt.rn.bf16x2.f32 r0, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("mul.rn.f16x2 r0, 0x02003C00, 0x74004000;", 0x38004000),
        ("redux.sync.max.u32 r0, tid, -1;", 31),
        ("shfl.sync.bfly.b32 r0, tid, 5, 31, -1;", 5),
    ],
)
def test_one_instruction(body, expected):
    assert run(f"{body} st.global.b32 [mine], r0;")[0] == expected


def test_lanes_diverge_and_rejoin():
    body = """mov.b32 r0, 0; mov.b32 r1, tid;
    again: setp.eq.u32 p, r1, 0; @p bra done; add.s32 r0, r0, r1; sub.s32 r1, r1, 1; bra again;
    done: shfl.sync.bfly.b32 r0, r0, 1, 31, -1; st.global.b32 [mine], r0;"""
    partner = np.arange(64) ^ 1
    assert run(body, threads=64)[:64].tolist() == (partner * (partner + 1) // 2).tolist()


def test_the_seed_changes_the_order_of_warps():
    assert len({run("st.global.b32 [base], tid;", threads=128, seed=seed)[0] for seed in range(20)}) == 4


@pytest.mark.parametrize("opcode", ["ex2.approx.f32", "add.f32", "add.rn.ftz.f32", "add.sat.s32"])
def test_an_instruction_that_is_not_modelled_is_named_with_its_line(opcode):
    with pytest.raises(EmulationError, match=rf"{opcode} is not modelled \(line 12,"):
        run(f"ret;\n\n{opcode} r0, r1, r2;")


def test_a_box_is_zero_beyond_the_tensor():
    body = """@first mbarrier.init.shared.b64 [1024], 1; @first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 16;
    @first cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes [0], [tensor, {-4}], [1024];
    mbarrier.try_wait.parity.shared.b64 p, [1024], 0; ld.shared.b32 r0, [12]; st.global.b32 [mine], r0;"""
    assert not run(body)[:32].any()
    addresses, inside = TensorMap(1024, 4, (6, 3), (32,), (4, 2)).box_addresses([4, 2])
    assert inside.tolist() == [True] * 8 + [False] * 24
    assert addresses[inside].tolist() == list(range(1024 + 80, 1024 + 88))


@pytest.mark.parametrize(
    "fields", [(8, 4, (8,), (), (4,)), (16, 4, (8,), (), (260,)), (16, 4, (8,), (), (8,), 128)]
)
def test_illegal_tensor_maps(fields):
    with pytest.raises(EmulationError, match="illegal TensorMap"):
        TensorMap(*fields)
