"""`pack(..., compute="fp8")`. The tests of kernels take each of its tiles through every option."""

from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4._backends import select
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.formats import E4M3_VALUES
from tests.support import (
    EMULATED,
    RAGGED_K,
    assert_bits,
    assert_same_tensor,
    awkward_values,
    every_product,
    random_pair,
    random_stack,
    random_stacked_pair,
    random_tensor,
    random_x,
)

F32 = {"out_dtype": "float32"}
on_fp8_backends = pytest.mark.parametrize(
    "backend",
    [
        "reference",
        pytest.param("sm90", marks=pytest.mark.gpu("sm90")),
        pytest.param("emulated-sm90", marks=EMULATED),
    ],
    indirect=True,
)


def check(x, parts, backend, library=lambda array: array, **options):
    """Runs the weights' own operation, and requires the oracle's bits and the weights' own bytes."""
    w = nvfp4.pack(*map(library, parts), backend=backend, compute="fp8")
    plan, options = nvfp4.plan(x, w, **options), F32 | options
    got = getattr(nvfp4, plan.op)(library(x), w, **options)
    options.pop("split_k", None)
    assert_bits(got, getattr(reference, plan.op)(x, *parts, summation=plan.summation, **options))
    assert (w.compute, plan.summation.compute) == ("fp8", "fp8")
    for back, part in zip(nvfp4.unpack(w) if w.paired else [nvfp4.unpack(w)], parts, strict=True):
        assert_same_tensor(back, part)
    return to_numpy(got)


@on_fp8_backends
@pytest.mark.parametrize(
    ("format", "scales"),
    [
        ("nvfp4", range(0x80)),
        ("nvfp4", range(0x23)),
        ("nvfp4", [0, 1]),
        ("nvfp4", [0]),
        pytest.param("mxfp4", range(256), marks=pytest.mark.slow_to_emulate),
        pytest.param("mxfp4", [0, 1, 2, 255], marks=pytest.mark.slow_to_emulate),
        pytest.param("mxfp4", range(100, 128), marks=pytest.mark.slow_to_emulate),
    ],
    ids=str,
)
def test_every_code_times_every_scale(backend, format, scales):
    x = nvfp4.quantize(np.eye(32)[8:24], "fp8", global_scale=2.0**-8)
    check(x, [every_product(format, scales)], backend)


@on_fp8_backends
@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        *(pytest.param(d, marks=pytest.mark.slow_to_emulate) for d in ("float16", "float32", "float64")),
    ],
)
def test_tokens_of_every_magnitude_keep_to_themselves(rng, backend, dtype):
    got = check(awkward_values(rng, 16, dtype), [random_tensor(rng, 24, 64)], backend)
    assert np.isnan(got).any(1).nonzero()[0].tolist() == [4, 5]


@on_fp8_backends
def test_a_token_s_values_beside_every_tie_round_as_a_true_quotient_does(rng, backend):
    """The weights are an identity, so each result shows one code. The scales run down into the subnormals."""
    largest = np.float32(rng.uniform(1, 2, 48) * 2.0 ** np.linspace(-138, 120, 48))[:, None]
    ties = (E4M3_VALUES[:126] + E4M3_VALUES[1:127]) / 2 * (largest / np.float32(448))
    beside = [(ties.astype(np.float32).view(np.int32) + step).clip(0).view(np.float32) for step in (-1, 0, 1)]
    x = np.concatenate([*beside, np.tile(largest, 6)], 1) * rng.choice(np.float32([-1, 1]), (48, 384))
    check(x, [nvfp4.quantize(np.eye(384), "fp4", global_scale=1)], backend)


@on_fp8_backends
@pytest.mark.parametrize("k", [16, 528, 4112, 16400])
@pytest.mark.slow_to_emulate
def test_the_largest_value_is_found_anywhere_in_a_long_token(rng, backend, k):
    x = random_x(rng, 3, k)
    x[0, 0], x[1, k // 2], x[2, -1] = 40, -50, 60
    check(x, [random_tensor(rng, 2, k)], backend)


@on_fp8_backends
@pytest.mark.parametrize("kind", ["multiply", "divide"])
def test_fp8_x_is_taken_as_it_is(rng, backend, library, kind):
    x = random_tensor(rng, 5, 80, 0.003, kind, "fp8")
    x.codes[:] &= 0xBF  # Quantizing these again would scale them up.
    check(x, [random_tensor(rng, 24, 80)], backend, library)


@on_fp8_backends
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp4"])
@pytest.mark.slow_to_emulate
def test_gate_up_and_each_expert_have_their_own_shift(rng, backend, format):
    k, offsets = RAGGED_K[format], [2, 2, 7]
    gate, up = random_stacked_pair(rng, 3, 18, k, format)
    gate.scales[0] //= 2
    up.scales[2] //= 4
    x = random_x(rng, 9, k)
    check(x, [gate, up], backend, expert_offsets=offsets)
    check(nvfp4.quantize(x, "fp8", expert_offsets=offsets), [gate, up], backend)


@on_fp8_backends
def test_views_and_batches_give_a_token_the_same_bits(rng, backend, library):
    host, w = random_x(rng, 6, 160), nvfp4.pack(random_tensor(rng, 24, 80), backend=backend, compute="fp8")
    expected, x = nvfp4.gemm(host[:, 80:].copy(), w, split_k=1, **F32), library(host)
    assert_bits(nvfp4.gemm(x[:, 80:], w, split_k=1, **F32), expected)
    assert_bits(nvfp4.gemm(x[4, 80:], w, split_k=1, **F32), expected[4])
    assert_bits(nvfp4.gemm(x.reshape(2, 3, 160)[..., 80:], w, split_k=1, **F32), expected.reshape(2, 3, 24))
    assert nvfp4.gemm(x[:0, 80:], w).shape == (0, 24)


@on_fp8_backends
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "relu2"])
@pytest.mark.parametrize("computes", [("fp8", "fp8"), ("fp8", None)])
@pytest.mark.slow_to_emulate
def test_blocks(rng, backend, library, activation, computes):
    first = random_stacked_pair(rng, 3, 48, 64)[activation == "relu2" :]
    down, routing = (
        random_stack(rng, 3, 64, 48),
        (rng.integers(-1, 3, (5, 2)), rng.random((5, 2), np.float32)),
    )
    packed = [
        nvfp4.pack(*w, backend=backend, compute=c) for w, c in zip((first, [down]), computes, strict=True)
    ]
    adder, parts = "exact" if backend == "reference" else "hopper", (None, *first, down)[-3:]
    options = {
        "activation": activation,
        "summation": [reference.Summation(adder, compute=c) for c in computes],
    }
    for x in (random_x(rng, 5, 64), random_x(rng, 5, 64, "fp8")):
        got = nvfp4.moe(library(x), *packed, *map(library, routing), activation=activation)
        assert_bits(got, reference.moe(x, *parts, *routing, **options))
        got = nvfp4.mlp(library(x), *packed, expert_offsets=[1, 1, 4], activation=activation)
        assert_bits(got, reference.mlp(x, *parts, expert_offsets=[1, 1, 4], **options))


@on_fp8_backends
@pytest.mark.too_big_to_emulate
def test_a_block_stays_near_the_exact_one(rng, backend):
    parts = [
        nvfp4.quantize(rng.standard_normal(shape) / 32) for shape in ((512, 1024), (512, 1024), (64, 512))
    ]
    x, options = random_x(rng, 8, 1024), {"backend": backend, "compute": "fp8"}
    got = nvfp4.mlp(x, nvfp4.pack(*parts[:2], **options), nvfp4.pack(parts[2], **options), **F32)
    exact = reference.mlp(x, *parts, **F32)
    # E4M3 is within 2.7% in the mean square, and six such roundings meet in a result.
    assert 0.02 < np.linalg.norm(got - exact) / np.linalg.norm(exact) < 0.027 * 6**0.5


@on_fp8_backends
def test_bad_arguments(rng, backend):
    q, x = random_tensor(rng, 64, 64), random_x(rng, 2, 64)
    for words, weight, compute in [
        ("compute='FP8' is unknown", q, "FP8"),
        ("not nf4", random_tensor(rng, 8, 64, format="nf4"), "fp8"),
        ("have no sign", replace(q, scales=q.scales | 0x80), "fp8"),
    ]:
        with pytest.raises(ValueError, match=words):
            nvfp4.pack(weight, backend=backend, compute=compute)
    pair, down = (nvfp4.pack(*parts, backend=backend, compute="fp8") for parts in ([q, q], [q]))
    with pytest.raises(ValueError, match="take float or fp8"):
        nvfp4.gemm(nvfp4.quantize(x), down)
    with pytest.raises(ValueError, match="leave out activation_format"):
        nvfp4.mlp(x, pair, down, activation_format="nvfp4")


@pytest.mark.parametrize("name", sorted(set(select.GPU_BACKENDS) - {"sm90"}))
def test_other_backends_refuse_it(rng, name):
    with pytest.raises(ValueError, match=f"backend '{name}' has no compute='fp8'"):
        nvfp4.pack(*random_pair(rng, 8, 64), backend=name, emulate=True, compute="fp8")


@pytest.mark.lengthy
def test_it_is_warmed_up_and_tuned_apart_from_16_bits(rng, idle):
    from tests.nvfp4.api.test_warm_up import block, empty

    first, down = block(rng, compute="fp8")
    nvfp4.warm_up(first, down, max_tokens=40, tune=True)
    idle.late.clear()
    for m in range(1, 41):
        nvfp4.mlp(empty(m, first.shape[1], dtype=("bfloat16", "float16", "float32")[m % 3]), first, down)
    x = empty(40, first.shape[1])
    assert not idle.late and {spec.tile.family for spec in idle.ahead if hasattr(spec, "tile")} == {
        "sm90_fp8"
    }
    assert nvfp4.plan(x, first).tuned and not nvfp4.plan(x, block(rng)[0]).tuned
