"""Every tile of the Hopper kernel against the oracle, with every code and scale byte."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4.cuda_kernels import planner
from nvfp4.reference.panels import pack_panels
from tests.support import (
    DTYPES,
    assert_bits,
    exact_tensor,
    random_pair,
    random_tensor,
    random_x,
    run_and_compare,
)

pytestmark = pytest.mark.usefixtures("hopper")


@pytest.fixture(params=planner.TILES, ids=str)
def tile(request, monkeypatch):
    """Forces a tile, on a card of three SMs so that small shapes give each block several tiles."""

    def forced(problem, card, split_k):
        return planner.make_schedule(problem, card._replace(sms=3), request.param, split_k or 1)

    monkeypatch.setattr(planner, "choose_schedule", forced)
    monkeypatch.setattr(planner, "_X_BAND_BYTES", 2 * request.param.tokens * 2 * 256)
    return request.param


def test_two_ragged_tiles_each_way(rng, tile):
    x, pair = random_x(rng, tile.tokens + 3, 80), random_pair(rng, tile.rows // 2 + 18, 80)
    run_and_compare("gate_up_swiglu", x, pair, "sm90")


@pytest.mark.parametrize("op", ["gemm", "gate_up", "gate_up_swiglu"])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float16", "nvfp4"])
@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.too_big_to_emulate
def test_every_dtype(rng, tile, op, x_dtype, out_dtype):
    m, n, k = tile.tokens + 3, tile.rows + 18, 336
    parts = [random_tensor(rng, n, k)] if op == "gemm" else random_pair(rng, n, k)
    for split_k in (1, 2):
        run_and_compare(op, random_x(rng, m, k, x_dtype), parts, "sm90", split_k=split_k, out_dtype=out_dtype)


@pytest.mark.parametrize("op", ["gemm", "gate_up", "gate_up_swiglu"])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float16"])
@pytest.mark.slow_to_emulate
def test_bias_gating_and_odd_n(rng, tile, op, x_dtype):
    m, n, k = tile.tokens - 1, tile.rows + 1, 272
    parts, bias = random_pair(rng, n, k), tuple(rng.standard_normal((2, n)))
    if op == "gemm":
        parts, bias = parts[:1], bias[0]
    options = {"limit": 1.1, "alpha": 1.702, "beta": 1} if op == "gate_up_swiglu" else {}
    for split_k in (1, 2):
        run_and_compare(op, random_x(rng, m, k, x_dtype), parts, "sm90", bias, split_k, **options)


@pytest.mark.slow_to_emulate
def test_rings_wrap_and_blocks_take_many_tiles(rng, tile):
    lap = tile.stages * tile.stage_k
    for m, n, k in [
        (1, 2, 16),
        (4 * tile.tokens + 1, tile.rows + 2, 240),
        (9, 2 * tile.rows, 2 * lap + 80),
        (9, 64, lap),
    ]:
        run_and_compare(
            "gate_up_swiglu", random_x(rng, m, k), random_pair(rng, n, k), "sm90", out_dtype="float32"
        )


@pytest.mark.parametrize("split_k", range(2, 9))
@pytest.mark.too_big_to_emulate
def test_every_split(rng, tile, split_k):
    x, pair = random_x(rng, tile.tokens + 1, 2832), random_pair(rng, 34, 2832)
    run_and_compare("gate_up_swiglu", x, pair, "sm90", split_k=split_k, out_dtype="float32")


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("bfloat16", -140, -118),
        ("bfloat16", -60, 60),
        ("bfloat16", 100, 119),
        ("float16", -27, -10),
        ("float16", -24, 13),
    ],
)
def test_the_adder_at_the_ends_of_its_range(rng, dtype, low, high):
    x = np.ldexp(rng.standard_normal((64, 96)), rng.integers(low, high, (64, 96))).astype(dtype)
    x[rng.random(x.shape) < 0.3] = 0
    x[1, 5], x[2, 90], x[3, :2] = np.inf, np.nan, [np.inf, -np.inf]
    weight = random_tensor(rng, 256, 96, 1.0)
    weight.scales[:64] %= 8
    got = nvfp4.gemm(x, nvfp4.pack(weight, backend="sm90"), out_dtype="float32", split_k=1)
    assert_bits(got, reference.matmul(x, weight, summation="hopper"))


@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize("gating", [{}, {"limit": 7, "alpha": 1.702, "beta": 1}, {"alpha": -0.5}])
@pytest.mark.too_big_to_emulate
def test_the_activation_on_any_bits(rng, out_dtype, gating):
    """Zero weights and a bias put chosen float32 values into the epilogue."""
    special = np.float32([0, np.inf, -np.inf, np.nan, 1e-45, -87.3, -87.5, -88, -104, 3e38, -3e38, 65520])
    any_bits = rng.integers(0, 2**32, (2, 50_000), np.uint32).view(np.float32)
    pairs = np.stack(np.meshgrid(special, special)).reshape(2, -1)
    bias = np.concatenate([pairs, any_bits, 30 * rng.standard_normal((2, 150_000), np.float32)], 1)
    zeros = exact_tensor(np.zeros((bias.shape[1], 16)))
    x = np.ones((1, 16), "bfloat16")
    run_and_compare("gate_up_swiglu", x, [zeros, zeros], "sm90", tuple(bias), out_dtype=out_dtype, **gating)


@pytest.mark.parametrize(("n", "k"), [(1, 16), (32, 64), (47, 208), (300, 1024)])
@pytest.mark.parametrize("paired", [False, True])
def test_pack_gives_the_oracle_s_bytes(rng, n, k, paired):
    parts = random_pair(rng, n, k)[: 1 + paired]
    parts[0].scales[0, 0] = 0x7F
    w = nvfp4.pack(*parts, backend="sm90")
    assert_bits(w._memory(w._origin).download(w._packed), pack_panels(*parts).ravel())


@pytest.mark.parametrize(("n", "k"), [(1536, 576), (14336, 256), (512, 4096)])
@pytest.mark.too_big_to_emulate
def test_every_element_is_written_around_each_change_of_plan(rng, n, k):
    w, x = nvfp4.pack(*random_pair(rng, n, k)), random_x(rng, 1100, k)
    plans = [None, *(nvfp4.plan(x[:m], w) for m in range(1, 1101))]
    changes = [m for m in range(2, 1101) if plans[m] != plans[m - 1]]
    assert changes
    cupy = pytest.importorskip("cupy")
    for m in sorted({*changes, *(m - 1 for m in changes)}):
        out = cupy.full((m, n), np.nan, np.float32)
        report = nvfp4.verify(cupy.asarray(x[:m]), w, out=out, rows=[0, m - 1], cols=slice(n - 1, 0, -37))
        assert report, report
        assert not cupy.isnan(out).any()
