"""What only the emulator can show with no GPU: planted faults, many schedules, and the quantizer kernels."""

import re

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4.cuda_kernels import planner, specs
from nvfp4.reference.emulator import EmulationError
from tests.support import RECIPES, assert_bits, needs_toolchain, random_pair, random_x

pytestmark = needs_toolchain

TILE = planner.TILES[2]


@pytest.fixture
def check(rng, monkeypatch):
    """Runs a call whose ring wraps and whose K is split, after `edit` has changed the kernel's PTX."""
    k = 2 * (TILE.stages + 2) * TILE.stage_k
    x, w = random_x(rng, 20, k), nvfp4.pack(*random_pair(rng, 16, k), backend="sm90", emulate=True)
    monkeypatch.setattr(planner, "choose_schedule", lambda *args: planner.make_schedule(*args[:2], TILE, 2))
    original = w._device.ptx

    def run(edit=lambda ptx: ptx, seed=0):
        w._device.seed = seed
        w._device.ptx = lambda spec: edit(original(spec)) if "swiglu" in spec.name else original(spec)
        return nvfp4.verify(x, w, out_dtype="float32")

    return run


def replacing(pattern, replacement):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count
        return edited

    return edit


@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_gives_the_oracle_s_bits(check, seed):
    report = check(seed=seed)
    assert report.ok and "on sm90 (emulated)" in str(report)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"@p mbarrier\.arrive[^;]*;", "", "deadlock"),
        (
            r"wait_group\.sync\.aligned 1",
            "wait_group.sync.aligned 2",
            "before its wgmma was awaited|no barrier since",
        ),
        (r"wgmma\.wait_group\.sync\.aligned 0;", "", "before its wgmma was awaited"),
        (r"wgmma\.fence\.sync\.aligned;", "", "no wgmma.fence"),
        (r"retry: [^}]*", "", "before its copy was awaited|uninitialised|arrivals"),
        (r"bar\.sync 1, [^;]*;", "", "overwritten"),
        (r"fence\.release\.sync_restrict[^;]*;", "", "no barrier since"),
    ],
)
def test_a_dropped_wait_or_fence_is_reported(check, pattern, replacement, message):
    with pytest.raises(EmulationError, match=message):
        check(replacing(pattern, replacement))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"(add\.u32 low, %r\d+), 2;", r"\1, 0;"),  # x does not advance along K
        (r"mov\.b32 high, 1073741888", "mov.b32 high, 1073741824"),  # the descriptor's stride is 0
        (r"both, \{hi, hi\}", "both, {lo, lo}"),  # up takes gate's scales
    ],
)
def test_a_wrong_address_changes_the_bits(check, pattern, replacement):
    assert not check(replacing(pattern, replacement))


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    list(zip(RECIPES, ["bfloat16", "float16", "float32", "float64", "bfloat16"], strict=True)),
)
def test_the_quantizer_kernels_give_the_oracle_s_bytes(rng, recipe, dtype):
    from nvfp4._memory import HostMemory
    from nvfp4.cuda_kernels import launch
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedH100

    x = np.ldexp(rng.standard_normal((300, 16)), rng.integers(-22, 4, (300, 1))).astype(dtype)
    x[3], x[4, 5], x[5, 6], x[6, 7] = 0, np.nan, -np.inf, -0.0
    expected, memory = (
        reference.quantize(x, recipe=recipe, check_finite=False),
        HostMemory(EmulatedH100(), None),
    )
    codes, scales, found = (
        memory.empty((300, 8), "uint8"),
        memory.empty((300, 1), "uint8"),
        memory.empty((), "float32"),
    )
    values, maxima = memory.stage(x, "x"), memory.scratch(8)
    launch.amax(memory.queue, dtype, values, 300, maxima)
    outputs = memory.pointer(codes), memory.pointer(scales)
    arguments = specs.QuantizeArguments(
        values, *outputs, 300, maxima, 0, specs.FROM_AMAX, memory.pointer(found)
    )
    launch.quantize(memory.queue, dtype, recipe, arguments)
    assert_bits(memory.download(found), expected.global_scale)
    assert_bits(memory.download(scales), expected.scales)
    assert_bits(memory.download(codes), expected.codes)

    back, scale = memory.empty((300, 16), "float32"), specs.Scalar(memory.pointer(found), 0)
    launch.dequantize(
        memory.queue, "float32", outputs, x.size, scale, expected.global_kind, memory.pointer(back)
    )
    assert_bits(memory.download(back), reference.dequantize(expected))


def test_emulation_needs_a_named_backend_and_no_device(rng):
    pair = random_pair(rng, 2, 16)
    with pytest.raises(ValueError, match="pass backend='sm90'"):
        nvfp4.pack(*pair, emulate=True)
    with pytest.raises(ValueError, match="runs on the CPU"):
        nvfp4.pack(*pair, backend="sm90", device=0, emulate=True)
