"""With `strict=False`, what cards tolerate is a warning, and what they do not is still an error."""

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError, EmulationWarning
from tests.reference.emulator.snippets import run
from tests.reference.emulator.test_faults import CLUSTER, COPY, EXCHANGE, MULTIPLY, SHAPES
from tests.reference.emulator.test_tcgen05 import (
    AFTER,
    ALLOCATE,
    BEFORE,
    FREE,
    MMA_0,
    ONE,
    SYNC,
    TWO,
    WAIT_DONE,
    WAIT_FULL,
    WAIT_LOAD,
    B,
    Case,
    tile,
)

pytestmark = pytest.mark.filterwarnings("error::nvfp4.reference.emulator.EmulationWarning")

LATE_INIT = """fence.mbarrier_init.release.cluster; @first mbarrier.init.shared.b64 [8], 1;
barrier.cluster.arrive.relaxed; barrier.cluster.wait;
setp.eq.u32 p, tid, 32; @p mbarrier.arrive.shared.b64 _, [8];
mbarrier.try_wait.parity.shared.b64 p, [8], 0; st.global.b32 [mine], 32;"""
REPEATED = "st.shared.b32 [0], 32; bar.sync 0; ld.shared.b32 r0, [0]; st.global.b32 [mine], r0;"


def only_warning(call):
    with pytest.warns(EmulationWarning) as caught:
        result = call()
    (warning,) = caught
    return result, str(warning.message)


@pytest.mark.parametrize("case", [ONE, TWO], ids=["one", "pair"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({AFTER: ""}, "no tcgen05.fence::after_thread_sync"),
        ({BEFORE: ""}, "no tcgen05.fence::before_thread_sync"),
        ({WAIT_LOAD: ""}, "awaited by tcgen05.wait::ld"),
        ({"r0+260": "r0+256", "r0+280": "r0+272"}, "does not order a cp after an mma"),
        ({"and.b32 r1, tid, 96;": "mov.b32 r1, 0;"}, "its address leaves out lane"),
    ],
    ids=["after", "before", "wait", "scales", "lanes"],
)
def test_a_breach_in_tensor_memory_warns_once_and_keeps_the_bits(case, changes, expected):
    body = case.body
    for old, new in changes.items():
        body = body.replace(old, new)
    for seed in range(3):
        product, message = only_warning(lambda: case.product(body, strict=False, seed=seed))  # noqa: B023
        assert np.array_equal(product, case.expected)
        assert expected in message and ", line " in message


def test_a_tile_may_start_off_its_swizzle_s_period():
    """B moves up by 128 bytes. The swizzle follows the address, so each row takes that of the next."""
    case = Case()
    moved, _ = tile(np.pad(case.b.packed, ((1, 0), (0, 0))), 128)
    case.words[B:][: len(moved)] = moved
    body = case.body
    for descriptor in tile(case.b.packed, 128)[1]:
        body = body.replace(f"{descriptor + B // 16:#x}", f"{descriptor + (B + 128) // 16:#x}")
    product, message = only_warning(lambda: case.product(body, strict=False))
    assert np.array_equal(product, case.expected) and "not in the first row of a swizzle" in message


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        (MULTIPLY.replace("fence.proxy.async;", ""), {"threads": 128}, "no fence.proxy.async after (warp"),
        (MULTIPLY.replace("wgmma.fence.sync.aligned;", ""), {"threads": 128}, "no wgmma.fence"),
        (f"@first st.shared.b32 [128], 0; {COPY}", {"threads": 64}, "no fence.proxy.async"),
        (f"@first mbarrier.init.shared.b64 [1024], 9; {COPY}", {"threads": 64}, "initialised once"),
        (COPY.replace("p, [1024], 0", "p, [1024], 2"), {"threads": 64}, "a parity is 0 or 1"),
        (LATE_INIT, {"threads": 64, "cluster": 2}, "no fence after this mbarrier's initialisation"),
        (REPEATED, {"threads": 64}, "with the same value"),
    ],
)
def test_a_breach_in_shared_memory_warns_once(body, options, expected):
    words, message = only_warning(lambda: run(body, strict=False, **options))
    assert words[0] == (33 if "wgmma" in body else 32) and expected in message
    with pytest.raises(EmulationError):
        run(body, **options)


def test_a_warning_lists_the_other_lines_of_its_kind():
    again = "\nbar.sync 0;\nst.shared.b32 [4], 1;\nbar.sync 0;\nst.shared.b32 [8], 1;"
    _, message = only_warning(lambda: run(REPEATED + again, threads=64, strict=False))
    assert "line 10, `st.shared.b32 [0], 32`" in message and message.endswith("likewise at lines 12, 14")


def test_a_correct_kernel_gives_no_warning():
    assert np.array_equal(TWO.product(strict=False), TWO.expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (WAIT_DONE, "bar.sync 0;", "read before the tcgen05.mma"),
        (WAIT_FULL, "", "before its copy was awaited|uninitialised"),
        (SYNC + " " + ONE.dealloc, ONE.dealloc, "freed|outside an allocation"),
        (ONE.commit, f"{ONE.commit} st.shared.b32 [{B}], 0;", "overwritten before the tcgen05 operation"),
        (MMA_0, MMA_0.replace("[r0],", "[r0+512],"), "outside an allocation"),
        (ONE.commit, "", "deadlock"),
        ("and.b32 r1, tid, 96;", "mov.b32 r1, 32;", "outside its tensor-memory lanes"),
    ],
    ids=lambda text: text[:24],
)
def test_real_faults_are_errors_in_a_kernel_with_no_fences(old, new, message):
    body = ONE.body.replace(BEFORE, "").replace(AFTER, "").replace(WAIT_LOAD, "")
    assert old in body
    for seed in range(4):
        with pytest.raises(EmulationError, match=message):
            ONE.product(body.replace(old, new), strict=False, seed=seed)


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        (EXCHANGE, "bar.sync 1;", ""),
        (CLUSTER, "fence.acq_rel.cluster;", ""),
        (REPEATED, "[0], 32", "[0], tid"),
        (LATE_INIT, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", ""),
    ],
    ids=["exchange", "cluster", "values", "mbarrier"],
)
def test_real_races_in_shared_memory_are_errors(body, old, new):
    for seed in range(4):
        with pytest.raises(EmulationError, match=r"no barrier|uninitialised"):
            run(body.replace(old, new), strict=False, seed=seed, **SHAPES.get(body, {"threads": 64}))


def test_tensor_memory_starts_at_column_0():
    body = (ALLOCATE + "st.global.b32 [mine], r150;" + FREE).format(128)
    assert {run(body, target="sm_100a", seed=seed, strict=False)[0] for seed in range(8)} == {0}
