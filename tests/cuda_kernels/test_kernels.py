"""Every tile of every kernel against the oracle, with every code and scale byte."""

import numpy as np
import pytest

import nvfp4
from nvfp4._backends.select import BACKENDS, backend_for, gpus
from nvfp4._selfcheck.shapes import two_ragged_tiles
from nvfp4.cuda_kernels.host.families import FAMILIES, SM80, SM100, SM120
from nvfp4.cuda_kernels.host.layouts.panels import pack_panels
from nvfp4.cuda_kernels.host.layouts.slabs import pack_slabs
from nvfp4.cuda_kernels.host.planner import schedule
from nvfp4.cuda_kernels.host.tiles.sm90 import SHORT_TILES, StreamingTile
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.operations import OPERATIONS
from tests.cuda_kernels.rigs import SMALL_TILES, TILES, Rig, each_rig, rigs, rigs_and_variants
from tests.pairs import in_turn
from tests.support import (
    DTYPES,
    EMULATED,
    RAGGED_K,
    RECIPES,
    assert_bits,
    assert_same_tensor,
    exact_tensor,
    random_pair,
    random_stack,
    random_stacked_pair,
    random_tensor,
    random_x,
    run_and_compare,
)


def fused(rng, rig, m, n, k, **options):
    k = rig.usual_k(k)
    x = random_x(rng, m, k, rig.x_dtypes[0])
    run_and_compare("gate_up_swiglu", x, random_pair(rng, n, k), rig, out_dtype="float32", **options)


@each_rig()
def test_two_ragged_tiles_each_way(rng, rig):
    fused(rng, rig, two_ragged_tiles(rig.tile), rig.tile.rows // 2 + 18, 80)


@pytest.mark.parametrize(
    ("rig", "variant"),
    [
        pytest.param(rig, variant, marks=marks, id=f"{rig}-{variant}")
        for rig, variant, marks in rigs_and_variants()
    ],
)
@pytest.mark.slow_to_emulate
def test_pairs_of_options(rng, rig, variant):
    """One kernel runs on two ragged tiles each way, with K whole and split, and then round its ring."""
    rig, op = rig._replace(tile=rig.tile.for_x(variant.x_dtype)), OPERATIONS[variant.op]
    tile, format, options = rig.tile, variant.format, {"out_dtype": variant.out_dtype}
    if op.function != op.name:
        options["activation"] = op.activation
    if variant.bias and op.activation == "swiglu":
        options |= {"limit": 1.1, "alpha": 1.702, "beta": 1}
    if variant.out_dtype == "nvfp4":
        options["out_global_scale"] = [0.002, 1, 0.03] if variant.experts else 0.004
        options["out_recipe"] = in_turn(f"{tile} {variant}", RECIPES)[0]

    edge, ragged_k = 16 if variant.out_dtype == "nvfp4" else 18 - variant.odd_n, RAGGED_K[format]
    ragged_k = rig.usual_k(ragged_k) if variant.in_place else ragged_k
    m, n = tile.tokens + 3 if variant.experts else two_ragged_tiles(tile), tile.rows // op.weights + edge
    shapes = [(m, n, ragged_k - 192, 1), (5, edge, tile.stages * tile.stage_k + ragged_k - 256, 1)]
    if tile.max_split > 1:
        shapes.append((m, n, ragged_k, 2))
    for seed, (m, n, k, split_k) in enumerate(shapes):
        if variant.experts:  # The second expert has no rows, and the last row has no expert.
            parts, options["expert_offsets"] = (
                random_stacked_pair(rng, 3, n, k, format),
                [m - 2, m - 2, m - 1],
            )
        else:
            parts = random_pair(rng, n, k, format)
        biases = tuple(rng.standard_normal((2, *parts[0].shape[:-1])))
        bias = (biases if op.weights == 2 else biases[0]) if variant.bias else None
        x = random_x(rng, m, k, variant.x_dtype)
        own, given = rig._replace(seed=seed, split_k=split_k), None if variant.one_multiply else split_k
        run_and_compare(op.function, x, parts[: op.weights], own, bias, given, **options)


@each_rig()
@pytest.mark.slow_to_emulate
def test_rings_wrap_and_ctas_take_many_tiles(rng, rig, monkeypatch):
    tile = rig.tile
    k = 80 if rig.emulated else 240
    # This makes several raster groups, of which the last is short.
    monkeypatch.setattr(schedule, "_RASTER_GROUP_BYTES", tile.tokens * k * 5 // 4)
    lap = tile.stages * tile.stage_k
    shapes = [
        (1, 2, 16),
        (4 * tile.tokens + 1, tile.rows // 2 + 2, k),
        (7, 2 * tile.rows, 2 * lap + 80),
        (7, 64, lap),
    ]
    for seed, shape in enumerate(shapes):
        fused(rng, rig._replace(seed=seed), *shape)


@each_rig()
@pytest.mark.slow_to_emulate
def test_every_split(rng, rig):
    splits = range(1, rig.tile.max_split + 1)
    if rig.emulated:  # One tile is enough, with a unit of K for each split and a ragged one over.
        fused(rng, rig, rig.tile.tokens, 16, 256 * splits[-1] + 16, split_k=splits[-1])
        return
    for split_k in splits:
        fused(rng, rig, two_ragged_tiles(rig.tile), 34, 2320, split_k=split_k)


@each_rig(experts=True)
@pytest.mark.slow_to_emulate
def test_groups_of_every_size(rng, rig):
    """The groups are empty, short, exactly a tile and over two tiles, and some rows are left over."""
    tokens, rows = rig.tile.tokens, rig.tile.rows
    offsets = np.cumsum([0, 3, 0, tokens, 2 * tokens + 1, 0])
    for split_k, n, k in [(1, rows // 2 + 2, rig.usual_k(80)), (2, 18, 272)][: rig.tile.max_split]:
        x, pair = random_x(rng, offsets[-1] + 5, k, rig.x_dtypes[0]), random_stacked_pair(rng, 6, n, k)
        run_and_compare(
            "gate_up_swiglu", x, pair, rig._replace(seed=split_k), None, split_k, expert_offsets=offsets
        )


@pytest.mark.parametrize(
    "rig",
    [pytest.param(rig, marks=marks, id=str(rig)) for rig, marks in rigs(True, True) if rig.tile.gathers],
)
@pytest.mark.slow_to_emulate
def test_the_loader_gathers_the_rows_of_moe(rng, rig, monkeypatch):
    """The first expert has over a tile of rows, and K wraps the ring and ends inside a chunk."""
    monkeypatch.setattr("nvfp4._backends.gpu.routing.Router.gather", None)
    tile, k = rig.tile, rig.tile.stages * rig.tile.stage_k + 16
    x, pair = random_x(rng, tile.tokens + 3, k), random_stacked_pair(rng, 3, 16, k)
    ids = np.stack([np.zeros(len(x), int), rng.choice([-1, 0, 2], len(x))], 1)
    routing, down = (ids, rng.random(ids.shape, np.float32)), random_stack(rng, 3, 2, 16)
    packed = rig.pack(pair), rig._replace(tile=SMALL_TILES["sm80"]).pack([down])
    for split_k in (1, 2)[: tile.max_split]:
        options = {"expert_offsets": [0, 0, 0], "split_k": split_k}
        summations = [nvfp4.plan(np.ones((1, w.shape[-1])), w, **options).summation for w in packed]
        expected = nvfp4.reference.moe(x, *pair, down, *routing, summation=summations)
        assert_bits(nvfp4.moe(x, *packed, *routing, split_k=split_k), expected)


def on_hopper(tiles):
    return pytest.mark.parametrize(
        "rig",
        [
            pytest.param(Rig("sm90", tile, emulated), marks=EMULATED if emulated else pytest.mark.gpu("sm90"))
            for tile in tiles
            for emulated in (False, True)
        ],
        ids=str,
    )


@on_hopper(SHORT_TILES)
@pytest.mark.slow_to_emulate
def test_short_tiles_with_nvfp4_results_and_experts(rng, rig):
    """Their tokens do not fill the last batch, which must not spill into the next tile or expert."""
    tile, options = rig.tile, {"out_dtype": "nvfp4", "out_global_scale": 0.004}
    x, pair = random_x(rng, two_ragged_tiles(tile), 272, "bfloat16"), random_pair(rng, 32, 272)
    if tile.takes_experts:
        pair, options["expert_offsets"] = random_stacked_pair(rng, 2, 32, 272), [tile.tokens + 1, len(x)]
    for split_k in {1, min(2, tile.max_split)}:
        run_and_compare("gate_up_swiglu", x, pair, rig, split_k=split_k, **options)


@on_hopper(
    tile for tile in TILES["sm90"] + SHORT_TILES if tile.max_split == 1 and tile.tokens in (112, 176, 192)
)
@pytest.mark.parametrize("n", [256, 304])
@pytest.mark.slow_to_emulate
def test_gathered_scales_in_aligned_and_ragged_rows(rng, rig, n):
    x, pair = random_x(rng, two_ragged_tiles(rig.tile), 64, "bfloat16"), random_pair(rng, n, 64)
    run_and_compare("gate_up_swiglu", x, pair, rig, out_dtype="nvfp4", out_global_scale=0.004)


@on_hopper(tile for tile in TILES["sm90"] if isinstance(tile, StreamingTile))
@pytest.mark.parametrize("panels", [1, 7, 15, 44])
@pytest.mark.slow_to_emulate
def test_panels_are_divided_evenly(rng, rig, panels):
    """There are fewer panels than CTAs, more with and without a remainder, and enough for two rounds."""
    fused(rng, rig, rig.tile.tokens - 1, 16 * panels - 2, 400)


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
def test_the_adder_at_the_ends_of_its_range(rng, kernel_backend, dtype, low, high):
    """At these ends the default plan's `weight_shift` changes bits, so Hopper runs both decoders."""
    x = np.ldexp(rng.standard_normal((64, 96)), rng.integers(low, high, (64, 96))).astype(dtype)
    x[rng.random(x.shape) < 0.3] = 0
    x[1, 5], x[2, 90], x[3, :2] = np.inf, np.nan, [np.inf, -np.inf]
    weight = random_tensor(rng, 256, 96, 1.0)
    weight.scales[:64] %= 8
    for split_k in (1, None) if kernel_backend == "sm90" else (1,):
        run_and_compare("gemm", x, [weight], kernel_backend, split_k=split_k, out_dtype="float32")


@pytest.mark.parametrize("m", [1, 16, 64, 256])
@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize(
    "kernel_backend",
    [pytest.param("sm90", marks=pytest.mark.gpu("sm90")), pytest.param("emulated-sm90", marks=EMULATED)],
    indirect=True,
)
@pytest.mark.slow_to_emulate
def test_a_given_split_keeps_the_sums_that_a_shift_would_lose(kernel_backend, m, experts):
    """The product is 2**-133 x 2**-10. Shifted, it is below float32's least number, and is truncated to 0."""
    weight = nvfp4.QuantizedTensor(np.full((32, 8), 0x01, np.uint8), np.ones((32, 1), np.uint8), 2.0**100)
    w = nvfp4.pack(nvfp4.stack([weight]) if experts else weight, backend=kernel_backend)
    x, options = (
        np.zeros((m, 16), "bfloat16"),
        {"out_dtype": "float32", "expert_offsets": [m] if experts else None},
    )
    x[:, 0] = 2.0**-133
    assert (nvfp4.gemm(x, w, split_k=1, **options) == 2.0**-43).all()
    shift = nvfp4.plan(x, w, **options).summation.weight_shift
    assert shift == (0 if experts else -7) or (m > 128 and not experts)
    assert (nvfp4.gemm(x, w, **options) == (0 if shift else 2.0**-43)).all()


def test_sparse_and_cancelling_blocks_on_the_adder(rng, kernel_backend):
    """Blackwell aligns to the scales of any block with a product in it, even if its products cancel."""
    x, weight = random_tensor(rng, 16, 208, 1.0), random_tensor(rng, 64, 208, 1.0)
    x.codes[rng.random(x.codes.shape) < 0.8] = 0
    x.codes[:, :8], weight.codes[:, :8] = 0x22, 0xA2
    x.scales[:, 0] = weight.scales[:, 0] = 0x7E
    x.scales[:, 1:] %= 24
    run_and_compare("gemm", x, [weight], kernel_backend, split_k=1, out_dtype="float32")


@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize("gating", [{}, {"limit": 7, "alpha": 1.702, "beta": 1}, {"alpha": -0.5}])
@pytest.mark.too_big_to_emulate
def test_the_activation_on_any_bits(rng, kernel_backend, out_dtype, gating):
    """Zero weights and a bias put chosen float32 values into the epilogue."""
    special = np.float32([0, np.inf, -np.inf, np.nan, 1e-45, -87.3, -87.5, -88, -104, 3e38, -3e38, 65520])
    any_bits = rng.integers(0, 2**32, (2, 50_000), np.uint32).view(np.float32)
    pairs = np.stack(np.meshgrid(special, special)).reshape(2, -1)
    bias = np.concatenate([pairs, any_bits, 30 * rng.standard_normal((2, 150_000), np.float32)], 1)
    zeros = exact_tensor(np.zeros((bias.shape[1], 16)))
    x = np.ones((1, 16), "bfloat16")
    run_and_compare(
        "gate_up_swiglu", x, [zeros, zeros], kernel_backend, tuple(bias), out_dtype=out_dtype, **gating
    )


@pytest.mark.parametrize(
    "rig",
    [
        pytest.param(
            Rig(backend, SM80.tile("8x128x256"), emulated), marks=EMULATED if emulated else pytest.mark.gpu
        )
        for backend in ("sm80", "sm100", "sm120")
        for emulated in (False, True)
    ],
    ids=str,
)
@pytest.mark.parametrize(("n", "k"), [(1, 16), (32, 64), (47, 208), (300, 272)])
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp4", "nf4"])
def test_pack_gives_the_oracle_s_bytes(rng, rig, n, k, paired, format):
    k += -k % FORMATS[format].k_unit
    parts, layout = random_pair(rng, n, k, format)[: 1 + paired], BACKENDS[rig.backend].layout.holding(format)
    parts[0].scales[0, :1] = 0xFF if format == "mxfp4" else 0x7F
    w, expected = rig.pack(parts), pack_slabs(layout, *parts) if layout.block_scaled else pack_panels(*parts)
    assert_bits(w._memory(w._origin).download(w._packed), expected.ravel())
    for back, part in zip(w._unpack(w._origin), parts, strict=True):
        assert_same_tensor(back, part)


@pytest.mark.gpu("sm90", "sm100", "sm120")
@pytest.mark.parametrize(
    "tile",
    [SM100.tile("16x128x256"), SM100.tile("256x256x256"), SM120.tile("16x64x256"), SM120.tile("128x256x64")],
    ids=str,
)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp4", "fp8"])
def test_a_gpu_arranges_x_as_the_emulator_does(rng, tile, format):
    from nvfp4._api.checks import check_call
    from nvfp4._backends.gpu.prepare_x import slabs_of

    tile, k = tile.for_x(format), 352 if format == "mxfp4" else 336
    x, workspaces = random_x(rng, tile.tokens + 3, k, format), []
    x.scales[::3] |= 0x80
    for emulated in (False, True):
        w = Rig(tile.family, tile, emulated).pack(
            [random_tensor(rng, 1, k, format="fp4" if format == "fp8" else format)]
        )
        call, memory = check_call(None, x, w), w._memory(w._origin)
        slabs = slabs_of(memory, x, w._schedule(call)[0], memory.rows(x.shape, None))
        workspaces.append(
            w._device.read(slabs.codes, (slabs.multiplier.pointer + 4 - slabs.codes,), "uint8", 0)
        )
    assert_bits(*workspaces)


@pytest.mark.gpu("sm90", "sm100", "sm120")
@pytest.mark.parametrize("kernel", ["sm80", "own"])
def test_a_gpu_gives_the_emulator_s_bits(rng, kernel):
    """No oracle stands between them."""
    gpu = gpus()[0]
    backend = backend_for(gpu) if kernel == "own" else kernel
    other = {"sm80": "16x32x128", "sm90": "32x192x128", "sm100": "128x256x256", "sm120": "128x128x128"}
    for tile in (SMALL_TILES[backend], FAMILIES[backend].tile(other[backend])):
        rig, pair = Rig(backend, tile, target=gpu.target), random_pair(rng, 40, 592)
        x = random_x(rng, tile.tokens, 592, rig.x_dtypes[0])
        real, emulated = (rig._replace(emulated=emulated).pack(pair) for emulated in (False, True))
        assert_bits(*(nvfp4.gate_up_swiglu(x, w, split_k=2, out_dtype="float32") for w in (real, emulated)))


@pytest.mark.parametrize(("n", "k"), [(1536, 576), (14336, 256), (512, 4096)])
@pytest.mark.parametrize("quantized", [False, True])
def test_every_element_is_written_around_each_change_of_plan(rng, gpu_backend, n, k, quantized):
    cupy = pytest.importorskip("cupy")
    w, x = nvfp4.pack(*random_pair(rng, n, k), backend=gpu_backend), cupy.asarray(random_x(rng, 1100, k))
    q = nvfp4.quantize(x)

    def first(m):
        return nvfp4.QuantizedTensor(q.codes[:m], q.scales[:m], q.global_scale) if quantized else x[:m]

    plans = [None, *(nvfp4.plan(first(m), w) for m in range(1, 1101))]
    changes = [m for m in range(2, 1101) if plans[m] != plans[m - 1]]
    assert changes
    for m in sorted({*changes, *(m - 1 for m in changes)}):
        out = cupy.full((m, n), np.nan, np.float32)
        report = nvfp4.verify(first(m), w, out=out, rows=[0, m - 1], cols=slice(n - 1, 0, -37))
        assert report, report
        assert not cupy.isnan(out).any()


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("limit", [None, 7])
def test_nvfp4_results_of_a_call_that_suits_the_largest_tile(rng, limit):
    pair, x = random_pair(rng, 14336, 256), random_x(rng, 1728, 256)
    w, options = nvfp4.pack(*pair), {"out_dtype": "nvfp4", "out_global_scale": 0.004, "limit": limit}
    assert nvfp4.plan(x, w).tile[:2] == (192, 512)
    assert (nvfp4.plan(x, w, **options).tile[:2] == (192, 512)) == (limit is None)
    report = nvfp4.verify(x, w, **options)
    assert report, report
