"""MXFP4, FP4 and NF4 weights, with each kind of x that they take, through every kernel."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4._backends.select import BACKENDS
from nvfp4._selfcheck.shapes import two_ragged_tiles
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from nvfp4.reference.formats import FORMATS, WEIGHT_FORMATS
from tests.cuda_kernels.rigs import SMALL_TILES, Rig, rigs
from tests.pairs import in_turn
from tests.support import (
    EMULATED,
    RAGGED_K,
    assert_bits,
    random_pair,
    random_stack,
    random_stacked_pair,
    random_tensor,
    random_x,
    run_and_compare,
)

OTHERS = ["mxfp4", "fp4", "nf4"]
PAIRINGS = [(format, x) for format in OTHERS for x in ("bfloat16", "float16", *FORMATS[format].x_formats)]


def small_and_borrowed_tiles():
    """`test_pairs_of_options` gives the other tiles each format. 16-bit kernels take turns at x's types."""
    for rig, marks in rigs():
        small, borrowed = rig.tile in SMALL_TILES.values(), rig.tile.backend != rig.backend
        if not small and not (borrowed and rig.tile.strips == 2):
            continue
        for format in OTHERS:
            if isinstance(rig.tile, BlockScaledTile):
                kinds = FORMATS[format].x_formats
            elif format == "nf4" and (borrowed or not rig.tile.takes(format)):
                continue  # Its layout is the same on every backend.
            else:
                kinds = in_turn(f"{rig.backend} {rig.tile} {format}", ["bfloat16", "float16"])[:1]
            for x in kinds:
                case = rig._replace(tile=rig.tile.for_x(x))
                slow = [pytest.mark.slow] if rig.emulated and not small else []
                yield pytest.param(case, format, x, marks=[*marks, *slow], id=f"{case}-{format}-{x}")


@pytest.mark.parametrize(("rig", "format", "x_dtype"), list(small_and_borrowed_tiles()))
def test_ragged_tiles_a_wrapped_ring_and_a_split(rng, rig, format, x_dtype):
    tile, k = rig.tile, RAGGED_K[format]
    lap = tile.stages * tile.stage_k
    shapes = (two_ragged_tiles(tile), tile.rows // 2 + 18, k, 2), (5, 6, lap + k - 256, 1)
    for m, n, depth, split_k in shapes:
        x, pair = random_x(rng, m, depth, x_dtype), random_pair(rng, n, depth, format)
        run_and_compare("gate_up_swiglu", x, pair, rig, split_k=split_k, out_dtype="float32")


@pytest.mark.parametrize(("format", "x_dtype"), PAIRINGS)
@pytest.mark.slow_to_emulate
def test_experts_with_bias_gating_and_nvfp4_results(rng, backend, format, x_dtype):
    k, offsets = RAGGED_K[format], [3, 3, 21]
    x, pair = random_x(rng, 23, k, x_dtype), random_stacked_pair(rng, 3, 48, k, format)
    options = {"limit": 7, "alpha": 1.702, "beta": 1, "out_dtype": "nvfp4", "out_global_scale": 0.01}
    bias = tuple(rng.standard_normal((2, 3, 48)))
    run_and_compare("gate_up_swiglu", x, pair, backend, bias, expert_offsets=offsets, **options)


@pytest.mark.parametrize(("format", "x_dtype"), PAIRINGS)
@pytest.mark.too_big_to_emulate
def test_gate_up_equals_two_gemms_and_is_near_the_dequantized_product(rng, backend, format, x_dtype):
    pair = [nvfp4.quantize(rng.standard_normal((150, 1024)) / 32, format) for _ in range(2)]
    x = rng.standard_normal((40, 1024))
    x = x.astype(x_dtype) if "float" in x_dtype else nvfp4.quantize(x, x_dtype)
    options = {"split_k": 1, "out_dtype": "float32"}
    both = run_and_compare("gate_up", x, pair, backend, **options)
    values = x.astype(np.float64) if "float" in x_dtype else nvfp4.dequantize(x).astype(np.float64)
    for got, q in zip(both, pair, strict=True):
        assert_bits(got, nvfp4.gemm(x, nvfp4.pack(q, backend=backend), **options))
        weights = nvfp4.dequantize(q, x_dtype if format == "nf4" else "float32").astype(np.float64)
        assert np.abs(got - values @ weights.T).max() < 1e-4
        assert (np.abs(got - reference.matmul(x, q)) <= reference.error_bound(x, q)).all()


@pytest.mark.parametrize("x_dtype", ["bfloat16", "mxfp4", "fp8"])
@pytest.mark.slow_to_emulate
def test_every_mxfp4_scale(rng, kernel_backend, x_dtype):
    weight, x = random_tensor(rng, 254, 96, 1.0, format="mxfp4"), random_x(rng, 16, 96, x_dtype)
    weight.scales[:] = np.append(np.arange(253), 255)[:, None]
    weight.codes[-1] = 0
    if x_dtype == "mxfp4":
        x.scales[:6] = np.uint8([0, 1, 252, 253, 254, 255])[:, None]
    got = run_and_compare("gemm", x, [weight], kernel_backend, split_k=1, out_dtype="float32")
    assert np.isnan(got[:, -1]).all() and np.isfinite(got[6:, :200]).all() and got[:, 0].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow_to_emulate
def test_nf4_weights_reach_the_tensor_core_as_dequantize_gives_them(rng, backend, dtype):
    weight = random_tensor(rng, 40, 64, 1.0, format="nf4")
    got = nvfp4.gemm(np.eye(64, dtype=dtype), nvfp4.pack(weight, backend=backend))
    np.testing.assert_array_equal(got.T, nvfp4.dequantize(weight, dtype))


@pytest.mark.parametrize(("format", "activations"), [("nf4", None), ("mxfp4", "mxfp4"), ("fp4", "fp8")])
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.slow_to_emulate
def test_moe(rng, backend, format, activations, given):
    parts = *random_stacked_pair(rng, 3, 64, 128, format), random_stack(rng, 3, 128, 64, format=format)
    packed = nvfp4.pack(*parts[:2], backend=backend), nvfp4.pack(parts[2], backend=backend)
    routing = rng.integers(-1, 3, (5, 2)), rng.random((5, 2))
    x = random_x(rng, 5, 128, activations if given and activations else "bfloat16")
    options = {"activation_format": activations}
    if given and activations == "fp8":
        options["hidden_global_scale"] = [0.1, 0.2, 0.01]
    example = random_x(rng, 10, 128, activations or "bfloat16")
    summation = nvfp4.plan(example, packed[0], expert_offsets=[1, 2, 3]).summation
    expected = reference.moe(x, *parts, *routing, summation=summation, **options)
    assert_bits(nvfp4.moe(x, *packed, *routing, **options), expected)
    assert expected.any()


@pytest.mark.parametrize(
    "rig",
    [pytest.param(Rig(name, SMALL_TILES[name].for_x("fp8")), marks=EMULATED) for name in ("sm100", "sm120")],
    ids=str,
)
def test_blackwell_adds_fp8_products_32_at_a_time(rng, rig):
    """The two adders differ on these inputs, so this is more than the decoded product."""
    x, pair = random_x(rng, 16, 128, "fp8"), random_pair(rng, 64, 128, "mxfp4")
    assert BACKENDS[rig.backend].layout.block_scaled
    got = run_and_compare("gate_up_swiglu", x, pair, rig, out_dtype="float32")
    assert (got != reference.gate_up_swiglu(x, *pair, summation="hopper")).any()


def test_mxfp4_scales_that_16_bits_cannot_hold_are_refused(rng):
    weight, x = random_tensor(rng, 4, 64, format="mxfp4"), random_x(rng, 2, 64, "float16")
    weight.scales[1, 0], weight.codes[1, :16] = 0, 0x88  # zeros fit under any lower scale
    assert nvfp4.gemm(x, nvfp4.pack(weight, backend="reference")).any()
    for byte, power in [(103, -24), (141, 14)]:
        weight.scales[2, 1] = byte
        w = nvfp4.pack(weight, backend="reference")
        assert nvfp4.gemm(x.astype("bfloat16"), w).any()
        for call in (lambda w=w: nvfp4.gemm(x, w), lambda: reference.gemm(x, weight)):
            with pytest.raises(ValueError, match=rf"scales\[2, 1\] is 2\*\*{power}, .* pass bfloat16 x"):
                call()
    weight.scales[3, 0] = 253
    with pytest.raises(ValueError, match=r"scales\[3, 0\] is 2\*\*126"):
        nvfp4.pack(weight, backend="reference")


def test_combinations_that_are_left_out_raise(rng):
    q = {format: nvfp4.quantize(rng.standard_normal((64, 64)), format) for format in [*WEIGHT_FORMATS, "fp8"]}
    for format, allowed in ((name, FORMATS[name].x_formats) for name in WEIGHT_FORMATS):
        w, pair = (nvfp4.pack(*[q[format]] * count, backend="reference") for count in (1, 2))
        for x in set(q) - set(allowed):
            with pytest.raises(ValueError, match=f"x is {x}, but {format} weights take float"):
                nvfp4.gemm(q[x], w)
            with pytest.raises(ValueError, match=f"{format} weights take float"):
                nvfp4.mlp(np.ones((1, 64)), pair, w, activation_format=x)
    with pytest.raises(ValueError, match="for activations"):
        nvfp4.pack(q["fp8"])
    with pytest.raises(ValueError, match="one format"):
        nvfp4.pack(q["fp4"], q["nvfp4"])
    with pytest.raises(ValueError, match="K=96 is not a positive multiple of 64"):
        nvfp4.pack(nvfp4.quantize(np.ones((2, 96)), "nf4"))
    with pytest.raises(ValueError, match="no instruction for fp8 times nvfp4"):
        reference.matmul(q["fp8"], q["nvfp4"], summation="blackwell")
