"""Peeks at mbarriers, named barriers, messages between CTAs, and cluster launch control."""

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError, EmulationWarning
from tests.reference.emulator.snippets import assert_fault, run

INIT = "@first mbarrier.init.shared.b64 [1024], {}; barrier.cluster.arrive; barrier.cluster.wait;"
WAIT = "again: mbarrier.try_wait.parity.shared.b64 p, [1024], 0; @!p bra again;"
LEAVE = "barrier.cluster.arrive; barrier.cluster.wait;"


@pytest.mark.parametrize("opcode", ["try_wait", "test_wait"])
def test_a_peek_returns_false_and_a_retry_loop_is_a_deadlock(opcode):
    peek = f"mbarrier.{opcode}.parity.shared.b64 p, [1024], 0; selp.b32 r0, 7, 5, p;"
    arrive = "@first mbarrier.arrive.shared.b64 _, [1024];"
    body = f"{INIT.format(1)} {peek} st.global.b32 [base], r0; {arrive} {peek} st.global.b32 [base+4], r0;"
    assert run(body)[:2].tolist() == [5, 7]
    assert_fault(body + WAIT, arrive, "", "deadlock:\n.*waits for parity 0 of the mbarrier at 1024")


def test_an_mbarrier_may_be_made_again_and_again_in_one_place():
    body = """mov.b32 r0, 0; next: @first mbarrier.init.shared.b64 [1024], 1;
    @first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 16;
    @first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [0], [base], 16, [1024];
    mbarrier.try_wait.parity.shared.b64 p, [1024], 0; ld.shared.b32 r1, [4];
    @first mbarrier.inval.shared.b64 [1024]; add.u32 r0, r0, r1; setp.lt.u32 q, r0, 300; @q bra next;
    st.global.b32 [base], r0;"""
    assert run(body)[0] == 300
    late = "setp.eq.u32 q, r0, 0; @q mbarrier.try_wait"
    assert_fault(body, "mbarrier.try_wait", late, "before its copy was awaited")


def test_a_warp_that_arrives_and_then_waits_counts_twice():
    assert run("bar.arrive 3, 64; bar.sync 3, 64; st.global.b32 [mine], 9;")[0] == 9


def test_a_barrier_counts_votes():
    body = """setp.lt.u32 p, tid, 40; bar.red.popc.u32 r0, 0, p; bar.red.and.pred q, 1, 64, p;
    selp.b32 r1, 100, 0, q; bar.red.or.pred q, 1, !p; selp.b32 r2, 1000, 0, q;
    add.u32 r0, r0, r1; add.u32 r0, r0, r2; st.global.b32 [mine], r0;"""
    assert set(run(body, threads=64)[:64]) == {1040}


def test_cp_async_arrives_on_an_mbarrier():
    body = f"""{INIT.format(64)} shl.b32 r0, tid, 2; cp.async.ca.shared.global [r0], [mine], 4;
    cp.async.mbarrier.arrive.noinc.shared.b64 [1024]; {WAIT}
    xor.b32 r0, r0, 128; ld.shared.b32 r1, [r0]; st.global.b32 [mine], r1;"""
    assert np.array_equal(run(body, threads=64)[:64], np.arange(64) ^ 32)
    assert_fault(body, WAIT, "bar.sync 0;", "before its copy was awaited", threads=64)


@pytest.mark.parametrize(
    "send",
    [
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [r0], {0, r2, 0, 0}, [r1];",
        "st.shared.v4.b32 [16], {0, r2, 0, 0}; fence.proxy.async;"
        " cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [r0], [16], 16, [r1];",
    ],
    ids=["st.async", "bulk"],
)
def test_a_message_to_the_other_cta(send):
    body = f"""{INIT.format(1)} mbarrier.arrive.expect_tx.shared.b64 _, [1024], 16; xor.b32 r3, rank, 1;
    mapa.shared::cluster.u32 r0, 0, r3; mapa.shared::cluster.u32 r1, 1024, r3; add.u32 r2, rank, 70;
    mapa.shared::cluster.u32 r4, 0, 31; {send} {WAIT}
    ld.shared.b32 r2, [4]; mad.wide.u32 w0, rank, 4, base; st.global.b32 [w0], r2; {LEAVE}"""
    assert run(body, threads=1, cluster=2)[:2].tolist() == [71, 70]
    assert_fault(body, WAIT, "", "awaited|uninitialised|in flight", threads=1, cluster=2)


STEAL = f""".reg .b128 reply; {INIT.format(1)} mov.u32 r0, %ctaid.x; mov.u32 r5, %cluster_ctarank;
sub.u32 r0, r0, r5; mov.b32 r1, 0; setp.eq.u32 q, r5, 0; and.pred q, q, first;
work: add.u32 r2, r0, r5; mad.wide.u32 w0, r2, 4, base; @first red.global.add.u32 [w0], 1000;
@first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 16; {LEAVE}
@q clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128
[0], [1024];
mbarrier.try_wait.parity.shared.b64 p, [1024], r1; xor.b32 r1, r1, 1; ld.shared.b128 reply, [0]; bar.sync 0;
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, reply;
@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{r0, r3, r4, _}}, reply;
@p red.global.add.u32 [base+508], r5; @p bra work; {LEAVE}"""


def test_clusters_take_over_the_work_of_those_that_have_not_started():
    options = {"threads": 512, "cluster": 2, "grid": (12, 1, 1), "target": "sm_100a"}
    words = run(STEAL, words=np.zeros(128, np.uint32), **options)
    assert words[:13].tolist() == [1000] * 12 + [0]
    assert words[127] == 4 * 512  # Two of the six clusters fit at once.
    with pytest.raises(EmulationError, match="sm_90a does not have clusterlaunchcontrol"):
        run(STEAL)


# Warp 1 hands a word to warp 0 as CUTLASS's tile scheduler does, by completing the bytes that warp 0 awaits.
HAND_OVER = """@first mbarrier.init.shared.b64 [0], 1; bar.sync 0; setp.eq.u32 q, tid, 32;
@q mbarrier.arrive.expect_tx.shared.b64 _, [0], 4; @q st.shared.b32 [16], 77; fence.acq_rel.cta;
@q mbarrier.complete_tx.shared.b64 [0], 4;
mbarrier.try_wait.parity.shared.b64 p, [0], 0; ld.shared.b32 r0, [16]; st.global.b32 [mine], r0;"""


def test_complete_tx_is_relaxed():
    assert run(HAND_OVER, threads=64)[0] == 77
    assert_fault(HAND_OVER, "fence.acq_rel.cta;", "", "read with no barrier since warp 1", threads=64)
    with pytest.warns(EmulationWarning, match="but for a relaxed one"):
        assert run(HAND_OVER.replace("fence.acq_rel.cta;", ""), threads=64, strict=False)[0] == 77


# One thread awaits the wgmma and overwrites its operand, with no barrier among the warpgroup's four warps.
RELEASE = """shl.b32 r0, tid, 2; st.shared.b32 [r0], 0x40004000; fence.proxy.async; bar.sync 0;
mov.b32 r1, 0x3F803F80; wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {r4, r5, r6, r7}, {r1, r1, r1, r1}, 0x80000, 0, 1, 1, 0;
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
@first st.shared.b32 [0], 0; st.global.b32 [mine], r4;"""


@pytest.mark.parametrize("seed", range(4))
def test_a_wait_for_wgmma_covers_its_warpgroup_and_no_other(seed):
    assert (run(RELEASE, threads=128, seed=seed).view(np.float32) == 32).all()
    with pytest.raises(EmulationError, match=r"before its wgmma was awaited|with no barrier since warp 0"):
        run(RELEASE, threads=256, seed=seed, words=np.zeros(256, np.uint32), strict=False)
