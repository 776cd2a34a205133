"""One small tcgen05 kernel, for a CTA and for a pair: its products, and a fault for each of its lines."""

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError
from tests.reference.emulator.operands import Scaled, extreme_scales, random_scaled, scaled_product
from tests.reference.emulator.snippets import assert_fault, run, run_on_registers, vector

# Shared memory: A, B, A's scales, B's scales, two mbarriers and the allocation's address.
A, B, SFA, SFB, IMAGE = 0, 16384, 49152, 50176, 52224
FULL, DONE, SLOT = IMAGE, IMAGE + 8, IMAGE + 16
OUTPUT = 2 * IMAGE  # in global memory, after an image for each CTA
SCALE_DESCRIPTOR = 0x4008_0000_0000
SWIZZLE_BITS = {0: 0, 32: 6, 64: 4, 128: 2}

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
WAIT_DONE = f"mbarrier.try_wait.parity.shared.b64 p, [{DONE}], 0;"
WAIT_FULL = f"mbarrier.try_wait.parity.shared.b64 p, [{FULL}], 0;"
WAIT_LOAD = "tcgen05.wait::ld.sync.aligned;"


def tile(packed, width):
    """A K-major tile, and a descriptor for each 32 bytes of its rows (PTX ISA 9.7.16.3.3)."""
    (rows, length), slab = packed.shape, width or 16
    padded = np.pad(packed, ((0, 0), (0, -length % slab)))
    pieces = padded.reshape(rows, -1, slab // 16, 16).transpose(1, 0, 2, 3).copy()
    for row in range(rows):
        pieces[:, row] = pieces[:, row, np.arange(slab // 16) ^ row * slab // 128 % (slab // 16)]
    fields = SWIZZLE_BITS[width] << 61 | 1 << 46 | 8 * slab // 16 << 32 | (0 if width else rows) << 16
    return pieces.ravel(), [fields + (k // slab * rows * slab + k % slab) // 16 for k in range(0, length, 32)]


def scale_tiles(scales):
    """512 bytes for each 128 rows of each 4 scales."""
    padded = np.pad(scales.view(np.uint8), ((0, -len(scales) % 128), (0, 0)))
    return padded.reshape(-1, 4, 32, scales.shape[1] // 4, 4).transpose(3, 0, 2, 1, 4).ravel()


class Case:
    """D = A B^T with K = 128. r0 is the allocation: D at column 0, A's scales at 256 and B's at 272."""

    def __init__(self, n=16, cta_group=1, width=128, block=16, kind=None, operands=None):
        self.n, self.cta_group, self.block = n, cta_group, block
        self.kind = kind or f"mxf4nvf4.block_scale.block{block}"
        self.a, self.b = operands or self.make_operands(np.random.default_rng(n))
        self.words = np.zeros(OUTPUT + 4 * 128 * cta_group * n, np.uint8)
        for rank in range(cta_group):
            rows, half = slice(128 * rank, 128 * rank + 128), n // cta_group
            (a, a_descriptors), (b, b_descriptors) = (
                tile(self.a.packed[rows], width),
                tile(self.b.packed[half * rank : half * rank + half], width),
            )
            parts = {A: a, B: b, SFA: scale_tiles(self.a.scales[rows]), SFB: scale_tiles(self.b.scales)}
            for start, part in parts.items():
                self.words[IMAGE * rank + start :][: len(part)] = part

        g, steps = f"cta_group::{cta_group}", self.make_steps(a_descriptors, b_descriptors)
        self.steps, signal = (
            steps,
            f".b64 [r7+{DONE}]" if cta_group == 1 else f".multicast::cluster.b64 [r7+{DONE}], 3",
        )
        self.commit = f"tcgen05.commit.{g}.mbarrier::arrive::one.shared::cluster{signal};"
        self.dealloc = f"@q tcgen05.dealloc.{g}.sync.aligned.b32 r0, 512;"
        self.alloc = f"@q tcgen05.alloc.{g}.sync.aligned.shared::cta.b32 [{SLOT}], 512;"
        self.relinquish = f"@q tcgen05.relinquish_alloc_permit.{g}.sync.aligned;"
        newline = "\n"
        self.body = f"""mov.u32 r7, smem; setp.lt.u32 q, tid, 32; {self.alloc} {self.relinquish}
        @first mbarrier.init.shared.b64 [{FULL}], 1; @first mbarrier.init.shared.b64 [{DONE}], 1; bar.sync 0;
        ld.shared.b32 r0, [{SLOT}]; mad.wide.u32 w0, rank, {IMAGE}, base;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], {IMAGE};
        @first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [0], [w0], {IMAGE}, [{FULL}];
        {WAIT_FULL} {SYNC}
        and.b32 r1, rank, {cta_group - 1}; or.b32 r1, r1, tid; setp.ne.u32 p, r1, 0; @p bra read;
        {newline.join(steps)}
        {self.commit}
        read: {WAIT_DONE} {AFTER}
        and.b32 r1, tid, 96; shl.b32 r1, r1, 16; add.u32 r1, r1, r0;
        mad.lo.u32 r2, rank, 128, tid; mad.wide.u32 w1, r2, {4 * n}, base; mov.u32 r2, 0;
        next: tcgen05.ld.sync.aligned.32x32b.x8.b32 {vector(8, 8)}, [r1]; {WAIT_LOAD}
        st.global.v4.b32 [w1+{OUTPUT}], {vector(8, 4)}; st.global.v4.b32 [w1+{OUTPUT + 16}], {vector(12, 4)};
        add.u32 r1, r1, 8; add.u64 w1, w1, 32; add.u32 r2, r2, 8; setp.lt.u32 p, r2, {n}; @p bra next;
        {BEFORE} {SYNC} {self.dealloc}"""
        self.options = dict(
            words=self.words, threads=128, cluster=cta_group, target="sm_100a", shared_bytes=SLOT + 8
        )

    def make_operands(self, rng):
        return [random_scaled(rng, rows, 128, self.block) for rows in (128 * self.cta_group, self.n)]

    def make_steps(self, a_descriptors, b_descriptors):
        n, cta_group, block = self.n, self.cta_group, self.block
        g, tiles, steps = f"cta_group::{cta_group}", -(-n // 128), []
        self.instruction = 0x480 | n >> 3 << 17 | (block == 32) << 23 | 8 * cta_group << 24
        for step in range(2):
            held, byte = (step, 0) if block == 16 else (0, 2 * step)  # four scales of 32 last two steps
            copies = [(256 + 4 * step, SFA + 512 * step)]
            copies += [(272 + 8 * step + 4 * t, SFB + 512 * (tiles * step + t)) for t in range(tiles)]
            steps += [
                f"tcgen05.cp.{g}.32x128b.warpx4 [r0+{column}], {SCALE_DESCRIPTOR + start // 16:#x};"
                for column, start in copies
                if not byte
            ]
            steps.append(
                f"tcgen05.mma.{g}.kind::{self.kind} [r0],"
                f" {a_descriptors[step]:#x}, {b_descriptors[step] + B // 16:#x},"
                f" {self.instruction | byte << 29 | byte << 4:#x},"
                f" [r0+{256 + 4 * held}], [r0+{272 + 8 * held}], {step};"
            )
        return steps

    def product(self, body=None, **options):
        return run(body or self.body, **self.options, **options)[OUTPUT // 4 :].reshape(-1, self.n)

    @property
    def expected(self):
        return scaled_product(self.a, self.b)


@pytest.mark.parametrize(
    "shape",
    [
        *(
            {"width": width, "cta_group": cta_group, "n": 48}
            for width in SWIZZLE_BITS
            for cta_group in (1, 2)
        ),
        {"n": 8, "kind": "mxf4nvf4.block_scale.scale_vec::4X"},
        {"n": 256},
        {"n": 256, "cta_group": 2},
        {"block": 32, "n": 136},
        {"block": 32, "kind": "mxf4.block_scale"},
        {"block": 32, "kind": "mxf4.block_scale.scale_vec::2X", "width": 32},
        {"block": 32, "kind": "mxf4.block_scale.block32", "width": 64, "cta_group": 2},
    ],
    ids=str,
)
def test_products(shape):
    case = Case(**shape)
    assert np.array_equal(case.product(), case.expected)


def test_the_least_and_the_nan_ue8m0_scales():
    a, b, expected = extreme_scales(128, 16, 128)
    assert np.array_equal(Case(block=32, kind="mxf4.block_scale", operands=(a, b)).product(), expected)


def test_mxf4_products_of_mma_sim(golden):
    """The 64 values are the second half of K, so that they take scale id 2, and c goes in by tcgen05.st."""
    vectors = dict(np.load(golden / "hardware/simulated_fp4_dot_ue8m0.npz"))

    def operand(side, cases):
        codes = np.stack([vectors[side][cases] & 15, vectors[side][cases] >> 4], -1).reshape(-1, 64)
        scales = np.pad(vectors[f"s{side}"][cases], ((0, 0), (2, 0)))
        return Scaled(np.pad(codes, ((0, 0), (64, 0))), scales.view("float8_e8m0fnu"))

    fill = f"""and.b32 r1, tid, 96; shl.b32 r1, r1, 16; add.u32 r1, r1, r0;
    ld.global.b32 r3, [mine+{IMAGE}];
    tcgen05.st.sync.aligned.32x32b.x128.b32 [r1], {{{", ".join(["r3"] * 128)}}};
    tcgen05.wait::st.sync.aligned; {BEFORE} bar.sync 2; {AFTER}"""
    for cases in np.arange(len(vectors["d"])).reshape(-1, 128):
        operands = operand("a", cases), operand("b", cases)
        case = Case(n=128, block=32, kind="mxf4.block_scale.block32", operands=operands)
        case.words[IMAGE:][:512] = vectors["c"][cases].view(np.uint8)
        body = case.body.replace(case.steps[2], "").replace(WAIT_FULL, WAIT_FULL + fill)
        assert np.array_equal(case.product(body).diagonal(), vectors["d"][cases])


ONE, TWO = Case(), Case(cta_group=2)
MMA_0, MMA_1 = ONE.steps[2], ONE.steps[5]


@pytest.mark.parametrize("seed", range(4))
def test_the_correct_forms_run_under_every_schedule(seed):
    for case in (ONE, TWO):
        assert np.array_equal(case.product(seed=seed), case.expected)


def test_negating_one_operand():
    body = ONE.body.replace(f"{ONE.instruction:#x}", f"{ONE.instruction | 1 << 14:#x}")
    assert np.array_equal(ONE.product(body).view(np.float32), -ONE.expected.view(np.float32))


def test_bits_that_a_card_ignores():
    """A scale's id may be left in its address, and an unswizzled tile may have a base offset."""
    body = ONE.body.replace("[r0+256], [r0+272]", "[r0+0x80000100], [r0+0x40000110]")
    body = body.replace(f"{SCALE_DESCRIPTOR + SFA // 16:#x}", f"{SCALE_DESCRIPTOR + SFA // 16 | 5 << 49:#x}")
    assert np.array_equal(ONE.product(body), ONE.expected)
    lanes_from_128 = "mad.lo.u32 r1, rank, 0x800000, r1; mad.lo.u32 r2, rank, 128"
    assert np.array_equal(
        TWO.product(TWO.body.replace("mad.lo.u32 r2, rank, 128", lanes_from_128)), TWO.expected
    )
    assert_fault(
        ONE.body, "and.b32 r1, tid, 96;", "and.b32 r1, tid, 96; add.u32 r1, r1, 128;", "lanes", **ONE.options
    )


@pytest.mark.parametrize("bits", [128, 256])
def test_a_may_be_copied_to_tensor_memory_and_read_there(bits):
    body, width = ONE.body, bits // 32
    for step, mma in enumerate((MMA_0, MMA_1)):
        descriptor, column = 0x4000404000000000 + 2 * step, 320 + 8 * step
        copies = "".join(
            f"tcgen05.cp.cta_group::1.128x{bits}b [r0+{column + start}], {descriptor + start // 4:#x};"
            for start in range(0, 8, width)
        )
        assert f"{descriptor:#x}" in mma
        body = body.replace(mma, copies + mma.replace(f"{descriptor:#x}", f"[r0+{column}]"))
    assert np.array_equal(ONE.product(body), ONE.expected)


def flipped(bits, message):
    return (
        f"{ONE.instruction:#x}",
        f"{ONE.instruction ^ bits:#x}",
        f"illegal instruction descriptor.*{message}",
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *(flipped(1 << bit, "reserved") for bit in (0, 3, 6)),
        flipped(1 << 9, "e2m1"),
        flipped(1 << 15, "K-major"),
        *((*flipped(1 << bit, "")[:2], "descriptor 0x.* is not modelled") for bit in (2, 31)),
        flipped(3 << 26, "M = 128 for cta_group::1, not 64"),
        flipped(1 << 22, "not 272"),
        flipped(1 << 18, "not 0"),
        flipped(1 << 30, "scale ids"),
        ("block16", "block32", "ue8m0"),
        ("0x4000404000000000", "0x4000004000000000", "illegal descriptor.*bit 46"),
        ("0x4000404000000000", "0x4002404000000000", "illegal descriptor"),
        ("0x4000404000000000", "0x4000404000000008", "first row of a swizzle"),
        ("0x4000404000000000", "0x4000404000000007", "overruns its swizzle's width"),
        ("0x4000404000000000", "0x4000440000000000", "out of bounds: .* shared memory"),
        ("[r0+272], 0;", "[r0+273], 0;", "misaligned: B's scales"),
        ("[r0+256], 0x", "[r0+258], 0x", "misaligned: a copy"),
        ("[r0+256], 0x", "[r0+512], 0x", "outside an allocation"),
        (
            "[r0+272], 0;",
            "[r0+272], 1;",
            "uninitialised value is stored.*tensor memory at lane 0, column 0, ",
        ),
        (ONE.steps[3], "", "uninitialised value is stored.*tensor memory at lane 0, column 260"),
        ("and.b32 r1, tid, 96;", "mov.b32 r1, 0;", "outside its tensor-memory lanes"),
        ("and.b32 r1, tid, 96;", "mov.b32 r1, 32;", "outside its tensor-memory lanes"),
        ("and.b32 r1, tid, 96;", "mov.b32 r1, tid;", "lanes disagree"),
        ("32x32b.x8", "32x32b.x4", "illegal shape"),
        (ONE.dealloc, "", "512 columns of tensor memory leaked"),
        ("r0, 512;", "r0, 256;", "no allocation of 256"),
        (f"[{SLOT}], 512", f"[{SLOT}], 288", "power of two"),
        (ONE.relinquish, ONE.relinquish + ONE.alloc, "after tcgen05.relinquish"),
        (ONE.alloc, ONE.alloc * 2, "deadlock:\n.*warp 0 .* waits for room for an alloc of 512"),
        (ONE.alloc, ONE.alloc.replace("512", "32") + ONE.alloc, "follows a smaller one"),
        ("@q tcgen05.alloc", "@first tcgen05.alloc", "every lane"),
        ("commit.cta_group::1", "commit.cta_group::2", "must not mix"),
        ("cta_group::1", "cta_group::2", "even number of CTAs"),
        ("setp.ne.u32 p, r1, 0", "setp.gt.u32 p, r1, 31", "32 lanes each start"),
        (
            ONE.commit,
            "",
            f"deadlock:\n.*waits for parity 0 of the mbarrier at {DONE}, which lacks 1 arrivals",
        ),
        (WAIT_FULL, "", "before its copy was awaited"),
        (WAIT_DONE, "bar.sync 0;", "read before the tcgen05.mma or cp of warp 0 .* was awaited"),
        (f"{MMA_1}\n        {ONE.commit}", ONE.commit + MMA_1, "before the tcgen05.mma|uninitialised"),
        (AFTER, "", "no tcgen05.fence::after_thread_sync"),
        (BEFORE, "", "freed with no tcgen05.fence::before_thread_sync"),
        (f"{BEFORE} {SYNC}", BEFORE, "freed|outside an allocation"),
        (WAIT_LOAD, "", "freed before the tcgen05.ld .* tcgen05.wait::ld"),
        (ONE.commit, f"{ONE.commit} st.shared.b32 [{B}], 0;", "overwritten before the tcgen05 operation"),
        (ONE.commit, f"{ONE.commit} st.shared.b32 [{SFA}], 0;", "overwritten before the tcgen05 operation"),
        (MMA_0, f"st.shared.b32 [0], 0; {MMA_0}", "no fence.proxy.async"),
        (MMA_1, MMA_1.replace(f"{ONE.instruction:#x}", f"{ONE.instruction - (1 << 17):#x}"), "read before"),
        (MMA_0, MMA_0 + ONE.steps[0], "does not order a cp after an mma"),
    ],
    ids=lambda text: text[:24],
)
def test_faults_in_one_cta(old, new, message):
    assert_fault(ONE.body, old, new, message, seeds=3, **ONE.options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f"{WAIT_FULL} {SYNC}", f"{SYNC} {WAIT_FULL}", "before its copy was awaited|uninitialised"),
        (f"{DONE}], 3", f"{DONE}], 1", r"deadlock:(\n.*)*CTA \(1, 0, 0\) waits for parity 0"),
        (f"{DONE}], 3", f"{DONE}], 7", "no CTA of rank 2"),
        (f"{BEFORE} {SYNC}", f"{BEFORE} bar.sync 0;", "freed"),
        ("and.b32 r1, rank, 1;", "xor.b32 r1, rank, 1;", "even rank"),
        (f"{TWO.instruction:#x}", f"{ONE.instruction:#x}", "not modelled.* M = 128 across a pair"),
        (f"{TWO.instruction:#x}", f"{TWO.instruction + (1 << 17):#x}", "steps of 16, not 24"),
        (
            "setp.lt.u32 q, tid, 32;",
            "mad.lo.u32 r1, rank, 32, tid; setp.lt.u32 q, r1, 32;",
            "its peer to join",
        ),
    ],
    ids=lambda text: text[:24],
)
def test_faults_in_a_pair(old, new, message):
    assert_fault(TWO.body, old, new, message, seeds=3, **TWO.options)


def test_both_ctas_of_a_pair_need_all_of_b_s_scales():
    case = Case(cta_group=2)
    case.words[IMAGE + SFB + 16 * 3] ^= 1
    with pytest.raises(EmulationError, match=r"B's scales for row 3 are unequal.* CTA \(1, 0, 0\)"):
        case.product()


def test_scale_columns_may_be_reused_after_a_commit_or_on_request():
    reused = ONE.body.replace("r0+260", "r0+256").replace("r0+280", "r0+272")
    assert np.array_equal(ONE.product(reused, allow_scale_reuse=True), ONE.expected)
    awaited = ONE.commit.replace(str(DONE), str(FULL)) + WAIT_FULL.replace(", 0;", ", 1;")
    assert np.array_equal(ONE.product(reused.replace(MMA_0, MMA_0 + awaited + AFTER)), ONE.expected)
    assert_fault(reused, MMA_0, MMA_0 + awaited, "no tcgen05.fence::after_thread_sync", **ONE.options)


def test_operands_may_be_overwritten_once_the_commit_was_awaited():
    body = ONE.body.replace(WAIT_DONE, f"{WAIT_DONE} shl.b32 r1, tid, 2; st.shared.b32 [r1], 0;")
    assert np.array_equal(ONE.product(body), ONE.expected)


def test_the_next_tile_waits_until_the_accumulator_has_been_read():
    again = f"@first {MMA_0} @first {ONE.commit} {WAIT_DONE.replace(', 0;', ', 1;')}"
    handover = f"{BEFORE} bar.sync 2; {AFTER}"
    body = ONE.body.replace(f"{BEFORE} {SYNC}", f"{handover} {again} {SYNC}")
    assert np.array_equal(ONE.product(body), ONE.expected)
    for old, new, message in [
        (WAIT_LOAD, "", "overwritten before the tcgen05.ld"),
        (handover, f"bar.sync 2; {AFTER}", "overwritten with no tcgen05.fence::before_thread_sync"),
        (handover, f"{BEFORE} bar.sync 2;", "overwritten with no tcgen05.fence::after_thread_sync"),
        (again, f"@first {MMA_0}", "freed before the tcgen05.mma"),
    ]:
        assert_fault(body, old, new, message, **ONE.options)


def test_a_thread_s_commits_arrive_in_order_and_before_its_cta_exits():
    commit = "@first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{}];"
    body = f"""@first mbarrier.init.shared.b64 [0], 1; @first mbarrier.init.shared.b64 [8], 1;
    {commit.format(0)} {commit.format(8)} mbarrier.try_wait.parity.shared.b64 p, [8], 0;"""
    for seed in range(20):
        run(body, target="sm_100a", seed=seed)
    with pytest.raises(EmulationError, match=r"exits while a tcgen05\.commit into it is in flight"):
        for seed in range(20):  # this one depends on the schedule
            run(body.replace("p, [8]", "p, [0]"), target="sm_100a", seed=seed)


def test_a_cp_by_another_warp_queues_ahead_of_the_mma_through_both_fences():
    copy = f"setp.eq.u32 p, tid, 32; @p {ONE.steps[0]} {BEFORE} bar.sync 2; {AFTER}"
    body = ONE.body.replace(ONE.steps[0], "").replace(f"{WAIT_FULL} {SYNC}", f"{WAIT_FULL} {copy}")
    assert np.array_equal(ONE.product(body), ONE.expected)
    for fence in (f"{BEFORE} bar.sync 2;", f"bar.sync 2; {AFTER}"):
        assert_fault(body, fence, "bar.sync 2;", "column 256 is read", **ONE.options)


def test_a_commit_covers_only_its_own_thread():
    other = f"mid: bar.warp.sync -1; setp.eq.u32 p, tid, 1; @p {ONE.commit}"
    body = ONE.body.replace("@p bra read;", "@p bra mid;").replace(ONE.commit, other)
    assert np.array_equal(ONE.product(body.replace("p, tid, 1;", "p, tid, 0;")), ONE.expected)
    with pytest.raises(EmulationError, match="lane 1 issues this, but lane 0"):
        ONE.product(body)


def test_scales_written_by_st_need_four_equal_copies_and_wait_st():
    store = f"""and.b32 r1, tid, 96; shl.b32 r1, r1, 16; add.u32 r1, r1, r0;
    and.b32 r3, tid, 31; shl.b32 r3, r3, 4;
    ld.shared.v4.b32 {vector(8, 4)}, [r3+{SFA}];
    tcgen05.st.sync.aligned.32x32b.x4.b32 [r1+256], {vector(8, 4)};
    tcgen05.wait::st.sync.aligned; {BEFORE} bar.sync 2; {AFTER}"""
    body = ONE.body.replace(ONE.steps[0], "").replace(f"{WAIT_FULL} {SYNC}", f"{WAIT_FULL} {store}")
    assert np.array_equal(ONE.product(body), ONE.expected)
    for old, new, message in [
        ("r3, tid, 31", "r3, tid, 63", "A's scales for row 0 are unequal: see lane 32"),
        ("tcgen05.st.sync", "@q tcgen05.st.sync", "unequal"),
        ("tcgen05.wait::st.sync.aligned;", "", "awaited by tcgen05.wait::st"),
    ]:
        assert_fault(body, old, new, message, **ONE.options)


ALLOCATE = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [0], {0}; ld.shared.b32 r150, [0];"
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 r150, {0};"


def test_the_seed_moves_an_allocation():
    body = (ALLOCATE + "st.global.b32 [mine], r150;" + FREE).format(128)
    assert {run(body, target="sm_100a", seed=seed)[0] for seed in range(24)} == {0, 128, 256, 384}


@pytest.mark.parametrize("repeats", [1, 2, 16])
def test_16x256b_is_the_layout_of_an_mma_accumulator(repeats):
    columns, count = 8 * repeats, 4 * repeats
    cells = np.arange(32 * columns, dtype=np.uint32).reshape(32, columns)
    body = f"""{ALLOCATE.format(128)}
    tcgen05.st.sync.aligned.32x32b.x{columns}.b32 [r150], {vector(0, columns)}; tcgen05.wait::st.sync.aligned;
    tcgen05.ld.sync.aligned.16x256b.x{repeats}.b32 {vector(0, count)}, [r150+0x100000];
    {WAIT_LOAD} {FREE.format(128)}"""
    found = run_on_registers(body, cells.T, range(count), target="sm_100a")
    # Rows as (half, quad) and columns as (repeat, thread, pair); registers as (repeat, half, pair).
    expected = cells[16:].reshape(2, 8, repeats, 4, 2).transpose(2, 0, 4, 1, 3).reshape(count, 32)
    assert np.array_equal(found, expected)
