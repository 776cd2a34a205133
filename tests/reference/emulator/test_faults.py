"""Each case is correct PTX, and one change that makes it a fault."""

import pytest

from tests.reference.emulator.snippets import assert_fault, run

EXCHANGE = """shl.b32 r0, tid, 2; st.shared.b32 [r0], tid;
bar.sync 0;
xor.b32 r1, r0, 128; ld.shared.b32 r2, [r1];
bar.sync 1;
st.shared.b32 [r0], r2; st.global.b32 [mine], r2;"""

COPY = """@first mbarrier.init.shared.b64 [1024], 1; bar.sync 0;
@first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 16;
@first cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes [128], [tensor, {32}], [1024];
mbarrier.try_wait.parity.shared.b64 p, [1024], 0;
ld.shared.b32 r0, [128]; bar.sync 0; st.global.b32 [mine], r0;"""

MULTIPLY = """shl.b32 r0, tid, 2; st.shared.b32 [r0], 0x40004000; fence.proxy.async; bar.sync 0;
mov.b32 r1, 0x3F803F80; wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {r4, r5, r6, r7}, {r1, r1, r1, r1}, 0x80000, 0, 1, 1, 0;
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
shr.u32 r2, r4, 25; st.global.b32 [mine], r2;"""

CLUSTER = """@first st.shared.b32 [0], 32; fence.acq_rel.cluster;
barrier.cluster.arrive.relaxed; barrier.cluster.wait;
xor.b32 r1, rank, 1; mapa.shared::cluster.u32 r0, 0, r1; ld.shared::cluster.b32 r2, [r0];
barrier.cluster.arrive; barrier.cluster.wait; st.global.b32 [mine], r2;"""

SHAPES = {
    EXCHANGE: {"threads": 64},
    COPY: {"threads": 64},
    MULTIPLY: {"threads": 128},
    CLUSTER: {"cluster": 2},
}


@pytest.mark.parametrize("seed", range(5))
def test_the_correct_forms_run(seed):
    for body, shape in SHAPES.items():
        assert run(body, **shape, seed=seed)[0] == (33 if body is MULTIPLY else 32)  # 32.0 is 33 << 25


@pytest.mark.parametrize(
    ("body", "old", "new", "message"),
    [
        (EXCHANGE, "bar.sync 0;", "", "uninitialised|read with no barrier"),
        (
            EXCHANGE,
            "bar.sync 1;",
            "",
            "overwritten .* since warp . .* read it|read .* since warp . .* wrote it",
        ),
        (
            EXCHANGE,
            "bar.sync 1;",
            "bar.sync 1, 96;",
            r"deadlock:\n  warp 0 .* waits for barrier 1 at line 13",
        ),
        (EXCHANGE, "r0, 128", "r0, 256", "uninitialised"),
        (EXCHANGE, "r0, 128", "r0, 2048", "out of bounds"),
        (EXCHANGE, "[r1]", "[r1+2]", "misaligned 4-byte"),
        (EXCHANGE, "[mine]", "[mine+260]", "out of bounds: byte 515 of a 512-byte"),
        (EXCHANGE, "[mine]", "[mine+-4]", "no allocation holds"),
        (COPY, "p, [1024], 0", "p, [1024], 1", "before its copy was awaited|uninitialised|deadlock"),
        (COPY, "[1024], 16", "[1024], 32", "deadlock:\n.* waits for parity 0 of the mbarrier at 1024"),
        (COPY, "[1024], 1; bar.sync 0;", "[1024], 1;", "uninitialised|read with no barrier"),
        (COPY, "bytes [128]", "bytes [144]", "misaligned"),
        (COPY, "[tensor,", "[base,", "no tensor map"),
        (COPY, "@first mbarrier.arrive", "mbarrier.arrive", "more than its 1 arrivals"),
        (MULTIPLY, "fence.proxy.async;", "", "no fence.proxy.async"),
        (MULTIPLY, "wgmma.fence.sync.aligned;", "", "r1 was written with no wgmma.fence"),
        (MULTIPLY, "aligned 0;", "aligned 1;", "r4 is read before its wgmma was awaited"),
        (
            MULTIPLY,
            "wgmma.commit_group",
            "st.shared.b32 [0], 0; wgmma.commit_group",
            "before its wgmma was awaited",
        ),
        (MULTIPLY, "0x80000", "0x400000080000", "illegal descriptor"),
        (CLUSTER, "fence.acq_rel.cluster;", "", "read with no barrier"),
        (CLUSTER, "barrier.cluster.arrive; barrier.cluster.wait;", "", "has exited"),
        (CLUSTER, "barrier.cluster.wait;\nxor", "barrier.cluster.arrive; xor", "twice without waiting"),
        (CLUSTER, "rank, 1", "rank, 2", "no CTA of rank"),
    ],
)
def test_faults_are_reported_under_every_schedule(body, old, new, message):
    assert_fault(body, old, new, message, seeds=5, **SHAPES[body])


@pytest.mark.parametrize(("signs", "expected"), [("-1, 1", 97), ("1, -1", 97), ("-1, -1", 33)])
def test_wgmma_s_signs(signs, expected):
    assert run(MULTIPLY.replace("0, 1, 1, 0;", f"0, {signs}, 0;"), threads=128)[0] == expected
