"""`explain` finds each planted fault, and blames no correct kernel."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import nvfp4
from nvfp4 import explain, reference
from tests.nvfp4.checking import kernels
from tests.nvfp4.checking.kernels import in_all, in_pair, in_weights, in_x, keeping, kernel
from tests.support import DTYPES, RECIPES, random_pair, random_x

PAIRINGS = [
    *(("nvfp4", x) for x in ("bfloat16", "float16", "float32", "nvfp4")),
    *(("mxfp4", x) for x in ("bfloat16", "mxfp4", "fp8")),
    *(("fp4", x) for x in ("bfloat16", "fp4", "fp8")),
    *(("nf4", x) for x in ("bfloat16", "float16")),
]
GPT_OSS = {"limit": 1.3, "alpha": 1.702, "beta": 1}
OFFSETS = np.int32([5, 5, 14, 19])


def inputs(rng, format="nvfp4", x_type="bfloat16", m=20, n=144, k=320, offsets=None, gain=1):
    def weight(size):
        return nvfp4.quantize(rng.standard_normal((n, k)) * size * gain / k**0.5, format)

    def weights(size):
        return weight(size) if offsets is None else nvfp4.stack(weight(size * 1.3**e) for e in range(4))

    x = rng.standard_normal((m, k), np.float32)
    x = x.astype(x_type) if x_type in DTYPES else nvfp4.quantize(x, x_type, expert_offsets=offsets)
    return x, weights(1), weights(1.7)


def biases(rng, gate):
    return tuple(rng.standard_normal((2, *gate.shape[:-1])).astype("bfloat16"))


@pytest.mark.parametrize(("format", "x_type"), PAIRINGS)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 40))])
def test_correct_kernels_are_never_blamed(seed, format, x_type):
    rng = np.random.default_rng([seed, PAIRINGS.index((format, x_type))])

    def any_of(*choices):
        return choices[rng.integers(len(choices))]

    offsets, paired = any_of(None, None, OFFSETS), any_of(True, True, False)
    x, *weights = inputs(rng, format, x_type, 20, 24, any_of(64, 192, 1024), offsets, any_of(1e-3, 1, 1, 20))
    options = {"bias": any_of(None, biases(rng, weights[0]) if paired else biases(rng, weights[0])[0])}
    options |= {"expert_offsets": offsets} | (any_of({}, GPT_OSS, {"alpha": -0.7}) if paired else {})
    weights = weights[: 1 + paired]
    products = [kernels.blas, kernels.backwards, *map(kernels.dequantizing, DTYPES)]
    for sigmoid in (kernels.logistic, kernels.stepwise, kernels.fast_exp, kernels.fast_tanh):
        manner = {"product": any_of(*products), "between": any_of(*DTYPES), "out_dtype": any_of(*DTYPES)}
        got = kernel(x, *weights, **options, **manner, sigmoid=sigmoid)
        if offsets is not None:
            got[offsets[-1] :] = 0
        report = explain(got, x, *weights, **options)
        assert report.ok and report.cause is None and not report.wrong.any(), (manner, report)


@pytest.mark.parametrize("summation", ["exact", "ampere", "hopper", "blackwell"])
@pytest.mark.parametrize("x_type", ["float16", "nvfp4"])
def test_tensor_cores_are_never_blamed(rng, summation, x_type):
    x, pair = random_x(rng, 9, 528, x_type), random_pair(rng, 32, 528)
    got = reference.gate_up_swiglu(x, *pair, summation=summation, out_dtype="float32")
    report = explain(got, x, *pair)
    assert report and report.summary == "ok: all 288 values are within the bound."
    np.testing.assert_allclose(report.expected, kernel(x, *pair), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_torch_is_never_blamed(rng, dtype):
    torch = pytest.importorskip("torch")
    x, *pair = inputs(rng, x_type="float32")
    x = torch.from_numpy(x).to(getattr(torch, dtype)).reshape(4, 5, -1)
    g, u = (x @ torch.from_numpy(nvfp4.dequantize(q)).to(x.dtype).T for q in pair)
    report = explain(torch.nn.functional.silu(g) * u, x, *pair)
    assert report.ok and f"converted to {dtype}" in report.summary
    assert report.wrong.shape == report.expected.shape == (4, 5, 144)
    assert explain(torch.nn.functional.silu(u) * g, x, *pair).cause == "gate_up_swapped"


shared, blocks_from = kernels.with_global, kernels.blocks_from
transposed = kernels.with_scales(lambda scales: scales.T.reshape(scales.shape))
# cause, the kernel, and words that name its form
PLANTED = [
    ("gate_up_swapped", in_pair(lambda g, u: (u, g)), "exchanged|applied to up"),
    ("gate_up_swapped", in_pair(lambda g, u: (shared(g, u), shared(u, g))), "global scales of gate and up"),
    ("shared_global_scale", in_pair(lambda g, u: (g, shared(u, g))), "gate's global"),
    ("shared_global_scale", in_pair(lambda g, u: (shared(g, u), u)), "up's global"),
    ("inverted_global_scale", in_weights(kernels.inverted), "of gate and up divides"),
    ("inverted_global_scale", in_x(kernels.inverted), "of x divides"),
    ("inverted_global_scale", in_pair(lambda g, u: (g, kernels.inverted(u))), "of up divides"),
    ("nibble_order", in_weights(kernels.nibbles_swapped), "two nibbles"),
    ("nibble_order", in_x(kernels.nibbles_swapped), "two nibbles"),
    ("nibble_order", in_weights(kernels.halves_in_bytes), "j + 8"),
    ("scale_layout", in_weights(kernels.swizzled_as_linear(128)), "gate and up are in the 128x4"),
    ("scale_layout", in_all(kernels.swizzled_as_linear(128)), "x, gate and up are in the 128x4"),
    ("scale_layout", in_weights(kernels.linear_as_swizzled(128)), "read as the 128x4"),
    ("scale_layout", in_x(kernels.swizzled_as_linear(8)), "of x are in the 8x4"),
    ("scale_layout", in_x(kernels.linear_as_swizzled(8)), "of x are row-major but read as the 8x4"),
    ("scale_layout", in_weights(transposed), "are column-major"),
    ("scale_not_advanced", in_weights(blocks_from(lambda c: c * 0)), "first 16 values of K"),
    ("scale_not_advanced", in_x(blocks_from(lambda c: c % 4)), "in x, the block scales of the first 64"),
    ("scale_not_advanced", in_all(blocks_from(lambda c: c % 16)), "first 256 values of K"),
    ("scale_not_advanced", in_weights(blocks_from(lambda c: c // 8 * 8 + c % 4)), "64 values in each 128"),
    ("k_tail_dropped", keeping(lambda k: k // 64 * 64), "last 16"),
    ("k_tail_dropped", keeping(lambda k: k // 256 * 256), "last 80"),
    ("clamp_ignored", partial(kernel, clamps=[np.inf] * 3), "limit=1.3 is not"),
    ("clamp_ignored", partial(kernel, clamps=[np.inf, 1.3, 1.3]), "gate is not"),
    ("clamp_ignored", partial(kernel, clamps=[1.3, np.inf, 1.3]), "from below"),
    ("unknown", lambda *operands, bias, **options: kernel(*operands, **options), "bias is left out"),
    ("unknown", in_x(lambda x: replace(x, global_scale=1.0)), "global scale of x is left out"),
]


@pytest.mark.parametrize(("cause", "faulty", "words"), PLANTED, ids=[f"{c}-{w}" for c, _, w in PLANTED])
@pytest.mark.parametrize(
    "grouped", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["dense", "grouped"]
)
def test_each_form_of_each_cause_is_found(rng, cause, faulty, words, grouped):
    offsets = np.int32([5, 8, 14, 19]) if grouped else None
    x, gate, up = inputs(rng, x_type="nvfp4", m=19, k=336, offsets=offsets)
    options = {"bias": biases(rng, gate), "expert_offsets": offsets}
    # A global that is inverted or left out saturates a clamp, and then they all give the same result.
    saturates = cause in ("inverted_global_scale", "unknown")
    options |= GPT_OSS if cause == "clamp_ignored" or (grouped and not saturates) else {}
    manner = {"between": "bfloat16", "out_dtype": "bfloat16"} if grouped else {}
    report = explain(faulty(x, gate, up, **options, **manner), x, gate, up, **options)
    assert not report.ok and report.cause == cause, report
    assert any(some in report.summary for some in words.split("|")), report


@pytest.mark.parametrize(("format", "x_type"), PAIRINGS)
def test_causes_are_found_in_a_plain_product_of_every_format(rng, format, x_type):
    x, weight, _ = inputs(rng, format, x_type)
    weight = replace(weight, global_scale=weight.global_scale * 0.7)
    planted = {
        "nibble_order": in_weights(kernels.nibbles_swapped),
        "inverted_global_scale": in_weights(kernels.inverted),
        "k_tail_dropped": keeping(lambda k: k // 128 * 128),
    }
    if format != "fp4":
        planted["scale_layout"] = in_weights(kernels.swizzled_as_linear(128))
        planted["scale_not_advanced"] = in_weights(blocks_from(lambda c: c % 2))
    for cause, faulty in planted.items():
        assert explain(faulty(x, weight, out_dtype="bfloat16"), x, weight).cause == cause


def test_experts_that_take_the_first_one_s_scales(rng):
    x, *pair = inputs(rng, offsets=OFFSETS)
    for cause, alter in {
        "shared_global_scale": lambda q: replace(q, global_scale=q.global_scale[0]),
        "scale_not_advanced": lambda q: replace(q, scales=q.scales[[0] * 4]),
    }.items():
        report = explain(
            in_weights(alter)(x, *pair, expert_offsets=OFFSETS), x, *pair, expert_offsets=OFFSETS
        )
        assert report.cause == cause and "belong to experts 2 to 3" in report.summary


def test_globals_half_a_percent_apart_are_told_apart(rng):
    x, gate, up = inputs(rng)
    up = replace(up, global_scale=gate.global_scale * 1.005)
    assert explain(kernel(x, gate, shared(up, gate)), x, gate, up).cause == "shared_global_scale"


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("global_scale", [1e-4, 0.004, 30, 3000], ids=["saturated", "fit", "tiny", "lost"])
def test_nvfp4_results_are_never_blamed(rng, recipe, global_scale):
    x, *pair = inputs(rng, n=48)
    x[3] = 0
    for dtype in ("float32", "bfloat16"):
        got = nvfp4.quantize(kernel(x, *pair, out_dtype=dtype), recipe=recipe, global_scale=global_scale)
        assert explain(got, x, *pair).ok


@pytest.mark.parametrize("paired", [True, False])
def test_swapped_nibbles_in_an_nvfp4_result_are_named(rng, paired):
    x, *weights = inputs(rng)[: 2 + paired]
    swapped = kernels.nibbles_swapped(nvfp4.quantize(kernel(x, *weights)))
    found = explain(swapped, x, *weights)
    assert found.cause == "nibble_order" and "its own even values are in the high nibbles" in found.summary
    assert explain(replace(swapped, codes=swapped.codes[::-1]), x, *weights).cause == "unknown"


def test_wrong_nvfp4_results(rng):
    x, gate, up = inputs(rng, n=48, offsets=OFFSETS)
    check = partial(explain, x=x, gate=gate, up=up, expert_offsets=OFFSETS)
    right, swapped = (
        nvfp4.quantize(kernel(x, *pair, expert_offsets=OFFSETS), expert_offsets=OFFSETS)
        for pair in ((gate, up), (up, gate))
    )
    assert check(right).ok and check(swapped).cause == "gate_up_swapped"
    at = np.abs(nvfp4.dequantize(right)[7, ::2]).argmax()
    right.codes[7, at] ^= 1
    right.codes[2, 8:16], right.scales[2, 1] = 0, 0x7E  # each code is the nearest under that scale
    wrong = np.argwhere(check(right).wrong).tolist()
    assert wrong == [*([2, c] for c in range(16, 32)), [7, 2 * at]]


def scaled(values, where, factor):
    values = values.copy()
    values[where] *= factor
    return values


@pytest.mark.parametrize(
    ("where", "factor", "words"),
    [
        (np.s_[:], 0, "all zero"),
        (np.s_[:], 1.25, "about 1.25 times"),
        (np.s_[8:16, 128:], -1, "rows 8 to 15, and in columns 128 to 143"),
        (np.s_[:, 3::8], np.nan, "columns that are 3 modulo 8.\nAll of them are NaN"),
        (np.s_[19, 77], 1.1, "row 19, and in column 77"),
    ],
)
def test_unknown_faults_are_mapped(rng, where, factor, words):
    x, weight, _ = inputs(rng, k=64)
    right = kernel(x, weight)
    got = scaled(right, where, factor)
    report = explain(got, x, weight)
    assert report.cause == "unknown" and words in str(report), report
    assert np.array_equal(report.wrong, got != right)


def test_a_fault_in_one_tile_is_unknown_but_described(rng):
    x, gate, up = inputs(rng, k=64)
    got = kernel(x, gate, up)
    got[:, 128:] = kernel(x, up, gate)[:, 128:]
    report = explain(got, x, gate, up)
    assert report.cause == "unknown" and "(gate_up_swapped)" in report.summary


def test_rows_after_the_last_expert_must_be_zero(rng):
    x, weight, _ = inputs(rng, offsets=OFFSETS)
    got = kernel(x, weight, expert_offsets=OFFSETS)
    got[19, 4] = 1
    report = explain(got, x, weight, expert_offsets=OFFSETS)
    assert report.cause == "unknown" and "Rows from 19 on belong to no expert" in report.summary


def test_values_that_are_not_numbers(rng):
    x, *pair = inputs(rng, k=64, gain=300)
    x[2, 5], x[9] = np.nan, np.inf
    got = kernel(x, *pair, out_dtype="float16")
    report = explain(got, x, *pair)
    assert np.isinf(got[0]).any() and report.ok and "288 more are not judged" in report.summary
    got[3] = np.inf
    assert explain(got, x, *pair).wrong[3].sum() > 72
    with pytest.raises(ValueError, match="no value can be judged"):
        explain(got[9], x[9], *pair)
    assert explain(got[:0], x[:0], *pair).ok


def test_arrays_of_any_library(rng, library):
    x, gate, up = inputs(rng, x_type="nvfp4", offsets=OFFSETS)
    bias = biases(rng, gate)
    options = {"bias": tuple(map(library, bias)), "expert_offsets": library(OFFSETS)}
    for weights, cause in (((gate, up), None), ((gate, shared(up, gate)), "shared_global_scale")):
        got = kernel(x, *weights, bias=bias, expert_offsets=OFFSETS, out_dtype="bfloat16")
        got[19:] = 0
        assert explain(*map(library, (got, x, gate, up)), **options).cause == cause


def test_the_picture_shows_the_map(rng):
    pytest.importorskip("matplotlib")
    x, weight, _ = inputs(rng, k=64)
    right = kernel(x, weight)
    report = explain(scaled(right, np.s_[4:6, 16:32], 2), x, weight)
    assert np.array_equal(report.plot().axes[0].collections[0].get_array().filled(0), report.wrong)
    assert report._repr_png_().startswith(b"\x89PNG") and explain(right, x, weight)._repr_png_() is None


def test_bad_input(rng):
    x, gate, up = inputs(rng, m=2, n=32, k=64)
    got = kernel(x, gate, up)
    for error, words, arguments, options in [
        (ValueError, r"got has shape \(32, 2\), but these inputs give \(2, 32\)", (got.T, x, gate, up), {}),
        (TypeError, "got has dtype int32", (got.view(np.int32), x, gate, up), {}),
        (TypeError, "each half of gate_up", ((got, got), x, gate, up), {}),
        (ValueError, "got is mxfp4", (nvfp4.quantize(got, "mxfp4"), x, gate, up), {}),
        (ValueError, "the weight has K=64", (got, x[:, :32], gate, up), {}),
        (TypeError, "nvfp4.unpack", (got, x, nvfp4.pack(gate, up, backend="reference")), {}),
        (TypeError, "call nvfp4.quantize", (got, x, gate, nvfp4.dequantize(up)), {}),
        (ValueError, "this call has no activation; leave them out", (got, x, gate), {"limit": 7}),
        (ValueError, "these are one matrix", (got, x, gate, up), {"expert_offsets": [2]}),
    ]:
        with pytest.raises(error, match=words):
            explain(*arguments, **options)


@pytest.mark.slow
def test_a_full_size_layer_takes_seconds(rng):
    x, (gate, up) = random_x(rng, 32, 4096), random_pair(rng, 14336, 4096)
    got = reference.gate_up_swiglu(x, *map(blocks_from(lambda c: c % 8), (gate, up)))
    start = time.thread_time()
    assert explain(got, x, gate, up).cause == "scale_not_advanced"
    assert time.thread_time() - start < 30
