"""QuACK's CuTe DSL kernels, which run on real cards, in the emulator against the oracle."""

import runpy

import cutlass
import numpy as np
import pytest
import torch
from cutlass import cute
from cutlass.cute.runtime import make_ptr
from quack.gemm_default_epi import GemmDefaultSm90, GemmDefaultSm100, GemmDefaultSm120
from quack.tile_scheduler import TileSchedulerOptions
from quack.varlen_utils import VarlenArguments

import nvfp4
from nvfp4 import reference
from nvfp4.testing import assert_bit_exact
from tests.support import ROOT

RECIPE = str(ROOT / "examples/cute_dsl.py")
run = runpy.run_path(RECIPE)["run"]

GEMMS = {90: GemmDefaultSm90, 100: GemmDefaultSm100, 120: GemmDefaultSm120}
SCALES = {"nvfp4": (cutlass.Float8E4M3FN, 16), "mxfp4": (cutlass.Float8E8M0FNU, 32)}
M, N, K = 640, 384, 768  # There are more tiles than resident CTAs, and more steps of K than some have stages.


def test_the_recipe_s_own_example(capsys):
    runpy.run_path(RECIPE, run_name="__main__")
    assert capsys.readouterr().out == "382.0\n"


def multiply(monkeypatch, card, operands, dtype, tile, cluster, **options):
    """Returns QuACK's float32 a @ b.T. `operands` has the tensor, the CuTe type and the shape of each."""
    monkeypatch.setenv("QUACK_ARCH", str(card))
    monkeypatch.setenv("CUTE_DSL_ARCH", f"sm_{card}a")
    gemm = GEMMS[card](cutlass.Float32, dtype, tile, (*cluster, 1), **options)
    out = torch.empty(M, N)
    operands = [(out, cutlass.Float32, (M, N)), *operands]
    shapes = [(1, *shape) for _, _, shape in operands]

    @cute.jit
    def program(pointers: tuple):
        d, a, b, *scales = [
            cute.make_tensor(pointer, cute.make_ordered_layout(shape, tuple(range(len(shape)))[::-1]))
            for pointer, shape in zip(pointers, shapes)  # noqa: B905  The DSL's zip has no `strict`.
        ]
        schedule = TileSchedulerOptions(cutlass.Int32(2))
        gemm(a, b, d, None, gemm.EpilogueArguments(), schedule, VarlenArguments(), cutlass.Int64(0), *scales)

    pointers = tuple(make_ptr(kind, x.data_ptr(), cute.AddressSpace.gmem, 16) for x, kind, _ in operands)
    run(program, pointers, tensors=[x for x, _, _ in operands], target=f"sm_{card}a", strict=False)
    return out


@pytest.mark.parametrize(
    ("card", "format", "tile", "cluster", "options"),
    [
        (100, "nvfp4", (128, 128), (1, 1), {}),
        (100, "nvfp4", (256, 128), (2, 1), {}),
        (100, "nvfp4", (256, 256), (2, 2), {}),
        (100, "nvfp4", (128, 192), (1, 2), {"use_clc_persistence": False}),
        (100, "mxfp4", (128, 256), (1, 1), {}),
        (120, "nvfp4", (128, 128), (1, 1), {}),
        (120, "mxfp4", (128, 128), (1, 1), {"pingpong": True, "use_clc_persistence": True}),
    ],
    ids=str,
)
def test_block_scaled_gemms(monkeypatch, rng, card, format, tile, cluster, options):
    scale_type, block = SCALES[format]
    unit = {"global_scale": 1.0} if format == "nvfp4" else {}
    a, b = (nvfp4.quantize(rng.standard_normal((rows, K)), format=format, **unit) for rows in (M, N))
    operands = [(torch.tensor(q.codes), cutlass.Float4E2M1FN, q.shape) for q in (a, b)]
    for q in (a, b):
        tiles = q.shape[0] // 128, K // block // 4, 32, 4, 4
        operands.append((torch.tensor(nvfp4.swizzle_scales(q.scales.view(np.uint8))), scale_type, tiles))
    out = multiply(
        monkeypatch, card, operands, cutlass.Float4E2M1FN, tile, cluster, sf_vec_size=block, **options
    )
    assert_bit_exact(out, reference.matmul(a, b, summation="blackwell"))


@pytest.mark.parametrize(
    ("card", "tile", "cluster"),
    [
        (90, (128, 128), (2, 1)),
        (100, (64, 128), (1, 1)),
        (100, (128, 128), (2, 1)),
        (100, (256, 128), (2, 1)),
    ],
    ids=str,
)
def test_bf16_gemms(monkeypatch, rng, card, tile, cluster):
    a, b = (torch.from_numpy(rng.standard_normal((rows, 128))).bfloat16() for rows in (M, N))
    operands = [(x, cutlass.BFloat16, tuple(x.shape)) for x in (a, b)]
    out = multiply(monkeypatch, card, operands, cutlass.BFloat16, tile, cluster)
    assert_bit_exact(out, reference.matmul(a, b, summation="hopper"))
