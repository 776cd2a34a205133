"""`cp.async`, bulk copies, and mbarriers across a cluster."""

import ml_dtypes
import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError, TiledArray, launch
from tests.reference.emulator.snippets import assert_fault, module, run

# Two warps each copy 128 bytes in two commit groups, and read the other's first one.
COMMIT_GROUPS = """shl.b32 r0, tid, 2; xor.b32 r1, r0, 128;
cp.async.ca.shared.global [r0], [mine], 4; cp.async.commit_group;
cp.async.ca.shared.global.L2::128B [r0+256], [mine+256], 4; cp.async.commit_group;
cp.async.wait_group 1; bar.sync 0; ld.shared.b32 r2, [r1]; cp.async.wait_all; ld.shared.b32 r3, [r0+256];
add.u32 r2, r2, r3; st.global.b32 [mine], r2;"""

BULK = """@first mbarrier.init.shared.b64 [1024], 1; bar.sync 0;
@first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 256;
@first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [16], [base+256], 256, [1024];
mbarrier.try_wait.parity.shared.b64 p, [1024], 0;
shl.b32 r0, tid, 2; ld.shared.b32 r1, [r0+16]; st.global.b32 [mine], r1;"""

STORE = """shl.b32 r0, tid, 2; st.shared.b32 [r0], 7; fence.proxy.async; bar.sync 0;
@first cp.async.bulk.global.shared::cta.bulk_group [base], [0], 240;
@first cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [tensor, {60}], [128];
@first cp.async.bulk.commit_group; @first cp.async.bulk.wait_group.read 0;
bar.sync 0; st.shared.b32 [r0], 0;"""

# Each CTA writes to the other's shared memory, and arrives on its mbarrier.
REMOTE = """@first mbarrier.init.shared.b64 [1024], 64; @first fence.mbarrier_init.release.cluster;
barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.acquire.aligned;
mov.u32 r3, %cluster_ctarank; xor.b32 r3, r3, 1; mov.u32 r0, smem; mapa.shared::cluster.u32 r0, r0, r3;
mad.lo.u32 r1, tid, 4, r0; st.shared::cluster.b32 [r1], tid;
mbarrier.arrive.release.cluster.shared::cluster.b64 _, [r0+1024];
mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [1024], 0;
shl.b32 r1, tid, 2; ld.shared.b32 r2, [r1]; add.u32 r2, r2, 1; st.global.b32 [mine], r2;"""

# CTA 0 sends one box to both.
MULTICAST = """@first mbarrier.init.shared.b64 [1024], 1;
@first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 16;
barrier.cluster.arrive; barrier.cluster.wait; setp.eq.and.u32 q, rank, 0, first;
@q cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
[0], [tensor, {100}], [1024], 3;
mbarrier.try_wait.parity.shared.b64 p, [1024], 0; ld.shared.b32 r0, [4]; st.global.b32 [mine], r0;"""

# Each CTA loads a box, and both signal the even CTA, whose address is theirs with bit 24 clear.
PAIR = """@first mbarrier.init.shared.b64 [1024], 1;
@first mbarrier.arrive.expect_tx.shared.b64 _, [1024], 32;
barrier.cluster.arrive; barrier.cluster.wait; mov.u32 r0, smem; and.b32 r1, r0, 0xFEFFFFFF;
@first cp.async.bulk.tensor.1d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes
[r0], [tensor, {100}], [r1+1024];
setp.eq.u32 q, rank, 0; @q mbarrier.try_wait.parity.shared.b64 p, [1024], 0;
barrier.cluster.arrive; barrier.cluster.wait; ld.shared.b32 r0, [8]; st.global.b32 [mine], r0;"""

TID = np.arange(64)
CASES = {
    COMMIT_GROUPS: ({"target": "sm_80"}, (TID ^ 32) + TID + 64),
    BULK: ({"target": "sm_120a"}, TID + 64),
    STORE: ({}, 7),
    REMOTE: ({"cluster": 2}, TID + 1),
    MULTICAST: ({"cluster": 2}, 101),
    PAIR: ({"cluster": 2, "target": "sm_100a"}, 102),
}


@pytest.mark.parametrize("seed", range(6))
def test_the_correct_forms_run(seed):
    for body, (options, expected) in CASES.items():
        assert (run(body, threads=64, seed=seed, **options)[:64] == expected).all()


@pytest.mark.parametrize(
    ("body", "old", "new", "message"),
    [
        (COMMIT_GROUPS, "wait_group 1", "wait_group 2", "read before its copy was awaited"),
        (COMMIT_GROUPS, "cp.async.wait_all;", "", "read before its copy was awaited"),
        (
            COMMIT_GROUPS,
            "[mine], 4; cp.async.commit_group",
            "[mine], 4; @first cp.async.commit_group",
            "copy was awaited",
        ),
        (
            COMMIT_GROUPS,
            "cp.async.wait_group 1; bar.sync 0;",
            "bar.sync 0; cp.async.wait_group 1;",
            "no barrier|awaited",
        ),
        (COMMIT_GROUPS, "[r0+256], [mine", "[r0], [mine", "overwritten before its copy was awaited"),
        (COMMIT_GROUPS, "[mine+256]", "[mine+258]", "misaligned 4-byte"),
        (COMMIT_GROUPS, "[mine+256]", "[mine+260]", "out of bounds"),
        (COMMIT_GROUPS, "[mine], 4", "[mine], 4, 5", "source size of 5"),
        (COMMIT_GROUPS, "async.ca", "async.cg", "cannot copy 4 bytes"),
        (BULK, "[16], [base", "[8], [base", "misaligned: this copy's shared address"),
        (BULK, "base+256", "base+248", "misaligned: a bulk copy's global address"),
        (BULK, "], 256, [", "], 248, [", "misaligned: a bulk copy's size"),
        (BULK, "base+256", "base+272", "out of bounds"),
        (BULK, "], 256, [", "], 240, [", "deadlock:\n.* lacks 0 arrivals and 16 bytes"),
        (BULK, "p, [1024], 0", "p, [1024], 1", "before its copy was awaited|uninitialised|deadlock"),
        (BULK, "bar.sync 0;", "@first st.shared.b32 [16], 0; bar.sync 0;", "no fence.proxy.async"),
        (STORE, "fence.proxy.async;", "", "no fence.proxy.async"),
        (STORE, "fence.proxy.async;", "fence.proxy.async.global;", "no fence.proxy.async"),
        (STORE, "read 0", "read 1", "before its bulk store was awaited"),
        (STORE, "{60}", "{61}", "misaligned: a box"),
        (REMOTE, "@first fence.mbarrier_init.release.cluster;", "", "read with no barrier"),
        (REMOTE, "arrive.release.cluster", "arrive.relaxed.cluster", "read with no barrier"),
        (REMOTE, "parity.acquire", "parity.relaxed", "read with no barrier"),
        (REMOTE, "[1024], 64", "[1024], 65", "deadlock"),
        (
            REMOTE,
            "st.shared::cluster",
            "st.shared",
            "not in this CTA's shared memory|uninitialised|no barrier",
        ),
        (REMOTE, "[mine], r2;", "[mine], r2; ld.shared::cluster.b32 r2, [r0+1024];", "has exited"),
        (REMOTE, "barrier.cluster.wait.acquire.aligned;", "", "no barrier since it started"),
        (MULTICAST, "[1024], 3", "[1024], 1", r"deadlock:\n  warp 0 of CTA \(1, 0, 0\)"),
        (PAIR, ".cta_group::2", "", "cannot signal an mbarrier of CTA"),
    ],
    ids=lambda text: text[:24],
)
def test_faults_are_reported_under_every_schedule(body, old, new, message):
    assert_fault(body, old, new, message, threads=64, **CASES[body][0])


@pytest.mark.parametrize(
    ("opcode", "policy"), [("cg.shared.global", ""), ("ca.shared.global.L2::cache_hint", ", w2")]
)
def test_a_source_size_fills_with_zeros_and_reads_nothing_beyond_it(opcode, policy):
    body = f"""shl.b32 r0, tid, 4; mad.wide.u32 w0, tid, 16, base; rem.u32 r1, tid, 17;
    setp.eq.u32 p, r1, 0; selp.b64 w1, 0, w0, p;
    cp.async.{opcode} [r0], [w1], 16, r1{policy}; cp.async.wait_all;
    ld.shared.v4.b32 {{r4, r5, r6, r7}}, [r0]; st.global.v4.b32 [w0], {{r4, r5, r6, r7}};"""
    source = np.full((32, 16), 9, np.uint8)
    expected = source * (np.arange(16) < np.arange(32)[:, None] % 17)
    assert np.array_equal(run(body, words=source).view(np.uint8), expected.ravel())


def test_an_acquire_fence_completes_a_relaxed_wait():
    body = REMOTE.replace("parity.acquire", "parity.relaxed").replace(
        "p, [1024], 0;", "p, [1024], 0; fence.acquire.cluster;"
    )
    assert np.array_equal(run(body, threads=64, cluster=2)[:64], TID + 1)


def test_a_predicate_may_stand_for_the_source_size():
    body = """shl.b32 r0, tid, 2; cp.async.ca.shared.global [r0], [mine+4], 4, first; cp.async.wait_all;
    ld.shared.b32 r1, [r0]; st.global.b32 [mine], r1;"""
    assert run(body)[:3].tolist() == [0, 2, 3]


def store_through(statement, source, array, box, target="sm_90a"):
    """`statement` finds the 128 bytes of `source` in shared memory, and a map of `array` in `tensor`."""
    body = f"""shl.b32 r0, tid, 2; ld.global.b32 r1, [mine]; st.shared.b32 [r0], r1;
    fence.proxy.async; bar.sync 0; @first {statement};
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    launch(module(body, target), [source, TiledArray(array, box)], grid=1, block=32, shared_bytes=128)


@pytest.mark.parametrize(
    ("op", "dtype", "old", "new", "expected"),
    [
        ("add", np.float32, [1.5, 2**24, 2.0**-130], [-4, 3, 2.0**-130], [-2.5, 2**24 + 4, 2.0**-129]),
        ("add", ml_dtypes.bfloat16, [1.5, 256], [-4, 3], [-2.5, 260]),
        ("max", np.float16, [1, np.nan], [-2, -2], [1, -2]),
        ("min", np.int32, [1, -7], [-2, 2], [-2, -7]),
        ("min", np.uint32, [1, 2**31], [2**31, 2], [1, 2]),
        ("inc", np.uint32, [3, 4], [4, 4], [4, 0]),
        ("dec", np.uint32, [0, 4, 5], [4, 4, 4], [4, 3, 4]),
        ("xor", np.int64, [6, -1], [3, 1], [5, -2]),
    ],
)
def test_a_tensor_copy_reduces_in_its_map_s_type(op, dtype, old, new, expected):
    array, source = np.array(old, dtype), np.resize(np.array(new, dtype), 128 // np.dtype(dtype).itemsize)
    statement = f"cp.reduce.async.bulk.tensor.1d.global.shared::cta.{op}.tile.bulk_group [tensor, {{0}}], [0]"
    store_through(statement, source, array, source.shape)
    assert array.tolist() == expected


@pytest.mark.parametrize(("op", "dtype"), [("max", np.float32), ("add", np.uint8), ("and", np.float16)])
def test_a_reduction_that_the_map_s_type_lacks(op, dtype):
    statement = f"cp.reduce.async.bulk.tensor.1d.global.shared::cta.{op}.bulk_group [tensor, {{0}}], [0]"
    with pytest.raises(EmulationError, match=f"{np.dtype(dtype)} cannot be reduced with .{op}"):
        store_through(statement, np.zeros(128, np.uint8), np.zeros(16, dtype), (16,))


@pytest.mark.parametrize(
    "statement",
    [
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [base], [0], 16",
        "red.global.v4.f32.add [base], {0f3FC00000, 0f80080000, 0f3FC00000, 0f80080000}",
    ],
)
def test_adding_float32_to_global_memory_flushes_subnormals(statement):
    x = np.resize(np.float32([1.5, -(2.0**-130)]), 32)
    store_through(statement, x, x.copy(), (4,))
    assert x[:4].tobytes() == np.float32([3, -0.0, 3, -0.0]).tobytes()


def test_scattered_rows_are_clipped_and_need_a_box_of_one_row():
    statement = (
        "cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [tensor, {4, 2, 9, 0, 3}], [0]"
    )
    source, array = np.arange(1, 33, dtype=np.int32).reshape(4, 8), np.zeros((4, 8), np.int32)
    store_through(statement, source, array, (1, 8), "sm_100a")
    assert np.array_equal(
        array, np.pad([source[2, :4], [0] * 4, source[0, :4], source[3, :4]], ((0, 0), (4, 0)))
    )
    with pytest.raises(EmulationError, match=r"box has one row, not \(4, 8\)"):
        store_through(statement, source, array, (4, 8), "sm_100a")


def test_a_shared_address_holds_its_cta_s_rank():
    body = "mov.u32 r0, smem; mad.wide.u32 w0, rank, 4, base; st.global.b32 [w0], r0;"
    assert run(body, cluster=3)[:3].tolist() == [0, 1 << 24, 2 << 24]
