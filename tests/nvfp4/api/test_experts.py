"""Tensors [E, N, K] with a global scale for each expert."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from nvfp4 import QuantizedTensor, reference
from tests.support import (
    DTYPES,
    Library,
    assert_bits,
    assert_same_tensor,
    exact_tensor,
    random_tensor,
    random_x,
)


@pytest.fixture
def experts(rng):
    """Their scales take 15 bytes each, so that later experts of a stack are misaligned."""
    return [random_tensor(rng, 5, 48, kind="divide") for _ in range(3)]


@pytest.mark.parametrize("count", [1, 3])
def test_stack_and_index_keep_every_bit(library, experts, count):
    experts = experts[:count]
    q = nvfp4.stack(map(library, experts))
    assert (q.shape, q.global_kind) == ((count, 5, 48), "divide")
    assert library.owns(q.codes) and library.owns(q.scales)
    assert_bits(q.global_scale, np.float32([expert.global_scale for expert in experts]))
    for actual, expected in zip(q, experts, strict=True):
        assert_same_tensor(actual, expected)
    assert_same_tensor(q[np.int32(-1)], experts[-1])
    assert_same_tensor(pickle.loads(pickle.dumps(q))[count - 1], experts[-1])
    assert "global_scale=<one for each expert>" in repr(q)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "expected"), [("multiply", [3, 6, 0.75]), ("divide", [3, 1.5, 12])])
@pytest.mark.parametrize("moved", [False, True])
def test_each_expert_is_decoded_with_its_own_global(library, dtype, kind, expected, moved):
    signs = np.float32([1, -1, 1]).reshape(3, 1, 1) * np.ones((3, 5, 48), np.float32)
    q, factors = library(exact_tensor(3 * signs, kind=kind)), np.float32([1, 2, 0.25])
    values = nvfp4.dequantize(replace(q, global_scale=library(factors) if moved else factors), dtype)
    assert library.owns(values)
    assert_bits(values, (signs * np.float32(expected)[:, None, None]).astype(dtype))


def test_globals_that_were_found_beside_the_data(rng, library):
    weights = [random_x(rng, 5, 48, "float32") * size for size in (1, 7, 300)]
    expected = [reference.quantize(weight) for weight in weights]
    q = nvfp4.stack([library(expected[0]), *(nvfp4.quantize(library(weight)) for weight in weights[1:])])
    assert library.owns(q.global_scale) if library.on_gpu else isinstance(q.global_scale, np.ndarray)
    assert_bits(nvfp4.dequantize(q), np.stack([reference.dequantize(expert) for expert in expected]))


def test_an_expert_is_ready_for_pack(backend, library):
    q = nvfp4.stack([library(exact_tensor(np.ones((144, 64)), global_scale=2**e)) for e in range(3)])
    for e, expected in enumerate([64, 128, 256]):
        y = nvfp4.gemm(np.ones((1, 64), np.float32), nvfp4.pack(q[e], backend=backend))
        assert_bits(y, np.full((1, 144), expected, np.float32))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)], ids=str)
def test_one_global_may_serve_every_expert(library, experts, shape):
    q = replace(nvfp4.stack(map(library, experts)), global_scale=library(np.full(shape, 3, np.float32)))
    assert_same_tensor(q[2], replace(experts[2], global_scale=3))


def test_a_batch_of_one_is_an_ordinary_x(backend, library):
    x = replace(library(exact_tensor(np.ones((1, 2, 64)))), global_scale=library(np.float32([0.5])))
    w = nvfp4.pack(exact_tensor(np.ones((3, 64))), backend=backend)
    assert_bits(nvfp4.gemm(x, w), np.full((1, 2, 3), 32, np.float32))


def test_host_globals_are_copied(experts):
    factors = np.float32([1, 2, 3])
    q = replace(nvfp4.stack(experts), global_scale=factors)
    factors[:] = 0
    assert q.global_scale.tolist() == [1, 2, 3]


def test_dense_products_refuse_a_global_for_each_expert(experts):
    q, one = nvfp4.stack(experts), experts[0]
    single, pair = nvfp4.pack(one, backend="reference"), nvfp4.pack(one, one, backend="reference")
    calls = [
        (nvfp4.gemm, q, single),
        *((f, q, pair) for f in (nvfp4.gate_up, nvfp4.gate_up_swiglu, nvfp4.plan, nvfp4.verify)),
        *((f, q, one) for f in (reference.matmul, reference.gemm, reference.error_bound)),
        *((f, one, q) for f in (reference.matmul, reference.error_bound)),
        *((f, q, one, one) for f in (reference.gate_up, reference.gate_up_swiglu)),
    ]
    for function, *arguments in calls:
        with pytest.raises(ValueError, match=r"each of 3 experts.*q\[e\]"):
            function(*arguments)
    for function, *weights in [
        (reference.gemm, q),
        (reference.gate_up, q, q),
        (reference.gate_up_swiglu, q, q),
    ]:
        with pytest.raises(ValueError, match=r"stack of 3 experts.*q\[e\]"):
            function(one, *weights)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        *(([1, bad, 1], ValueError, "expert 1 has") for bad in (0, -1, np.inf, np.nan, 1e39, 1e-50)),
        ([1, None, 1], TypeError, "not a real number"),
        ([1, 2], ValueError, r"shape \(2,\).*E=3"),
        (np.ones((3, 2)), ValueError, "E=3"),
        (np.ones((1, 3, 1)), ValueError, "E=3"),
    ],
)
def test_bad_globals(experts, value, error, message):
    with pytest.raises(error, match=message):
        replace(nvfp4.stack(experts), global_scale=value)


def test_only_a_stack_has_a_global_for_each_index(experts):
    with pytest.raises(ValueError, match="single number"):
        QuantizedTensor(experts[0].codes, experts[0].scales, np.ones(5))


def test_globals_on_a_gpu_must_be_float32(gpu_library, experts):
    with pytest.raises(TypeError, match="dtype float64"):
        replace(nvfp4.stack(map(gpu_library, experts)), global_scale=gpu_library(np.ones(3)))


def test_bad_indices(experts):
    q = nvfp4.stack(experts)
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"no expert {index} among E=3"):
            q[index]
    for index in (slice(2), (0, 1), 1.0, True, [0]):
        with pytest.raises(TypeError, match="pass an integer"):
            q[index]
    with pytest.raises(TypeError, match=r"shape \(5, 48\)"):
        q[0][0]


def test_bad_stacks(rng, experts):
    first = experts[0]
    for given, error, message in [
        (first, TypeError, "pass a list"),
        ([], ValueError, "empty"),
        ([first, first.codes], TypeError, r"experts\[1\] is a ndarray"),
        ([nvfp4.stack(experts)], ValueError, "must be a matrix"),
        ([nvfp4.quantize(np.ones((5, 48)), expert_offsets=[2, 5])], ValueError, "each group of rows"),
        ([first, random_tensor(rng, 1, 48, kind="divide")], ValueError, r"\[1\] has shape \(1, 48\)"),
        ([first, random_tensor(rng, 5, 48)], ValueError, "global_kind='multiply'"),
    ]:
        with pytest.raises(error, match=message):
            nvfp4.stack(given)


def test_a_grouped_part_with_one_global_can_be_stacked(rng):
    x = rng.standard_normal((5, 48))
    grouped = nvfp4.quantize(x, expert_offsets=[2, 4], global_scale=0.01)
    stacked = nvfp4.stack([nvfp4.quantize(x), grouped])
    assert np.array_equal(nvfp4.dequantize(stacked[1]), nvfp4.dequantize(grouped))


def test_experts_must_be_together(experts):
    with pytest.raises(ValueError, match=r"experts\[1\].codes is a torch array"):
        nvfp4.stack([experts[0], Library("torch-cpu")(experts[1])])
