"""Every kernel assembles with no GPU. The build itself refuses spills and serialised wgmma."""

import itertools

import pytest

from nvfp4.cuda_kernels import planner, specs
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.specs import Epilogue, HopperMatmul
from tests.support import DTYPES, RECIPES, needs_toolchain

pytestmark = needs_toolchain

TARGETS = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a"]
EPILOGUES = [
    Epilogue(*choice)
    for choice in itertools.product(
        ["gemm", "gate_up", "gate_up_swiglu"], DTYPES, [True, False], [True, False]
    )
]


@pytest.mark.parametrize("index", range(len(planner.TILES)), ids=lambda index: str(planner.TILES[index]))
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float16"])
def test_hopper_tiles(index, x_dtype):
    tile = planner.TILES[index]
    epilogue = (
        Epilogue("gate_up_swiglu", x_dtype)
        if x_dtype == "bfloat16"
        else EPILOGUES[7 * index % len(EPILOGUES)]
    )
    ptx = compile_kernel(HopperMatmul(tile, x_dtype, epilogue), "sm_90a").ptx
    assert ptx.count(f"wgmma.mma_async.sync.aligned.m64n{tile.tokens}k16") == tile.strips * tile.stage_k // 16
    assert "cp.async.bulk.tensor" in ptx
    # Anything approximate, fused by the compiler or atomic would make bits unpredictable.
    for forbidden in (".approx", ".ftz", "mul.f32", "add.f32", "atom.", "red.", ".f64"):
        assert forbidden not in ptx.replace(".pred", "").replace("shared.", "")


@pytest.mark.slow
@pytest.mark.parametrize("tile", planner.TILES, ids=str)
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float16"])
def test_every_hopper_variant(tile, x_dtype):
    for epilogue in EPILOGUES:
        if epilogue.aligned or tile.strips == 2:
            assert compile_kernel(HopperMatmul(tile, x_dtype, epilogue), "sm_90a").cubin.startswith(
                b"\x7fELF"
            )


@pytest.mark.parametrize("target", TARGETS)
def test_portable_kernels_build_for_any_target(target):
    index = TARGETS.index(target)
    dtype = [*DTYPES, "float64"][index % 4]
    for spec in (
        specs.Amax(dtype),
        specs.Quantize(dtype, RECIPES[index % 5]),
        specs.Dequantize(DTYPES[index % 3]),
        specs.Narrow(["float32", "float64"][index % 2]),
        specs.Repack(["pack", "unpack"][index % 2]),
    ):
        binary = compile_kernel(spec, target)
        assert f".target {target}" in binary.ptx and binary.cubin.startswith(b"\x7fELF")
        assert (".f64" in binary.ptx) == ("float64" in spec.name)  # Numba mixes int64 and uint64 in floats
