"""Every kernel assembles with no GPU. The build itself refuses spills and serialised wgmma."""

import itertools
import re
from dataclasses import replace

import pytest

from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.families import FAMILIES, gemm_spec
from nvfp4.cuda_kernels.host.layouts.slabs import FRAGMENTS, TENSOR_SLABS, WARP_SLABS
from nvfp4.cuda_kernels.host.specs import Epilogue
from nvfp4.cuda_kernels.host.tiles.sm90 import SHORT_TILES
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.toolchain import disassemble
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.operations import OPERATIONS
from tests.cuda_kernels.rigs import TILES
from tests.support import DTYPES, RECIPES, needs_toolchain

pytestmark = needs_toolchain

# The most that a block may have, in KB, from the CUDA programming guide's table of compute capabilities.
SHARED_KB = {
    "sm_80": 163,
    "sm_89": 99,
    "sm_90a": 227,
    "sm_100a": 227,
    "sm_103a": 227,
    "sm_110a": 227,
    "sm_120a": 99,
    "sm_121a": 99,
}
OPS = ["gemm", "gate_up", "gate_up_swiglu"]
EPILOGUES = [
    Epilogue(OPERATIONS[op], *choice)
    for op, *choice in itertools.product(OPS, DTYPES, [True, False], [True, False])
]
PRODUCTS = {  # in machine code, and how many there are in one stage
    "sm80": (r"HMMA\.16816\.F32", lambda tile: tile.stage_k // 16 * tile.strips * tile.tokens // 8),
    "sm90": (r"HGMMA\.64x\d+x16\.F32", lambda tile: tile.stage_k // 16 * tile.strips),
    "sm100": (r"UTCOMMA(\.2CTA)?\.(4X|BLOCK16)", lambda tile: tile.chunks),
    "sm120": (r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X", lambda tile: tile.chunks * tile.tokens // 4),
}
OTHER_KINDS = {
    ("sm100", "mxf4"): r"UTCOMMA(\.2CTA)?(\.2X|\.BLOCK32)? ",
    ("sm100", "mxf8f6f4"): "UTCQMMA",
    ("sm100", "f8f6f4"): "UTCQMMA",
    ("sm120", "mxf4"): r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.E8",
    ("sm120", "mxf8f6f4"): r"QMMA\.SF\.16832\.F32\.E2M1\.E4M3\.E8",
    ("sm120", "f8f6f4"): r"QMMA\.16832\.F32\.E2M1\.E(2M1|4M3)",
}


def own_layout(target):
    return next(
        (b.layout for b in BACKENDS.values() if b.layout.block_scaled and target in b.targets), FRAGMENTS
    )


def x_dtypes(tile):
    return ["nvfp4"] if tile.family in ("sm100", "sm120") else ["bfloat16", "float16"]


def check(spec, target):
    binary = compile_kernel(spec, target)
    assert f".target {target}" in binary.ptx
    assert spec.shared_bytes <= 1024 * SHARED_KB[target]
    # Anything approximate, fused by the compiler or atomic would make bits unpredictable.
    for forbidden in (".approx", ".ftz", "mul.f32", "add.f32", "atom.", "red.", ".f64"):
        assert forbidden not in binary.ptx.replace(".pred", "").replace("shared.", "")
    machine_code, (product, count) = (
        disassemble(binary.cubin),
        PRODUCTS["sm80" if spec.tile.even_rows else spec.tile.family],
    )
    if FAMILIES[spec.tile.family].block_scaled:
        product = OTHER_KINDS.get((spec.tile.family, spec.mma_kind), product)
    assert len(re.findall(product, machine_code)) == count(spec.tile) * getattr(spec.tile, "steps", 1)
    assert "syscall" not in machine_code  # the software path of some bulk copies


def on_each_target(kernel):
    return [
        pytest.param(tile, target, id=f"{kernel}-{tile}-{target}")
        for tile in TILES[kernel]
        for target in BACKENDS[kernel].targets
    ]


@pytest.mark.parametrize(("tile", "target"), [case for kernel in TILES for case in on_each_target(kernel)])
def test_every_tile_on_each_of_its_targets(tile, target):
    """A backend's first target has the kernel that other tests run. The rest take turns at the variants."""
    turn = BACKENDS[tile.family].targets.index(target) * (1 + TILES[tile.family].index(tile))
    epilogue = (
        EPILOGUES[7 * turn % len(EPILOGUES)] if turn else Epilogue(OPERATIONS["gate_up_swiglu"], "float32")
    )
    x_dtype = x_dtypes(tile)[turn % len(x_dtypes(tile))]
    check(gemm_spec(tile, x_dtype, epilogue, own_layout(target)), target)


@pytest.mark.parametrize("target", [target for target in SHARED_KB if own_layout(target).block_scaled])
def test_the_fallback_builds_for_blackwell(target):
    tile = TILES["sm80"][-1 - list(SHARED_KB).index(target) % 3]
    check(gemm_spec(tile, "bfloat16", Epilogue(OPERATIONS["gate_up_swiglu"], "bfloat16")), target)


@pytest.mark.slow
@pytest.mark.parametrize("tile", sum(TILES.values(), ()), ids=lambda tile: f"{tile.family}-{tile}")
def test_every_variant(tile):
    """A variant takes the next of its kernel's targets."""
    targets = itertools.cycle(BACKENDS[tile.family].targets)
    for x_dtype, epilogue in itertools.product(x_dtypes(tile), EPILOGUES):
        if epilogue.aligned or tile.strips == 2:
            target = next(targets)
            check(gemm_spec(tile, x_dtype, epilogue, own_layout(target)), target)


@pytest.mark.slow
@pytest.mark.parametrize("tile", SHORT_TILES, ids=str)
def test_short_tiles_take_turns_at_the_variants(tile):
    """Each has fewer sums than a tile that is built in every variant."""
    variants = [v for v in itertools.product(x_dtypes(tile), EPILOGUES) if v[1].aligned or tile.strips == 2]
    for x_dtype, epilogue in variants[SHORT_TILES.index(tile) % 7 :: 7]:
        check(gemm_spec(tile, x_dtype, epilogue), "sm_90a")


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile", sum(TILES.values(), ()) + SHORT_TILES, ids=lambda tile: f"{tile.family}-{tile}"
)
def test_every_tile_with_experts_and_nvfp4_results(tile):
    """With a bias and gating, which need the most registers."""
    choices = zip(
        itertools.product(OPS, ["float32", "nvfp4"]),
        itertools.cycle(BACKENDS[tile.family].targets),
        itertools.cycle(RECIPES),
    )
    for (op, dtype), target, recipe in choices:
        layout, quantizes = own_layout(target), dtype == "nvfp4"
        if quantizes and not tile.takes_any_epilogue:
            continue  # the next test has those that it takes
        epilogue = Epilogue(
            OPERATIONS[op],
            dtype,
            False,
            quantizes or tile.strips == 1,
            recipe * quantizes,
            quantizes and layout.block_scaled,
        )
        check(gemm_spec(tile, x_dtypes(tile)[-1], epilogue, layout, tile.takes_experts), target)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [t for t in sum(TILES.values(), ()) if not t.takes_any_epilogue], ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp4", "nf4"])
def test_the_tile_with_no_spare_registers_in_more_variants(tile, format):
    if format == "nvfp4":
        epilogues = [Epilogue(OPERATIONS["gate_up_swiglu"], "nvfp4", recipe=recipe) for recipe in RECIPES]
    else:
        choices = itertools.product(zip(OPS, reversed(DTYPES), strict=True), (True, False))
        epilogues = [Epilogue(OPERATIONS[op], dtype, plain, plain) for (op, dtype), plain in choices]
    for epilogue, x_dtype in itertools.product(epilogues, x_dtypes(tile)):
        check(gemm_spec(tile, x_dtype, epilogue, FRAGMENTS.holding(format)), "sm_90a")


def with_other_formats():
    for kernel, format in itertools.product(TILES, ["mxfp4", "fp4", "nf4"]):
        block_scaled = BACKENDS[kernel].layout.block_scaled
        for x_dtype in (
            FORMATS[format].x_formats if block_scaled else ["float16" if format == "nf4" else "bfloat16"]
        ):
            for turn, tile in enumerate(FAMILIES[kernel].tiles_for(x_dtype)):
                if tile.takes(format) and tile.takes_any_epilogue:
                    yield pytest.param(tile, format, x_dtype, turn, id=f"{kernel}-{tile}-{format}-{x_dtype}")


@pytest.mark.slow
@pytest.mark.parametrize(("tile", "format", "x_dtype", "turn"), list(with_other_formats()))
def test_every_tile_with_other_formats(tile, format, x_dtype, turn):
    """With experts, a bias and two NVFP4 results, which need the most registers."""
    targets = BACKENDS[tile.family].targets
    target = targets[(turn + len(format)) % len(targets)]
    layout = own_layout(target).holding(format)
    epilogue = Epilogue(OPERATIONS["gate_up"], "nvfp4", False, True, "modelopt", layout.block_scaled)
    check(gemm_spec(tile, x_dtype, epilogue, layout, tile.takes_experts), target)


@pytest.mark.parametrize("kernel", ["sm100", "sm120"])
@pytest.mark.parametrize(
    ("format", "x_format"), [(f, x) for f in ("mxfp4", "fp4") for x in FORMATS[f].x_formats]
)
def test_blackwell_multiplies_the_other_formats_natively(kernel, format, x_format):
    layout, epilogue = (
        BACKENDS[kernel].layout.holding(format),
        Epilogue(OPERATIONS["gate_up_swiglu"], "float32"),
    )
    check(
        gemm_spec(FAMILIES[kernel].tiles_for(x_format)[0], x_format, epilogue, layout),
        BACKENDS[kernel].targets[0],
    )


@pytest.mark.parametrize("target", SHARED_KB)
def test_the_small_kernels_build_for_any_target(target):
    index, layout = list(SHARED_KB).index(target), own_layout(target)
    dtype = [*DTYPES, "float64"][index % 4]
    quantizer = specs.Quantize(dtype, RECIPES[index % 5], layout.block_scaled)
    for spec in (
        specs.Amax(dtype, index % 2 == 0),
        [specs.Sort(4 + index // 4 * 4), specs.Gather(16), specs.Combine("bfloat16", dtype, 8)][index % 3],
        quantizer,
        replace(quantizer, grouped=True),
        specs.Dequantize(DTYPES[index % 3], index % 2 == 0),
        specs.Narrow(["float32", "float64"][index % 2]),
        *(specs.Repack(direction, layout) for direction in ("pack", "unpack")),
        *([specs.Arrange(layout, index % 2 == 0)] if layout in (TENSOR_SLABS, WARP_SLABS) else []),
    ):
        binary = compile_kernel(spec, target)
        assert f".target {target}" in binary.ptx and binary.cubin.startswith(b"\x7fELF")
        assert (".f64" in binary.ptx) == ("float64" in spec.name)  # Numba mixes int64 and uint64 in floats
    conversions = re.findall(
        r"F2FP\.SATFINITE\.(E2M1|E4M3)", disassemble(compile_kernel(quantizer, target).cubin)
    )
    assert sorted(conversions) == (["E2M1"] * 8 + ["E4M3"] if layout.block_scaled else [])
