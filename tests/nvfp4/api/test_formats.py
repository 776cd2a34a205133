"""Quantizing to MXFP4, FP4, FP8 and NF4, on the CPU and on a GPU."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4 import QuantizedTensor, reference
from nvfp4.reference.arrays import to_numpy
from tests.support import DTYPES, OTHER_RECIPES, assert_bits, assert_same_tensor, awkward_values


def golden_cases(golden, peer):
    cases = [
        np.load(path) for path in sorted((golden / "quant").glob("*.npz")) if "degenerate" not in path.name
    ]
    cases = [case for case in cases if peer in case["peers"]]
    assert len(cases) > 15
    return [(case, case["x"].astype(str(case["x_dtype"]))) for case in cases]


@pytest.mark.parametrize("rule", ["floor", "rceil", "even"])
def test_mxfp4_has_torchao_s_bytes(golden, quantizer, rule):
    for case, x in golden_cases(golden, f"mxfp4_{rule}"):
        q = nvfp4.quantize(quantizer(x), "mxfp4", recipe=rule)
        assert_bits(q.scales, case[f"mxfp4_{rule}.scales"])
        assert_bits(q.codes, case[f"mxfp4_{rule}.codes"])
        np.testing.assert_array_equal(to_numpy(nvfp4.dequantize(q))[:8], case[f"mxfp4_{rule}.dequant"])


def test_nf4_has_bitsandbytes_s_bytes(golden, quantizer):
    for case, x in golden_cases(golden, "nf4"):
        q = nvfp4.quantize(quantizer(x), "nf4")
        assert q.shape == x.shape
        assert_bits(to_numpy(q.scales).ravel(), case["nf4.scales"])
        assert_bits(to_numpy(q.codes).ravel(), case["nf4.codes"])
        values = to_numpy(nvfp4.dequantize(q, x.dtype)).astype(np.float32)
        np.testing.assert_array_equal(values[:8], case["nf4.dequant"])


@pytest.mark.parametrize(
    ("largest", "floor", "rceil", "even"),
    [(4, 0, 0, 0), (6, 0, 0, 0), (6.5, 0, 1, 0), (7, 0, 1, 1), (3, -1, -1, -1), (0, -127, -127, -127)],
)
def test_the_three_scale_rules(quantizer, largest, floor, rceil, even):
    x = quantizer(np.pad(np.float32([-largest]), (31, 0)))
    for rule, exponent in {"floor": floor, "rceil": rceil, "even": even, None: floor}.items():
        assert to_numpy(nvfp4.quantize(x, "mxfp4", recipe=rule).scales).tolist() == [127 + exponent]


@pytest.mark.parametrize(
    ("format", "dtype", "largest"),
    [("fp4", ml_dtypes.float4_e2m1fn, 6), ("fp8", ml_dtypes.float8_e4m3fn, 448)],
)
def test_formats_with_one_scale_round_as_ml_dtypes_does(rng, quantizer, format, dtype, largest):
    x = np.ldexp(rng.standard_normal((50, 48)), rng.integers(-16, 3, (50, 48))).astype(np.float32)
    g = np.abs(x).max() / np.float32(largest)
    q = nvfp4.quantize(quantizer(x), format)
    assert to_numpy(q.global_scale) == g and tuple(q.scales.shape) == (50, 0) and q.shape == x.shape
    assert_bits(nvfp4.dequantize(q), (x / g).astype(dtype).astype(np.float32) * g)
    clipped = nvfp4.quantize(quantizer(x), format, amax=0.01)
    assert to_numpy(nvfp4.dequantize(clipped)).max() == pytest.approx(0.01)


def test_nf4_blocks_straddle_rows_with_the_even_value_high(quantizer):
    x = np.zeros((3, 23), np.float32)
    x[0, :3], x[2, 17], x[2, 22] = [2, -2, 1.1], -0.55, -8
    q = nvfp4.quantize(quantizer(x), "nf4")
    assert (q.shape, q.flat_shape, tuple(q.codes.shape)) == ((3, 23), (3, 23), (35,))
    assert to_numpy(q.scales).tolist() == [2, 8]
    assert to_numpy(q.codes)[[0, 1, 31, 34]].tolist() == [0xF0, 0xD7, 0x74, 0x07]
    x[0, 2], x[2, 17] = 2 * 0.562617, 2 * -0.28444138
    assert_bits(nvfp4.dequantize(q), x)


@pytest.mark.parametrize("shape", [(1,), (7, 9), (2, 3, 100), (4001, 99), (0, 5), (5, 128)])
def test_nf4_of_any_shape_is_that_of_one_long_row(rng, quantizer, shape):
    x = rng.standard_normal(shape).astype("bfloat16")
    q, row = nvfp4.quantize(quantizer(x), "nf4"), x.reshape(-1) if x.size else x
    flat = reference.quantize(row, "nf4")
    again = QuantizedTensor(flat.codes[..., None], flat.scales, format="nf4", flat_shape=shape)
    assert_same_tensor(q, again)
    assert_bits(nvfp4.dequantize(q, "float16"), reference.dequantize(flat, "float16").reshape(shape))
    assert pickle.loads(pickle.dumps(again)).shape == shape


@pytest.mark.parametrize(("format", "spoiled"), [("mxfp4", 32), ("nf4", 64), ("fp8", 1), ("fp4", 0)])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_value_raises_or_spoils_only_its_block(rng, quantizer, format, spoiled, bad):
    x = rng.standard_normal((3, 128), np.float32)
    x[1, 70] = bad
    with pytest.raises(ValueError, match=r"x\[1, 70\]"):
        nvfp4.quantize(quantizer(x), format, check_finite=True)
    values = to_numpy(nvfp4.dequantize(nvfp4.quantize(quantizer(x), format, check_finite=False)))
    assert np.isnan(values).sum() == np.isnan(values[1, 64:]).sum() == spoiled
    assert np.abs(values - x)[[0, 2]].max() < 1


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "recipe"), OTHER_RECIPES)
@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
def test_a_gpu_gives_the_cpu_s_bytes_and_values(rng, gpu_library, format, recipe, dtype):
    x, choices = awkward_values(rng, 3000, dtype), [{}]
    choices += [] if format == "nf4" else [{"expert_offsets": [5, 5, 2990]}]
    if format in ("fp4", "fp8"):
        choices += [{"amax": 3.0}, *({"global_scale": g, "global_kind": "divide"} for g in (1, 3e38, 1e-38))]
    for options in choices:
        expected = nvfp4.quantize(x, format, recipe=recipe, check_finite=False, **options)
        q = nvfp4.quantize(gpu_library(x), format, recipe=recipe, **options)
        assert_same_tensor(q, expected)
        for result in DTYPES:
            assert_bits(nvfp4.dequantize(q, result), nvfp4.dequantize(expected, result))


@pytest.mark.parametrize("format", ["mxfp4", "fp4", "nf4"])
def test_stacks_keep_each_expert(rng, library, format):
    experts = [nvfp4.quantize(library(rng.standard_normal((3, 64)) * size), format) for size in (1, 50)]
    stacked = nvfp4.stack(experts)
    assert stacked.shape == (2, 3, 64) and stacked[1].format == format
    assert_bits(nvfp4.dequantize(stacked), np.stack([to_numpy(nvfp4.dequantize(q)) for q in experts]))


def test_a_tensor_stored_before_it_had_a_flat_shape_opens(rng):
    q = nvfp4.quantize(rng.standard_normal((2, 32)))
    del q.__dict__["flat_shape"]
    assert_bits(nvfp4.dequantize(pickle.loads(pickle.dumps(q))), nvfp4.dequantize(q))


X, BYTES = np.ones((2, 64), np.float32), np.zeros((2, 32), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nvfp4.quantize(X[:, :48], "mxfp4"), "K=48 .* multiple of 32"),
        (lambda: nvfp4.quantize(X[:, :24], "fp8"), "K=24 .* multiple of 16"),
        (lambda: nvfp4.quantize(X, "mxfp4", recipe="modelopt"), "'floor', 'rceil', 'even'"),
        (lambda: nvfp4.quantize(X, recipe="floor"), "'modelopt'"),
        (lambda: nvfp4.quantize(X, "fp4", recipe="floor"), "no choice of recipe"),
        (lambda: nvfp4.quantize(X, "mxfp4", amax=1), "no global scale"),
        (lambda: nvfp4.quantize(X, "nf4", global_scale=1), "no global scale"),
        (lambda: nvfp4.quantize(X, "nf4", expert_offsets=[2]), "for weights"),
        (lambda: QuantizedTensor(BYTES, BYTES[:, :4], format="mxfp4"), r"need \(2, 2\)"),
        (lambda: QuantizedTensor(BYTES, BYTES[:, :4], format="fp4"), "pass None"),
        (lambda: QuantizedTensor(BYTES, BYTES[:, :1], format="nf4"), "float32"),
        (lambda: QuantizedTensor(BYTES, X[:, :1], format="nf4", flat_shape=(3, 64)), "need 96 and 3"),
        (lambda: QuantizedTensor(BYTES, BYTES[:, :4], flat_shape=(2, 64)), "for NF4"),
        (lambda: nvfp4.stack([nvfp4.quantize(X), nvfp4.quantize(X, "fp4")]), "one format"),
        (lambda: nvfp4.stack([nvfp4.quantize(X[:, :32], "nf4")]), "multiple of 64"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
