"""Every kernel assembles with no GPU. None may spill, and the build itself refuses serialised wgmma."""

import itertools
import re
from dataclasses import replace

import pytest

from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.families import FAMILIES, SM80, gemm_spec
from nvfp4.cuda_kernels.host.layouts.slabs import FP8_FRAGMENTS, FRAGMENTS, TENSOR_SLABS, WARP_SLABS
from nvfp4.cuda_kernels.host.specs import Epilogue
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.toolchain import disassemble
from nvfp4.reference.formats import FORMATS, WEIGHT_FORMATS
from nvfp4.reference.operations import OPERATIONS
from tests.cuda_kernels.rigs import SMALL_TILES, TILES
from tests.cuda_kernels.variants import FLOAT_X, Variant, has_one_multiply, turns_of, variants_of
from tests.pairs import all_pairs, in_turn
from tests.support import DTYPES, RECIPES, needs_toolchain

pytestmark = [needs_toolchain, pytest.mark.lengthy]

# The most that a CTA may have, in KB, from the CUDA programming guide's table of compute capabilities.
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
PRODUCTS = {  # in machine code, and how many there are in one stage
    "sm80": (r"HMMA\.16816\.F32", lambda tile: tile.stage_k // 16 * tile.strips * tile.tokens // 8),
    "sm90": (r"HGMMA\.64x\d+x16\.F32", lambda tile: tile.stage_k // 16 * tile.strips),
    "sm90_fp8": (r"QGMMA\.64x\d+x32\.F32\.E4M3\.E4M3", lambda tile: tile.stage_k // 32 * tile.strips),
    "sm100": (r"UTCOMMA(\.2CTA)?\.(4X|BLOCK16)", lambda tile: tile.chunks),
    "sm100_f16": (r"UTCHMMA(\.2CTA)? tmem", lambda tile: tile.stage_k // 16),
    "sm120": (r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X", lambda tile: tile.chunks * tile.tokens // 4),
}
PRODUCTS["sm90_pair"] = PRODUCTS["sm90"]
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


def layout_of(tile, target):
    return FP8_FRAGMENTS if tile.compute else own_layout(target)


def x_dtypes(tile, format="nvfp4"):
    if tile.compute:
        return ["fp8"]
    return FORMATS[format].x_formats if FAMILIES[tile.family].block_scaled else FLOAT_X


def check(spec, target):
    binary = compile_kernel(spec, target)
    assert f".target {target}" in binary.ptx
    assert spec.shared_bytes <= 1024 * SHARED_KB[target]
    # Anything approximate, fused by the compiler or atomic would make bits unpredictable.
    for forbidden in (".approx", ".ftz", "mul.f32", "add.f32", "atom.", "red.", ".f64"):
        assert forbidden not in binary.ptx.replace(".pred", "").replace("shared.", "")
    machine_code, (product, count) = (
        disassemble(binary.cubin),
        PRODUCTS["sm80" if spec.tile.even_rows or spec.entry == SM80.entry else spec.tile.family],
    )
    if FAMILIES[spec.tile.family].block_scaled:
        product = OTHER_KINDS.get((spec.tile.family, spec.mma_kind), product)
    assert len(re.findall(product, machine_code)) == count(spec.tile) * getattr(spec.tile, "steps", 1)
    converts = spec.layout.block_scaled and not FAMILIES[spec.tile.family].block_scaled
    assert bool(re.search(r"F2FP\.B?F16\.E2M1", machine_code)) == converts
    assert not re.search(r"\b(STL|LDL)\b", machine_code)  # A cached kernel does not warn of spills again.
    assert "syscall" not in machine_code  # the software path of some bulk copies


def check_variant(tile, variant, target):
    """Checks the kernel that a call with these choices takes on this target."""
    layout, op = layout_of(tile, target), OPERATIONS[variant.op]
    if variant.out_dtype == "nvfp4":
        recipe = in_turn(f"{tile} {variant}", RECIPES)[0]
        epilogue = Epilogue(op, "nvfp4", not variant.bias, recipe=recipe, hardware_cvt=layout.block_scaled)
    else:
        epilogue = Epilogue(op, variant.out_dtype, not variant.bias)
        epilogue = replace(epilogue, aligned=epilogue.span_columns(tile.strips) == 1 or not variant.odd_n)
    decoded = variant.x_dtype not in x_dtypes(tile, variant.format)
    x_dtype, layout = x_dtypes(tile)[0] if decoded else variant.x_dtype, layout.holding(variant.format)
    flags = variant.experts, variant.in_place, variant.one_multiply
    check(gemm_spec(tile.for_x(x_dtype), x_dtype, epilogue, layout, *flags), target)


def each_tile(tiles):
    return pytest.mark.parametrize("tile", list(tiles), ids=lambda tile: f"{tile.family}-{tile}")


EVERY_TILE = [tile for family in FAMILIES.values() for tile in family.tiles_for(None)]


def tiles_and_targets():
    """All tiles are built for the emulator's target. On each other one, all but one are in the slow tier."""
    for kernel, tiles in TILES.items():
        first, *others = BACKENDS[tiles[0].backend].targets
        for tile, target in itertools.product(tiles, [first, *others]):
            quick = target == first or tile == in_turn(target, tiles)[0]
            yield pytest.param(
                tile, target, id=f"{kernel}-{tile}-{target}", marks=[] if quick else pytest.mark.slow
            )


@pytest.mark.parametrize(("tile", "target"), list(tiles_and_targets()))
def test_every_tile_on_each_of_its_targets(tile, target):
    """The emulator's target has the kernel that other tests run. The rest take turns at the variants."""
    if target == BACKENDS[tile.backend].targets[0]:
        epilogue = Epilogue(OPERATIONS["gate_up_swiglu"], "float32")
        flags = {"x_in_place": FAMILIES[tile.family].block_scaled, "one_multiply": has_one_multiply(tile)}
        check(gemm_spec(tile, x_dtypes(tile)[0], epilogue, layout_of(tile, target), **flags), target)
    else:
        turns = turns_of(tile, f"{tile} {target}")
        check_variant(tile, next(turn for turn in turns if turn.format == "nvfp4"), target)


@pytest.mark.parametrize("target", [target for target in SHARED_KB if own_layout(target).block_scaled])
def test_the_fallback_builds_for_blackwell(target):
    tile = SM80.tile(in_turn(target, ["8x64x256", "64x128x64", "128x256x64"])[0])
    check(gemm_spec(tile, "bfloat16", Epilogue(OPERATIONS["gate_up_swiglu"], "bfloat16")), target)


@pytest.mark.slow
@each_tile(sum(TILES.values(), ()))
def test_the_variants_that_are_emulated(tile):
    for variant in variants_of(tile):
        check_variant(tile, variant, BACKENDS[tile.backend].targets[0])


@pytest.mark.slow
@each_tile(t for t in EVERY_TILE if t.takes_any_epilogue and (t in TILES[t.family] or t.acc_registers > 96))
def test_the_variants_that_need_the_most_registers(tile):
    """They have experts, a bias and NVFP4 results. The tiles take turns at the formats and operations."""
    heaviest = [("gate_up", format) for format in WEIGHT_FORMATS if tile.takes(format)]
    heaviest += [(name, "nvfp4") for name, op in OPERATIONS.items() if op.gated]
    # A short tile has fewer accumulators than the one that it is cut from.
    for op, format in in_turn(f"{tile.family} {tile}", heaviest)[: 2 if tile in TILES[tile.family] else 1]:
        name, kinds = f"{tile} {format}", x_dtypes(tile, format)
        target = in_turn(name, BACKENDS[tile.backend].targets)[0]
        for x_dtype in kinds if FAMILIES[tile.family].block_scaled else in_turn(name, kinds)[:1]:
            variant = Variant(
                op, format, x_dtype, "nvfp4", bias=True, experts=tile.takes_experts, odd_n=False
            )
            check_variant(tile, variant._replace(in_place=x_dtype == "nvfp4"), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", BACKENDS["sm80"].targets)
@pytest.mark.parametrize("experts", [False, True])
def test_the_largest_portable_tile_fits_on_every_target(target, experts):
    """It is within a few registers of the limit, and each target's layout needs a different number."""
    for op, x_dtype in zip(("gate_up", "gate_up_swiglu"), FLOAT_X, strict=True):
        variant = Variant(op, "nvfp4", x_dtype, "nvfp4", bias=True, experts=experts, odd_n=False)
        check_variant(SM80.tile("128x256x64"), variant, target)


@pytest.mark.slow
@each_tile(tile for tile in EVERY_TILE if tile.backend == "sm90" and tile.ctas == 2)
def test_the_tiles_with_no_spare_registers(tile):
    """Float results take every pair of options, and plain NVFP4 results every recipe and gated operation."""
    ops = list(OPERATIONS) if tile in TILES[tile.family] else ["gate_up_swiglu"]
    layout, flags = layout_of(tile, "sm_90a"), {"plain": (False, True), "aligned": (False, True)}
    for case in all_pairs({"op": ops, "dtype": DTYPES, "x_dtype": x_dtypes(tile), **flags}):
        epilogue = Epilogue(OPERATIONS[case["op"]], case["dtype"], case["plain"], case["aligned"])
        check(gemm_spec(tile, case["x_dtype"], epilogue, layout), "sm_90a")
    gated = itertools.product([op for op in ops if OPERATIONS[op].gated], x_dtypes(tile))
    for recipe, (op, x_dtype) in zip(RECIPES, itertools.cycle(gated)):
        check(gemm_spec(tile, x_dtype, Epilogue(OPERATIONS[op], "nvfp4", recipe=recipe), layout), "sm_90a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile", "format"),
    [
        pytest.param(tile, format, id=f"{tile.family}-{tile}-{format}")
        for tile, format in itertools.product(EVERY_TILE, ["mxfp4", "fp4", "nf4"])
        if tile.takes(format) and not tile.takes_any_epilogue
    ],
)
def test_other_formats_with_no_spare_registers(tile, format):
    """Each operation has a bias and an odd N, which need the most registers that float results do."""
    for op, dtype, x_dtype in zip(OPERATIONS, itertools.cycle(DTYPES), itertools.cycle(FLOAT_X)):
        variant = Variant(op, format, x_dtype, dtype, bias=True, experts=False, odd_n=True)
        check_variant(tile, variant, "sm_90a")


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
        gemm_spec(SMALL_TILES[kernel].for_x(x_format), x_format, epilogue, layout),
        BACKENDS[kernel].targets[0],
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", SHARED_KB)
def test_the_search_kernel_builds_for_any_target(target):
    index = list(SHARED_KB).index(target)
    binary = compile_kernel(specs.Search(DTYPES[index % 3], RECIPES[index % 5]), target)
    assert f".target {target}" in binary.ptx and binary.cubin.startswith(b"\x7fELF")
    assert ".f64" not in binary.ptx and ".local" not in binary.ptx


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
        specs.Expand(FRAGMENTS.holding(WEIGHT_FORMATS[index % 4]), DTYPES[index % 3]),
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
