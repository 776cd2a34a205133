"""Expected values are worked out from the PTX ISA's definitions."""

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError
from nvfp4.reference.emulator.tensor_maps import TensorMap
from tests.reference.emulator.snippets import assert_fault, run, run_on_registers


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("sub.s32 r0, 1, 2;", 0xFFFFFFFF),
        ("min.s32 r0, -1, 1;", 0xFFFFFFFF),
        ("min.u32 r0, -1, 1;", 1),
        ("max.u16x2 r0, 0x80000001, 0x00010002;", 0x80000002),
        ("max.s16x2 r0, 0x80000001, 0x00010002;", 0x00010002),
        ("add.u16x2 r0, 0x0001FFFF, 0x00010002;", 0x00020001),
        ("mul.rn.sat.f32 r0, 0f40000000, 0f40000000;", 0x3F800000),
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
        ("bfe.s32 r0, 0x1A34, 4, 8;", 0xFFFFFFA3),
        ("bfe.s32 r0, 0x80000000, 28, 8;", 0xFFFFFFF8),
        ("bfe.s32 r0, -1, 4, 0;", 0),
        ("shf.r.clamp.b32 r0, 2, 1, 33;", 1),
        ("abs.s32 r0, -3;", 3),
        ("mul.hi.u32 r0, -1, -1;", 0xFFFFFFFE),
        ("mad.hi.s32 r0, -2, 3, 8;", 7),
        ("mul.hi.u64 w0, -1, 6; cvt.u32.u64 r0, w0;", 5),
        ("mul.hi.s64 w0, -1, 6; cvt.u32.u64 r0, w0;", 0xFFFFFFFF),
        ("popc.b64 r0, -2;", 63),
        ("clz.b32 r0, 5;", 29),
        ("brev.b32 r0, 6;", 0x60000000),
        ("bfind.u32 r0, 0;", 0xFFFFFFFF),
        ("prmt.b32 r0, 0x33221100, 0x77669544, 0x1D70;", 0x11FF7700),
        ("mov.b32 {b0, b1, b2, b3}, 0x04030201; mov.b32 r0, {b3, b0, b0, b1};", 0x02010104),
        ("setp.lo.u32 p|q, -1, 1; selp.b32 r0, 1, 2, q;", 1),
        ("setp.eq.and.s32 p, 1, 1, !first; selp.b32 r0, 1, 2, p;", 2),
        ("setp.nan.f32 p, 0f00000000, 0f7FC00000; selp.b32 r0, 1, 2, p;", 1),
        ("setp.num.f32 p, 0f00000000, 0f7FC00000; selp.b32 r0, 1, 2, p;", 2),
        ("copysign.f32 r0, 0f80000000, 0f3F800000;", 0xBF800000),
        ("neg.bf16x2 r0, 0x80013F80;", 0x0001BF80),
        ("max.f16x2 r0, 0x7E00BC00, 0x4000C000;", 0x4000BC00),
        ("sqrt.rn.f32 r0, 0f40000000;", 0x3FB504F3),
        ("rcp.rn.f32 r0, 0f40400000;", 0x3EAAAAAB),
        ("fma.rn.bf16x2 r0, 0x7F800001, 0x00003F80, 0;", 0x7FFF0001),
        (
            "fma.rn.f64 w0, 0d3FF0000000000001, 0d3FEFFFFFFFFFFFFE, 0dBFF0000000000000; mov.b64 {_, r0}, w0;",
            0xB9700000,
        ),
        ("fma.rm.f32 r0, 0f3F800000, 0f3F800000, 0f80000001;", 0x3F7FFFFF),
        ("fma.rm.f32 r0, 0f3F800000, 0f3F800000, 0fBF800000;", 0x80000000),
        ("fma.rp.f32 r0, 0f3F800000, 0f3F800000, 0f00000001;", 0x3F800001),
        ("fma.rz.f32 r0, 0fFF000000, 0f7F000000, 0f00000000;", 0xFF7FFFFF),
        ("cvt.rn.f32.s32 r0, -16777219;", 0xCB800002),
        ("cvt.rzi.s32.f32 r0, 0fC0200000;", 0xFFFFFFFE),
        ("cvt.rmi.s32.f32 r0, 0fC0200000;", 0xFFFFFFFD),
        ("cvt.rni.s32.f32 r0, 0f7F800000;", 0x7FFFFFFF),
        ("cvt.rni.u32.f32 r0, 0fC0200000;", 0),
        ("cvt.rzi.s32.f32 r0, 0f7FC00000;", 0),
        ("cvt.rpi.f32.f32 r0, 0f40200000;", 0x40400000),
        ("cvt.sat.f32.f32 r0, 0f40200000;", 0x3F800000),
        ("cvt.f32.bf16 r0, 0xC001;", 0xC0010000),
        ("cvt.rn.satfinite.e4m3x2.f16x2 h, 0x7E003C00; cvt.u32.u16 r0, h;", 0x7F38),
        ("setp.gt.u32 p, tid, 29; vote.sync.ballot.b32 r0, p, -1;", 0xC0000000),
        (
            "vote.sync.all.pred p, first, -1; vote.sync.any.pred q, first, -1;"
            "selp.b32 r0, 1, 2, p; @q add.u32 r0, r0, 4;",
            6,
        ),
        ("@first activemask.b32 r0;", 1),
        ("atom.global.add.u32 r0, [base+256], 2; ld.global.b32 r0, [base+256];", 128),
        ("atom.global.cas.b32 r0, [base+256], 64, tid;", 64),
        ("cvta.shared.u64 w0, smem; st.b32 [w0+4], 9; ld.shared.b32 r0, [4];", 9),
        (
            "@first mbarrier.init.shared.b64 [0], 64; mbarrier.arrive.shared.b64 w0, [0], 2;"
            "mbarrier.try_wait.shared.b64 p, [0], w0; selp.b32 r0, 1, 2, p;"
            "@first mbarrier.inval.shared.b64 [0]; @first mbarrier.init.shared.b64 [0], 1;",
            1,
        ),
        ("redux.sync.max.u32 r0, tid, -1;", 31),
        ("and.b32 r1, tid, 6; match.any.sync.b32 r0, r1, -1;", 0x03030303),
        ("bfind.shiftamt.u32 r0, 0x00012345;", 15),
        ("bfind.shiftamt.u64 r0, 0;", 0xFFFFFFFF),
        ("cvt.rn.bf16.u64 h, 0x8080000000000001; cvt.rn.f16.s64 g, -2049; mov.b32 r0, {h, g};", 0xE8005F01),
        ("setp.gt.f16x2 p|q, 0x3C004000, 0x3C003C00; selp.b32 r0, 1, 0, p; @q add.u32 r0, r0, 2;", 1),
        ("setp.nan.bf16x2 p|q, 0x7FC07FC0, 0; selp.b32 r0, 1, 0, p; @q add.u32 r0, r0, 2;", 3),
        ("dp4a.u32.s32 r0, 0xFF020100, 0xFF03FE07, 1000;", 1000 - 255 + 6 - 2),
        ("set.gtu.u32.f16x2 r0, 0x7E003C00, 0x3C003C00;", 0xFFFF0000),
        ("set.le.bf16x2.bf16x2 r0, 0x7FC03F80, 0x3F803F80;", 0x00003F80),
        ("cvt.rp.f16.f32 h, 0f3F800001; cvt.rm.bf16.f32 g, 0fBF800001; mov.b32 r0, {h, g};", 0xBF813C01),
        ("shfl.sync.bfly.b32 r0, tid, 5, 31, -1;", 5),
    ],
)
def test_one_instruction(body, expected):
    assert run(f"{body} st.global.b32 [mine], r0;")[0] == expected


@pytest.mark.parametrize(("mode", "expected"), [("rm", [1, -1 - 2**-23]), ("rp", [1 + 2**-23, -1])])
def test_a_packed_sum_rounds_each_half_in_its_direction(mode, expected):
    body = f"""mov.b64 w0, {{r0, r1}}; mov.b64 w1, {{r2, r3}};
    add.{mode}.f32x2 w0, w0, w1; mov.b64 {{r0, r1}}, w0;"""
    inputs = np.float32([1, -1, 2**-30, -(2**-30)]).repeat(32)
    assert run_on_registers(body, inputs, [0, 1], target="sm_100")[:, 0].view(np.float32).tolist() == expected


def test_lanes_diverge_and_rejoin():
    body = """mov.b32 r0, 0; mov.b32 r1, tid;
    again: setp.eq.u32 p, r1, 0; @p bra done; add.s32 r0, r0, r1; sub.s32 r1, r1, 1; bra again;
    done: shfl.sync.bfly.b32 r0, r0, 1, 31, -1; st.global.b32 [mine], r0;"""
    partner = np.arange(64) ^ 1
    assert run(body, threads=64)[:64].tolist() == (partner * (partner + 1) // 2).tolist()


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("down.b32 r0|p, tid, 3, 0x181F", [3, 4, 5, 6, 7, 5, 6, 7, 11]),
        ("up.b32 r0, tid, 3, 0x1800", [0, 1, 2, 0, 1, 2, 3, 4, 8]),
        ("idx.b32 r0, tid, 3, 0x1C1F", [3, 3, 3, 3, 7, 7, 7, 7, 11]),
    ],
)
def test_shuffles_within_segments(form, expected):
    assert run(f"shfl.sync.{form}, -1; st.global.b32 [mine], r0;")[:9].tolist() == expected


def test_half_a_warp_may_exchange_while_the_rest_waits():
    body = """setp.gt.u32 p, tid, 15; @p bra rest; shfl.sync.idx.b32 r0, tid, 9, 31, 0xFFFF;
    st.shared.b32 [0], r0; bar.warp.sync -1; ret;
    rest: bar.warp.sync -1; ld.shared.b32 r0, [0]; st.global.b32 [base], r0;"""
    assert run(body)[0] == 9
    assert_fault(body, "0xFFFF", "-1", "deadlock:\n.*its other lanes", seeds=1)
    assert_fault(body, "0xFFFF", "0xFF", "without being in its member mask", seeds=1)


def test_named_barriers_take_their_number_from_a_register():
    body = """shl.b32 r0, tid, 2; st.shared.b32 [r0], tid; shr.u32 r1, tid, 6; add.u32 r1, r1, 1;
    bar.sync r1, 64; xor.b32 r0, r0, 128; ld.shared.b32 r0, [r0]; st.global.b32 [mine], r0;"""
    assert np.array_equal(run(body, threads=128), np.arange(128) ^ 32)
    assert_fault(body, "r0, 128", "r0, 256", "no barrier since|uninitialised", threads=128)


@pytest.mark.parametrize(
    ("body", "target"),
    [
        ("wgmma.fence.sync.aligned;", "sm_100a"),
        ("tcgen05.fence::after_thread_sync;", "sm_120a"),
        ("tcgen05.fence::after_thread_sync;", "sm_100"),
        ("cvt.rn.f16x2.e4m3x2 r0, h;", "sm_86"),
        ("cvt.rn.f16x2.e2m1x2 r0, b0;", "sm_90a"),
        ("mul.rn.bf16x2 r0, r0, r0;", "sm_89"),
        ("elect.sync r0|p, -1;", "sm_89"),
    ],
)
def test_an_instruction_that_the_target_lacks(body, target):
    with pytest.raises(
        EmulationError, match=f"{target} does not have {body.split()[0].rstrip(';')} .line 10"
    ):
        run(body, target=target)


def test_approximate_instructions_run_only_on_request():
    body = "ex2.approx.ftz.f32 r0, 0fC3020000; add.f32 r0, r0, 0f00000001; st.global.b32 [mine], r0;"
    assert run(body, approximate=True)[0] == 1  # 2 ** -130 is flushed
    assert run(body.replace(".ftz", ""), approximate=True)[0] == 2**19 + 1


def test_carries_join_registers_into_wider_numbers(rng):
    words = rng.integers(0, 2**32, (4, 32), np.uint32)
    body = """add.cc.u32 r4, r0, r2; addc.u32 r5, r1, r3; sub.cc.u32 r6, r0, r2; subc.u32 r7, r1, r3;
    mad.lo.cc.u32 r8, r0, r1, r2; madc.hi.u32 r9, r0, r1, r3;"""
    found = run_on_registers(body, words, range(4, 10)).astype(np.uint64)
    a, b, c, d = words.astype(np.uint64)
    x, y = b << 32 | a, d << 32 | c
    assert np.array_equal(found[1::2] << 32 | found[::2], [x + y, x - y, a * b + y])


def test_the_seed_changes_the_order_of_warps():
    assert len({run("st.global.b32 [base], tid;", threads=128, seed=seed)[0] for seed in range(20)}) == 4


@pytest.mark.parametrize("opcode", ["ex2.approx.f32", "add.f32", "add.rn.ftz.f32", "add.sat.s32"])
def test_an_instruction_that_is_not_modelled_is_named_with_its_line(opcode):
    with pytest.raises(EmulationError, match=rf"{opcode} is not modelled \(line 12,"):
        run(f"ret;\n\n{opcode} r0, r1, r2;")


def test_a_box_is_zero_beyond_the_tensor():
    body = """@first mbarrier.init.shared.b64 [1024], 1;
    @first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 16;
    @first cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes
    [0], [tensor, {-4}], [1024];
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
