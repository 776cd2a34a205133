"""What only the emulator can show with no GPU: planted faults, many schedules, and cards that we lack."""

import re

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4._backends.select import BACKENDS
from nvfp4._core.interop import Origin
from nvfp4.cuda_kernels.host.families import SM80, SM90, SM100, SM100_F16, SM120
from nvfp4.cuda_kernels.host.tiles.sm100 import Sm100Tile
from nvfp4.cuda_kernels.host.tiles.sm120 import Sm120Tile
from nvfp4.reference.emulator import EmulationError
from nvfp4.reference.quantization import check_request
from tests.cuda_kernels.rigs import SMALL_TILES, Rig
from tests.support import (
    EMULATED,
    OTHER_RECIPES,
    RECIPES,
    assert_bits,
    assert_same_tensor,
    awkward_values,
    random_pair,
    random_x,
    run_and_compare,
    values_at_ties,
)

pytestmark = EMULATED

# A backend, a tile, the split, and a shape in which its ring wraps.
CALLS = {
    "sm80": ("sm80", SM80.tile("16x32x128"), 2, (9, 16, 1024)),
    "sm90": ("sm90", SM90.tile("32x128x128"), 2, (20, 16, 2048)),
    "sm90 pair": ("sm90", SM90.tile("192x512x64"), 1, (100, 130, 448)),
    "sm90 streaming": ("sm90", SM90.tile("16x160x128"), 1, (9, 80, 1152)),
    "sm120": ("sm120", SM120.tile("32x128x128"), 2, (20, 16, 1280)),
    "sm100": ("sm100", SM100.tile("16x128x256"), 2, (9, 16, 3072)),
    "sm100 pair": ("sm100", SM100.tile("256x256x256"), 1, (140, 260, 512)),
    "sm100_f16": ("sm100", SM100_F16.tile("64x128x128"), 2, (9, 16, 2560)),
    "sm100_f16 pair": ("sm100", SM100_F16.tile("256x256x128"), 1, (140, 260, 384)),
}


def call(name, edit=lambda ptx: ptx, seed=0, tile=None):
    """Returns the call's report, after `edit` has changed the kernel's PTX."""
    backend, usual_tile, split_k, (m, n, k) = CALLS[name]
    rig, rng = Rig(backend, tile or usual_tile, seed=seed), np.random.default_rng(0)
    w = rig.pack(random_pair(rng, n, k))
    original = w._device.ptx
    w._device.ptx = lambda spec: edit(original(spec)) if "swiglu" in spec.name else original(spec)
    return nvfp4.verify(random_x(rng, m, k, rig.x_dtypes[0]), w, split_k=split_k, out_dtype="float32")


def replacing(pattern, replacement):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count
        return edited

    return edit


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 10))]
)
def test_any_schedule_gives_the_oracle_s_bits(name, seed):
    report = call(name, seed=seed)
    assert report.ok and f"on {CALLS[name][0]} (emulated)" in str(report)


EARLY = "awaited|no barrier since|uninitialised|arrivals"


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "message"),
    [
        ("sm80", r"cp\.async\.wait_group 1;", "cp.async.wait_group 2;", "awaited"),
        ("sm80", r"bar\.sync %r\d+, %r\d+;", "", EARLY),
        ("sm80", r"bar\.sync 0;", "", EARLY),
        ("sm90", r"@p mbarrier\.arrive[^;]*;", "", "deadlock"),
        ("sm90", r"wait_group\.sync\.aligned 1", "wait_group.sync.aligned 2", "awaited|no barrier since"),
        ("sm90", r"wgmma\.wait_group\.sync\.aligned 0;", "", "before its wgmma was awaited"),
        ("sm90", r"wgmma\.fence\.sync\.aligned;", "", "no wgmma.fence"),
        ("sm90", r"retry: [^}]*", "", EARLY),
        ("sm90", r"bar\.sync 1, [^;]*;", "", "overwritten|wrote it .*wgmma"),  # whichever comes second
        ("sm90", r"fence\.release\.sync_restrict[^;]*;", "", "no barrier since"),
        ("sm90 pair", r"both, 3", "both, 1", "deadlock"),
        ("sm90 pair", r"and\.b32 a, a, 1;", "and.b32 a, a, 0;", f"deadlock|overwritten|{EARLY}"),
        ("sm90 streaming", r"retry: [^}]*", "", EARLY),
        ("sm120", r"retry: [^}]*", "", EARLY),
        ("sm120", r"@p mbarrier\.arrive[^;]*;", "", "deadlock"),
        ("sm100", r"retry: [^}]*", "", EARLY),
        ("sm100", r"tcgen05\.wait::ld[^;]*;", "", "awaited|wait::ld"),
        ("sm100", r"tcgen05\.fence::after_thread_sync;", "", "fence"),
        ("sm100", r"tcgen05\.dealloc[^;]*;", "", "leak|allocat"),
        ("sm100", r"at, (%r\d+), 1048576", r"at, \1, 2097152", "outside its tensor-memory lanes"),
        ("sm100", r"mov\.b32 (\w+_high), 16400", r"mov.b32 \1, 16", "descriptor"),  # Hopper's, without bit 46
        ("sm100", r"mov\.b32 shape, (\d+)", lambda m: f"mov.b32 shape, {int(m[1]) | 4 << 7}", "descriptor"),
        (
            "sm100",
            r"cp\.async\.mbarrier\.arrive\S+ ([^;]*);",
            r"mbarrier.arrive.shared.b64 _, \1;",
            "awaited",
        ),
        ("sm100_f16", r"tcgen05\.wait::st[^;]*;", "", "wait::st"),
        ("sm100_f16", r"tcgen05\.fence::after_thread_sync;", "", "fence"),
        ("sm100_f16", r"retry: [^}]*", "", EARLY),
        ("sm100_f16 pair", r"both, 3", "both, 1", "deadlock"),
        ("sm100 pair", r"both, 3", "both, 1", "deadlock"),
        ("sm100 pair", r"tcgen05\.fence::before_thread_sync;", "", "fence"),
    ],
)
def test_a_dropped_wait_or_an_illegal_operand_is_reported(name, pattern, replacement, message):
    with pytest.raises(EmulationError, match=message):
        call(name, replacing(pattern, replacement))


def swap_nibbles(r):
    return f"shl.b32 t, {r}, 4; shr.u32 {r}, {r}, 4; lop3.b32 {r}, {r}, t, 0x0F0F0F0F, 0xE4;"


def stuck_scales(ptx):
    """Every chunk's product reads the scale columns of its stage's first."""
    first = re.search(r"shape, (\[%r\d+\], \[%r\d+\])", ptx)[1]
    return replacing(r"shape, \[%r\d+\], \[%r\d+\]", f"shape, {first}")(ptx)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        pytest.param("sm80", replacing(r"\{hi, hi\}", "{lo, lo}"), id="sm80: up takes gate's scales"),
        pytest.param("sm80", replacing(r"\{b2, b3\}, \{", "{b0, b1}, {"), id="sm80: tokens repeat"),
        pytest.param(
            "sm90", replacing(r"(add\.u32 low, %r\d+), 2;", r"\1, 0;"), id="sm90: x does not advance"
        ),
        pytest.param("sm90", replacing("high, 1073741888", "high, 1073741824"), id="sm90: a stride of 0"),
        pytest.param("sm120", replacing(r"\{0, 1\}", "{0, 0}"), id="sm120: a wrong thread selector"),
        pytest.param(
            "sm120",
            replacing(
                r"(ldmatrix[^;]*\{b0[^;]*;)",
                r"\1 {.reg .b32 t; " + swap_nibbles("b0") + swap_nibbles("b1") + "}",
            ),
            id="sm120: swapped nibbles",
        ),
        pytest.param("sm100", stuck_scales, id="sm100: scales do not advance"),
        pytest.param(
            "sm100", replacing(r"(a_low, %r\d+), 524288", r"\1, 0"), id="sm100: a leading offset of 0"
        ),
    ],
)
def test_a_wrong_address_changes_the_bits(name, edit):
    assert not call(name, edit)


class SquareSm100(Sm100Tile):
    """It takes x to have as many scales as a CTA's weights."""

    x_scale_bytes = 128 * 4


class SquareSm120(Sm120Tile):
    x_scale_bytes = 32 * 4


@pytest.mark.parametrize(
    ("name", "tile"),
    [
        ("sm100 pair", SquareSm100(**vars(SM100.tile("256x256x256")))),
        ("sm120", SquareSm120(**vars(SM120.tile("64x128x128")))),
    ],
    ids=["sm100", "sm120"],
)
def test_a_tile_s_scale_size_taken_from_its_other_side_is_caught(name, tile):
    with pytest.raises(EmulationError, match=r"out of bounds|uninitialised|overwritten before its copy"):
        call(name, tile=tile)


@pytest.mark.parametrize(
    ("backend", "target"),
    [
        ("sm80", "sm_80"),
        ("sm80", "sm_89"),
        ("sm80", "sm_120a"),
        ("sm100", "sm_103a"),
        ("sm100", "sm_110a"),
        ("sm120", "sm_121a"),
    ],
)
def test_the_other_cards_of_a_backend(rng, backend, target):
    assert target in BACKENDS[backend].targets
    rig, x, pair = (
        Rig(backend, SMALL_TILES[backend], target=target),
        random_x(rng, 5, 336, "nvfp4"),
        random_pair(rng, 24, 336),
    )
    adder = "blackwell" if backend != "sm80" else "ampere" if target in ("sm_80", "sm_89") else "hopper"
    got = run_and_compare("gate_up_swiglu", x, pair, rig)
    assert_bits(got, reference.gate_up_swiglu(x, *pair, summation=adder))


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    list(zip(RECIPES, ["bfloat16", "float16", "float32", "float64", "bfloat16"], strict=True)),
)
def test_the_quantizer_kernels_give_the_oracle_s_bytes(rng, target, recipe, dtype):
    from nvfp4._backends.gpu.memory import HostMemory
    from nvfp4._backends.gpu.quantize import decode, quantize_in
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    x = np.ldexp(rng.standard_normal((300, 16)), rng.integers(-22, 4, (300, 1))).astype(dtype)
    x[3], x[4, 5], x[5, 6], x[6, 7] = 0, np.nan, -np.inf, -0.0
    x[7] = np.append(np.arange(-7, 8) * 0.75, 6)
    memory = HostMemory(EmulatedGpu(target), None)
    for scale in (None, 1.0, 1e-38, 3e37):
        expected = reference.quantize(x, recipe=recipe, global_scale=scale, check_finite=False)
        request = check_request(x, "nvfp4", recipe, None, scale, "multiply")
        assert_same_tensor(
            quantize_in(memory, x, Origin("numpy"), request, False, target != "sm_90a"), expected
        )

    back, q = memory.empty(x.shape, "float32"), reference.quantize(x, recipe=recipe, check_finite=False)
    decode(memory, q, "float32", memory.pointer(back))
    assert_bits(memory.download(back), reference.dequantize(q))


@pytest.mark.parametrize(
    ("recipe", "dtype", "target"),
    [
        ("compressed_tensors", "bfloat16", "sm_90a"),
        pytest.param("modelopt", "float32", "sm_80", marks=pytest.mark.slow),
        pytest.param("torchao", "float16", "sm_100a", marks=pytest.mark.slow),
        pytest.param("transformer_engine", "float64", "sm_120a", marks=pytest.mark.slow),
        pytest.param("vllm", "float32", "sm_89", marks=pytest.mark.slow),
    ],
)
def test_the_search_kernel_gives_the_oracle_s_bytes(rng, recipe, dtype, target):
    from nvfp4._backends.gpu.memory import HostMemory
    from nvfp4._backends.gpu.quantize import quantize_in
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    sparse = rng.integers(-12, 13, (60, 64)) * (rng.random((60, 64)) < 0.15) / 2  # Many of their scales tie.
    ordinary = np.concatenate([sparse, rng.standard_t(3, (41, 64))]).astype(dtype)
    awkward, memory = awkward_values(rng, 41, dtype), HostMemory(EmulatedGpu(target), None)
    for x, amax, scale in (
        *((ordinary, *given) for given in ((None, None), (2.0, None), (None, 1.0))),
        *((awkward, None, scale) for scale in (None, 1.0, 1e-38, 3e37)),
    ):
        options = {"recipe": recipe, "amax": amax, "global_scale": scale, "check_finite": False}
        request = check_request(x, "nvfp4", recipe, amax, scale, "multiply")._replace(method="search")
        found = quantize_in(memory, x, Origin("numpy"), request, False, False)
        assert_same_tensor(found, reference.quantize(x, method="search", **options))


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_division_by_a_reciprocal_gives_the_codes_of_true_division(rng, target):
    """Beside every tie, and where quotients vanish, with divisors from all of float32's range."""
    from nvfp4._backends.gpu.memory import HostMemory
    from nvfp4._backends.gpu.quantize import quantize_in
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    x, options = values_at_ties(rng, 96)
    request = check_request(x, "nvfp4", None, None, options["global_scale"], "multiply", np.arange(96) + 1)
    got = quantize_in(
        HostMemory(EmulatedGpu(target), None), x, Origin("numpy"), request, False, "10" in target
    )
    assert_same_tensor(got, reference.quantize(x, **options))


@pytest.mark.parametrize(("format", "recipe"), OTHER_RECIPES)
def test_the_other_quantizer_kernels_give_the_oracle_s_bytes(rng, format, recipe):
    from nvfp4._backends.gpu.memory import HostMemory
    from nvfp4._backends.gpu.quantize import decode, quantize_in
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    hardware_cvt = recipe == "rceil" or format == "fp8"
    x = awkward_values(rng, 41, "float32")[:, : 61 if format == "nf4" else 64]
    memory = HostMemory(EmulatedGpu("sm_100a" if hardware_cvt else "sm_90a"), None)
    scale = 1.0 if format in ("fp4", "fp8") else None
    q = reference.quantize(x, format, recipe=recipe, global_scale=scale, check_finite=False)
    request = check_request(x, format, recipe, None, scale, "multiply")
    assert_same_tensor(quantize_in(memory, x, Origin("numpy"), request, False, hardware_cvt), q)
    back = memory.empty(x.shape, "bfloat16")
    decode(memory, q, "bfloat16", memory.pointer(back))
    assert_bits(memory.download(back), reference.dequantize(q, "bfloat16"))


def test_emulation_needs_a_named_backend_and_no_device(rng):
    pair = random_pair(rng, 2, 16)
    with pytest.raises(ValueError, match="pass one of 'sm80', 'sm90', 'sm100', 'sm120'"):
        nvfp4.pack(*pair, emulate=True)
    with pytest.raises(ValueError, match="runs on the CPU"):
        nvfp4.pack(*pair, backend="sm90", device=0, emulate=True)
