"""Uninitialised bytes may be loaded and discarded, but must not reach a result, an address or a branch."""

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.kernel import Kernel
from tests.reference.emulator.snippets import module, run, vector
from tests.reference.emulator.test_faults import MULTIPLY
from tests.reference.emulator.test_tcgen05 import ONE, SFA, SLOT, WAIT_FULL

# r1 is uninitialised. So is the high half of r2, whose low half is 5.
LOAD = "st.shared.b16 [4], 5; ld.shared.b32 r1, [0];\nld.shared.b32 r2, [4];\n"
STORE = "st.global.b32 [mine], r0;"
FROM_R1 = r"stems from shared byte 0, read by warp 0 of CTA \(0, 0, 0\) at line 10, `ld.shared.b32 r1"


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        ("mov.b32 r0, r1; mov.b32 r0, 5;", "mov.b32 r0, 5", "@first mov.b32 r0, 5"),
        ("add.u32 r1, r1, 1; selp.b32 r0, r1, 5, 0;", "5, 0", "5, first"),
        ("and.b32 r0, r2, 0xFFFF;", "0xFFFF", "0x1FFFF"),
        ("shl.b32 r0, r2, 16; shr.u32 r0, r0, 16;", "r2, 16", "r2, 15"),
        ("mov.b32 {h, g}, r2; cvt.u32.u16 r0, h;", "r0, h", "r0, g"),
        ("prmt.b32 r0, r2, 0, 0x4410;", "0x4410", "0x4210"),
        ("xor.b32 r0, r2, 0; and.b32 r0, r0, 7;", "r2, 0", "r2, r1"),
        ("mul.rn.f16x2 r0, r2, 0x3C003C00; and.b32 r0, r0, 0xFFFF;", "0xFFFF", "0xF0000"),
        ("selp.b32 r0, 5, r1, first; shfl.sync.idx.b32 r0, r0, 0, 31, -1;", "r0, 0, 31", "r0, 1, 31"),
        ("selp.b32 r0, 5, 5, first; redux.sync.max.u32 r0, r0, -1;", "5, 5", "r1, 5"),
        ("max.f32 r0, 0f00000005, 0f00000001;", "0f00000001", "r1"),
        ("st.shared.b32 [8], r2; ld.shared.u16 r0, [8];", "r0, [8]", "r0, [10]"),
        ("ld.shared.s8 r0, [4]; shr.u32 r3, r0, 8; or.b32 r0, r3, 5;", "[4]", "[6]"),
    ],
)
def test_only_what_reaches_a_result_is_reported(body, old, new):
    assert (run(LOAD + body + STORE)[:32] == 5).all()
    with pytest.raises(EmulationError, match="uninitialised value is stored to global memory"):
        run(LOAD + body.replace(old, new) + STORE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("+124]", "+128]", "uninitialised value is stored"),
        ("+124]", "+252]", "uninitialised value is stored"),
        ("+128], 128", "+64], 128", "misaligned 128-byte"),
        ("], 128", "], 64", "has 128 bytes, not 64"),
    ],
)
def test_a_discarded_line_is_uninitialised(old, new, message):
    body = "discard.global.L2 [base+128], 128; ld.global.b32 r0, [base+124]; ld.global.b32 r1, [base+256];"
    body += "add.u32 r0, r0, r1;" + STORE
    assert (run(body)[:32] == 31 + 64).all()
    with pytest.raises(EmulationError, match=message):
        run(body.replace(old, new))


@pytest.mark.parametrize(
    ("body", "use"),
    [
        ("add.u32 r3, r1, 1; st.shared.b32 [8], r3; ld.shared.b32 r0, [8];" + STORE, "is stored"),
        ("and.b32 r3, r1, 4; ld.shared.b32 r0, [r3];", "decides an address"),
        ("setp.eq.u32 p, r1, 7; @p bra end; end:", "decides a branch"),
        ("and.b32 r3, r1, 1; bar.sync r3;", "controls this instruction"),
        ("red.global.max.u32 [base], r1;", "is an operand of an atomic"),
        ("mbarrier.init.shared.b64 [64], r1;", "decides what is written"),
    ],
)
def test_the_report_names_the_use_and_the_first_read(body, use):
    with pytest.raises(EmulationError, match=f"uninitialised value {use}.*{FROM_R1}"):
        run(LOAD + body)


def test_global_padding_is_followed_through_a_copy():
    def launch(offset):
        body = f"""cp.async.cg.shared.global [0], [base], 16; cp.async.wait_all;
        ld.shared.b32 r0, [{offset}]; st.global.b32 [base+16], r0;"""
        memory = GlobalMemory()
        buffer = memory.allocate(20)
        memory.write(buffer.pointer + np.arange(4), np.full(4, 9, np.uint8))
        Kernel(module(body, "sm_80")).launch(
            memory, [buffer.pointer.to_bytes(8, "little"), bytes(128)], (1, 1, 1), 1, shared_bytes=16
        )
        return buffer.data[16]

    assert launch(0) == 9
    with pytest.raises(EmulationError, match=r"stems from byte 4 of a 20-byte allocation, .*`cp\.async"):
        launch(4)


def test_a_padding_row_spoils_only_its_own_outputs_of_an_mma():
    body = f"""{LOAD} mov.b32 r4, 0; mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
    {vector(8, 4)}, {{r4, r1, r4, r1}}, {{r4, r4}}, {{r4, r4, r4, r4}}; st.global.b32 [mine], r9;"""
    assert not run(body)[:32].any()
    with pytest.raises(EmulationError, match=FROM_R1):
        run(body.replace("[mine], r9", "[mine], r10"))


def test_a_padding_row_spoils_only_its_own_outputs_of_a_wgmma():
    body = LOAD.replace("[4]", "[1028]").replace("[0]", "[1024]").replace("r1,", "r3,") + "bar.sync 0;"
    body = body.replace("st.shared.b16 [1028], 5;", "") + MULTIPLY.replace(
        "{r1, r1, r1, r1}", "{r1, r3, r1, r3}"
    )
    assert run(body, threads=128)[0] == 33
    with pytest.raises(EmulationError, match="stems from shared byte 1024"):
        run(body.replace("r2, r4, 25", "r2, r6, 25"), threads=128)


def test_a_padding_row_spoils_only_its_own_outputs_of_a_tcgen05_mma():
    spoil = f"@first ld.shared.b8 r3, [{SLOT + 4}]; @first st.shared.b8 [{SFA}], r3; fence.proxy.async;"
    body = ONE.body.replace(WAIT_FULL, WAIT_FULL + spoil)
    assert np.array_equal(ONE.product(body.replace("st.global", "@!first st.global"))[1:], ONE.expected[1:])
    with pytest.raises(EmulationError, match=f"stems from shared byte {SLOT + 4}"):
        ONE.product(body)
