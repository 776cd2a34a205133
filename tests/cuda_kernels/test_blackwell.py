"""Blackwell's conversions, x read in place, and the counts that decide the kernels' speed."""

from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from benchmarks import blackwell
from nvfp4 import QuantizedTensor, reference
from nvfp4.cuda_kernels.host.families import SM80, SM100, SM120
from nvfp4.cuda_kernels.host.specs import Gemm
from tests.cuda_kernels.rigs import SMALL_TILES, Rig
from tests.support import (
    EMULATED,
    assert_bits,
    needs_toolchain,
    random_pair,
    random_stacked_pair,
    random_x,
    run_and_compare,
)

SCALE_BYTES = {"nvfp4": range(127), "mxfp4": range(253), "fp4": range(2)}
DECODERS = [
    pytest.param(*case, marks=[*EMULATED, *[pytest.mark.slow] * (index > 1)])
    for index, case in enumerate(
        (kernel, format, dtype, decoder)
        for format in SCALE_BYTES
        for dtype, decoder in (("bfloat16", "cvt_f16"), ("bfloat16", None), ("float16", None))
        for kernel in ("sm100_f16", "sm120", "sm100")
    )
]


@pytest.mark.parametrize(("kernel", "format", "dtype", "decoder"), DECODERS)
def test_every_code_times_every_scale(kernel, format, dtype, decoder):
    """Multiplying by the identity returns the decoded weights. "cvt_f16" is the decoder of toolkit 13.0."""
    scales = np.array(
        range(116, 140) if (format, dtype) == ("mxfp4", "float16") else SCALE_BYTES[format], "u1"
    )
    codes = np.tile(np.arange(32, dtype=np.uint8) * 17 + 16, (len(scales), 1))
    blocks = {"nvfp4": 4, "mxfp4": 2, "fp4": 0}[format]
    q = QuantizedTensor(
        codes, np.array([np.roll(scales, i) for i in range(4)])[:blocks].T.copy(), format=format
    )
    tile = SMALL_TILES[kernel] if kernel == "sm100_f16" else SM80.tile("64x128x64")
    w = Rig(kernel[:5], tile).pack([q])
    build = w._device.ptx
    w._device.ptx = lambda spec: build(replace(spec, decoder=decoder) if isinstance(spec, Gemm) else spec)
    got = nvfp4.gemm(np.eye(64, dtype=dtype), w, out_dtype="float32")
    assert_bits(got, reference.dequantize(q).T + np.float32(0))


IN_PLACE = [SMALL_TILES["sm100"], SMALL_TILES["sm120"], SM100.tile("96x256x256"), SM120.tile("128x256x64")]


@pytest.mark.parametrize(
    "rig",
    [
        pytest.param(
            Rig(tile.family, tile, emulated), marks=EMULATED if emulated else pytest.mark.gpu(tile.family)
        )
        for tile in IN_PLACE
        for emulated in (True, False)
    ],
    ids=str,
)
def test_negative_scales_and_a_dividing_global_scale_in_place(rng, rig):
    x = random_x(rng, rig.tile.tokens + 3, 320, "nvfp4")
    x.scales[rng.random(x.scales.shape) < 0.1] |= 0x80
    x = QuantizedTensor(x.codes, x.scales, 317.0, global_kind="divide")
    before = x.codes.copy(), x.scales.copy()
    run_and_compare("gate_up_swiglu", x, random_pair(rng, 24, 320), rig, out_dtype="float32")
    assert np.array_equal(x.codes, before[0]) and np.array_equal(x.scales, before[1])


@pytest.mark.emulated
@needs_toolchain
@pytest.mark.parametrize("kernel", ["sm100", "sm120"])
def test_each_expert_s_global_scale_in_place(rng, kernel):
    offsets = np.array([3, 3, 21])
    x = rng.standard_normal((23, 128)) * np.geomspace(1e-2, 1e2, 23)[:, None]
    x = reference.quantize(x, recipe="compressed_tensors", expert_offsets=offsets)
    rig = Rig(kernel, SMALL_TILES[kernel])
    run_and_compare("gate_up_swiglu", x, random_stacked_pair(rng, 3, 16, 128), rig, expert_offsets=offsets)


@pytest.mark.emulated
@needs_toolchain
@pytest.mark.parametrize("backend", ["sm100", "sm120"])
def test_a_gemm_is_one_dependent_launch_and_a_block_three(backend):
    assert [dependent for _, dependent in blackwell.launches(backend)] == [[True], [True], [True] * 3]


@pytest.mark.slow
@needs_toolchain
@pytest.mark.parametrize(("ours", "hopper_s"), blackwell.SAME_SHAPE.items(), ids=str)
def test_decoding_takes_no_more_instructions_than_on_hopper(ours, hopper_s):
    assert (ours.tokens, ours.rows // ours.ctas) == (hopper_s.tokens, hopper_s.rows)
    assert blackwell.instructions(ours, "sm100") <= blackwell.instructions(hopper_s, "sm90")


@pytest.mark.parametrize(("m", "n", "k"), blackwell.DUAL_GEMM_SHAPES)
def test_the_dual_gemm_shapes_fill_a_b200(m, n, k):
    """No SM fetches more than under the published pair kernel, whose tiles have M / 2 tokens and 256 rows."""
    found = blackwell.occupancy(m, n, k)
    assert found.sms >= 128
    assert found.bytes_per_sm <= k * (128 * 9 / 16 + m / 2 * 5 / 16)


@pytest.mark.emulated
@needs_toolchain
@pytest.mark.parametrize(
    ("m", "format", "experts", "kernel"),
    [
        (48, "nvfp4", 0, "sm80"),
        (49, "nvfp4", 0, "sm100_f16"),
        (49, "mxfp4", 0, "sm100_f16"),
        (400, "nf4", 0, "sm80"),
        (64, "nvfp4", 4, "sm80"),
        (65, "nvfp4", 4, "sm100_f16"),
    ],
)
def test_float_x_takes_tcgen05_beyond_a_few_tokens(rng, m, format, experts, kernel):
    pair = random_stacked_pair(rng, experts, 16, 64, format) if experts else random_pair(rng, 16, 64, format)
    options = {"expert_offsets": [m] * experts} if experts else {}
    w = nvfp4.pack(*pair, backend="sm100", emulate=True)
    assert nvfp4.plan(random_x(rng, m, 64), w, **options).kernel == kernel
