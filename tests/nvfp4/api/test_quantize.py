import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4 import QuantizedTensor, reference
from nvfp4.reference.arrays import to_numpy
from tests.support import (
    DTYPES,
    E2M1,
    RECIPES,
    assert_bits,
    assert_same_tensor,
    random_tensor,
    values_at_ties,
)

PEERS = dict(zip(RECIPES, ["modelopt", "compressed_tensors", "torchao", "te_ref", "vllm_ref"], strict=True))


def one_block(quantizer, values, **options):
    """The scale byte and the codes."""
    x = np.pad(np.float32(values), (0, 16 - len(values)))
    q = nvfp4.quantize(quantizer(x), global_scale=1.0, **options)
    return to_numpy(q.scales).item(), reference.unpack_nibbles(to_numpy(q.codes))[: len(values)].tolist()


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_gives_its_library_s_bytes(golden, quantizer, recipe):
    peer, compared = PEERS[recipe], 0
    for path in sorted(golden.glob("quant/*.npz")):
        data = np.load(path)
        if path.name.startswith("degenerate") or peer not in data["peers"]:
            continue
        x = quantizer(data["x"].astype(str(data["x_dtype"])))
        stored = {
            "global_scale": data[f"{peer}.global_scale"],
            "global_kind": str(data[f"{peer}.global_kind"]),
        }
        expected = QuantizedTensor(data[f"{peer}.codes"], data[f"{peer}.scales"], **stored)
        q = nvfp4.quantize(x, recipe=recipe, amax=data["amax"] if path.name.startswith("static") else None)
        assert_same_tensor(q, expected)
        assert_same_tensor(nvfp4.quantize(x, recipe=recipe, **stored), expected)
        if f"{peer}.dequant" in data:
            decoded = nvfp4.dequantize(q, "bfloat16" if recipe == "compressed_tensors" else "float32")
            assert np.array_equal(to_numpy(decoded)[:8].astype(np.float32), data[f"{peer}.dequant"]), (
                path.name
            )
        if recipe == "torchao":
            single = QuantizedTensor(data["torchao_single_level.codes"], data["torchao_single_level.scales"])
            assert_same_tensor(nvfp4.quantize(x, recipe=recipe, global_scale=1), single)
        compared += 1
    assert compared >= 25


def test_ties_go_to_the_even_code(quantizer):
    assert one_block(quantizer, [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]) == (0x38, [0, 2, 2, 4, 4, 6, 6, 7])


def test_codes_use_the_rounded_scale(quantizer):
    assert one_block(quantizer, [6.3, 1.3]) == (0x38, [7, 3])


@pytest.mark.parametrize(("recipe", "code"), list(zip(RECIPES, [2, 2, 3, 3, 3], strict=True)))
def test_division_or_reciprocal(quantizer, recipe, code):
    assert one_block(quantizer, [11.25, 2.34375], recipe=recipe) == (0x3F, [7, code])


@pytest.mark.parametrize(
    ("recipe", "zero", "underflow", "minus_zero"),
    [
        ("modelopt", 0x38, 0x01, 0),
        ("compressed_tensors", 0x20, 0x20, 0),
        ("torchao", 0x08, 0x08, 8),
        ("transformer_engine", 0, 0, 0),
        ("vllm", 0, 0, 0),
    ],
)
def test_edge_cases_of_each_recipe(quantizer, recipe, zero, underflow, minus_zero):
    assert one_block(quantizer, [0], recipe=recipe) == (zero, [0])
    assert one_block(quantizer, [1e-5], recipe=recipe)[0] == underflow
    assert one_block(quantizer, [6, -0.0, -0.1], recipe=recipe) == (0x38, [7, minus_zero, 8])
    assert one_block(quantizer, [3000], recipe=recipe) == (0x7E, [7])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("value", [0, 1e-45, 1e-39])
def test_zeros_and_subnormals_give_finite_scales(quantizer, recipe, value):
    q = nvfp4.quantize(quantizer(np.full((4, 64), value, np.float32)), recipe=recipe)
    assert 0 < float(q.global_scale) < np.inf
    assert to_numpy(q.scales).max() < 0x7F
    assert np.abs(to_numpy(nvfp4.dequantize(q))).max() <= 2 * value


@pytest.mark.parametrize("recipe", RECIPES)
def test_gaussian_error(rng, quantizer, recipe):
    x = rng.standard_normal((3, 100, 1024), np.float32)
    back = to_numpy(nvfp4.dequantize(nvfp4.quantize(quantizer(x), recipe=recipe)))
    assert np.linalg.norm(back - x) / np.linalg.norm(x) == pytest.approx(0.0952, abs=0.001)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_values(rng, quantizer, bad):
    x = rng.standard_normal((2, 150, 1024), np.float32)
    x[1, 20, 35] = x[1, 140, 0] = 0
    clean = nvfp4.quantize(x)
    x[1, 20, 35] = x[1, 140, 0] = bad
    for options in ({}, {"global_scale": 1.0}):
        with pytest.raises(ValueError, match=r"x\[1, 20, 35\] is"):
            nvfp4.quantize(quantizer(x), check_finite=True if quantizer.on_gpu else None, **options)
    clean.scales[1, 20, 2] = clean.scales[1, 140, 0] = 0x7F
    clean.codes[1, 20, 16:24] = clean.codes[1, 140, :8] = 0
    assert_same_tensor(nvfp4.quantize(quantizer(x), check_finite=None if quantizer.on_gpu else False), clean)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["multiply", "divide"])
def test_a_given_global_keeps_its_bits_and_kind(rng, quantizer, recipe, kind):
    x = rng.standard_normal((8, 64), np.float32)
    given = np.float32(0.0019 if kind == "multiply" else 521.7)
    q = nvfp4.quantize(quantizer(x), recipe=recipe, global_scale=given, global_kind=kind)
    assert (q.global_scale, q.global_kind) == (given, kind)
    assert np.linalg.norm(to_numpy(nvfp4.dequantize(q)) - x) < 0.12 * np.linalg.norm(x)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
def test_the_gpu_gives_the_oracle_s_bytes(rng, gpu_library, recipe, dtype):
    width = np.dtype(dtype).itemsize
    any_bits = rng.integers(0, 256, (67, 272 * width), np.uint8).view(dtype)
    spread = np.ldexp(rng.standard_normal((301, 17, 16)), rng.integers(-22, 4, (301, 17, 1))).reshape(301, -1)
    scalings = [1, 1e-3] if dtype == "float16" else [1, 1e-34, 1e-38, 1e36]
    for x in [any_bits, *((spread * factor).astype(dtype) for factor in scalings)]:
        for options in [
            {},
            {"amax": 3.3},
            {"amax": 0},
            {"global_scale": 0.37},
            {"global_scale": 1e-38},
            {"global_scale": 3e38, "global_kind": "divide"},
        ]:
            expected = reference.quantize(x, recipe=recipe, check_finite=False, **options)
            assert_same_tensor(nvfp4.quantize(gpu_library(x), recipe=recipe, **options), expected)
            scalars = {k: v if k == "global_kind" else gpu_library(np.float32(v)) for k, v in options.items()}
            assert_same_tensor(nvfp4.quantize(gpu_library(x), recipe=recipe, **scalars), expected)


@pytest.mark.parametrize("name", ["amax", "global_scale"])
@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_a_bad_scalar_on_the_gpu_spoils_every_block(gpu_library, name, value):
    q = nvfp4.quantize(gpu_library(np.ones((2, 32), np.float32)), **{name: gpu_library(np.float32(value))})
    assert (to_numpy(q.scales) == 0x7F).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["multiply", "divide"])
def test_dequantize_every_code_under_every_scale_byte(library, dtype, kind):
    scales = np.arange(256, dtype=np.uint8)[:, None]
    q = QuantizedTensor(
        np.tile(reference.pack_nibbles(np.arange(16)), (256, 1)), scales, 0.37, global_kind=kind
    )
    steps = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    expected = np.float32(E2M1) * (
        steps * np.float32(0.37) if kind == "multiply" else steps / np.float32(0.37)
    )
    expected = expected.astype(dtype)
    expected[[0x7F, 0xFF]] = (
        np.uint32(0x7FFFFFFF).view(np.float32) if dtype == "float32" else np.uint16(0x7FFF).view(dtype)
    )
    got = nvfp4.dequantize(library(q), dtype)
    assert library.owns(got)
    assert_bits(got, expected)


@pytest.mark.parametrize("shape", [(16,), (0, 32), (2, 0, 16), (2, 3, 48)])
def test_shapes(rng, library, shape):
    x = rng.standard_normal(shape, np.float32).astype("bfloat16")
    q = nvfp4.quantize(library(x))
    assert q.shape == shape and library.owns(q.codes) and library.owns(q.scales)
    assert_same_tensor(q, reference.quantize(x))
    assert tuple(nvfp4.dequantize(q).shape) == shape


def test_views(rng, library):
    x = rng.standard_normal((32, 4, 65), np.float32)
    for view in [lambda a: a[..., 1:], lambda a: a.swapaxes(0, 2), lambda a: a.reshape(-1)[1:65]]:
        assert_same_tensor(nvfp4.quantize(view(library(x))), reference.quantize(view(x).copy()))
    q = random_tensor(rng, 6, 64)
    moved = library(q)
    cut = QuantizedTensor(moved.codes[1::2, 8:], moved.scales[1::2, 1:], q.global_scale)
    assert_bits(nvfp4.dequantize(cut), reference.dequantize(q)[1::2, 16:])


def test_extra_memory_does_not_grow_with_the_tensor():
    x = np.broadcast_to(np.linspace(-1, 1, 4096, dtype=np.float32), (2, 4096, 4096))
    tracemalloc.start()
    q = nvfp4.quantize(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - q.codes.nbytes - q.scales.nbytes < x.nbytes // 3


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones((2, 100)), {}, ValueError, "K=100 is not a positive multiple of 16; pad K to 112"),
        (np.ones((2, 0)), {}, ValueError, "K=0"),
        (np.ones(16, int), {}, TypeError, "dtype int64"),
        (np.array(1.0), {}, ValueError, "scalar"),
        (np.ones(16), {"format": "int4"}, ValueError, "format='int4' is unknown"),
        (np.ones(16), {"recipe": "awq"}, ValueError, "recipe='awq' is unknown; use one of 'modelopt'"),
        (np.ones(16), {"amax": 1, "global_scale": 1}, ValueError, "only one"),
        (np.ones(16), {"amax": -1}, ValueError, "amax=-1"),
        (np.ones(16), {"amax": np.nan}, ValueError, "amax=nan"),
        (np.ones(16), {"amax": "big"}, TypeError, "amax='big'"),
        (np.ones(16), {"global_scale": 0}, ValueError, "global_scale=0"),
        (np.ones(16), {"global_scale": 1e39}, ValueError, "global_scale=inf"),
        (np.ones(16), {"global_scale": [1, 2]}, ValueError, "single number"),
        (np.ones(16), {"global_scale": 1e-44, "recipe": "vllm"}, ValueError, "no float32 reciprocal"),
        (np.ones(16), {"global_kind": "divide"}, ValueError, "none was given"),
    ],
)
def test_bad_arguments(quantizer, x, options, error, message):
    with pytest.raises(error, match=message):
        nvfp4.quantize(quantizer(x), **options)


def test_quantized_tensor_checks_its_parts():
    codes, scales = np.zeros((4, 16), np.uint8), np.zeros((4, 2), np.uint8)
    assert QuantizedTensor(codes, scales.view(ml_dtypes.float8_e4m3fn)).scales.dtype == np.uint8
    with pytest.raises(ValueError, match=r"need \(4, 2\)"):
        QuantizedTensor(codes, scales.T)
    with pytest.raises(TypeError, match="scales has dtype float32"):
        QuantizedTensor(codes, scales.astype(np.float32))
    with pytest.raises(ValueError, match="K=24"):
        QuantizedTensor(codes[:, :12], scales)
    with pytest.raises(ValueError, match="global_scale=-1"):
        QuantizedTensor(codes, scales, -1)
    with pytest.raises(ValueError, match="global_kind='add'"):
        QuantizedTensor(codes, scales, global_kind="add")


@pytest.mark.parametrize("blocks", [1, 127, 129, 511, 513, 3000])
def test_dequantize_ragged_sizes(rng, gpu_library, blocks):
    q = random_tensor(rng, blocks, 16)
    assert_bits(nvfp4.dequantize(gpu_library(q), "bfloat16"), reference.dequantize(q, "bfloat16"))


def test_pickles_keep_their_class_path_and_fields(rng):
    """Users store tensors with pickle and torch.save, so moving the class or a field would break them."""
    q = random_tensor(rng, 2, 32, kind="divide")
    _, (kind,), state, *_ = q.__reduce_ex__(4)
    assert (kind.__module__, kind.__name__) == ("nvfp4.reference.tensor", "QuantizedTensor")
    released = {"codes", "scales", "global_scale", "format", "global_kind", "expert_offsets"}
    assert set(state) == released | {"flat_shape"}
    assert_same_tensor(pickle.loads(pickle.dumps(q)), q)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["modelopt", "compressed_tensors"])
def test_a_gpu_divides_as_the_cpu_does(rng, gpu_library, recipe):
    x, options = values_at_ties(rng, 5000)
    if recipe == "compressed_tensors":
        options |= {
            "global_scale": 1 / np.maximum(options["global_scale"], 2.0**-127),
            "global_kind": "divide",
        }
    got = nvfp4.quantize(gpu_library(x), recipe=recipe, **options)
    assert_same_tensor(got, nvfp4.quantize(x, recipe=recipe, **options))
