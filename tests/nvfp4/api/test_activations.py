"""The activations other than SwiGLU, through every public function. A new one is a line of `TEXTBOOK`."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4.reference.activation import ACTIVATIONS
from tests.nvfp4.checking import kernels
from tests.support import (
    DTYPES,
    assert_bits,
    exact_tensor,
    random_pair,
    random_stack,
    random_stacked_pair,
    random_tensor,
    random_x,
    run_and_compare,
)


def geglu(gate, up, keep=np.asarray):
    """`keep` rounds each step, as an eager framework does."""
    inner = keep(gate + keep(0.044715 * keep(keep(gate * gate) * gate)))
    tanh = keep(np.tanh(keep(0.7978845608028654 * inner)))
    return keep(keep(keep(0.5 * gate) * keep(1 + tanh)) * up)


def relu2(y, keep=np.asarray):
    return keep(np.where(y > 0, y, 0) ** 2)


TEXTBOOK = {"geglu": geglu, "relu2": relu2}
each_activation = pytest.mark.parametrize("name", TEXTBOOK)
N, K = 48, 80


def weights_for(rng, name, experts=None):
    pair = random_stacked_pair(rng, experts, N, K) if experts else random_pair(rng, N, K)
    return pair[: ACTIVATIONS[name].inputs]


def bias_for(rng, parts):
    biases = tuple(rng.standard_normal((len(parts), *parts[0].shape[:-1]), np.float32))
    return biases if len(parts) == 2 else biases[0]


def call_of(name):
    """Returns the public function's name, and the options that choose the activation."""
    return (f"gate_up_{name}", {}) if ACTIVATIONS[name].inputs == 2 else ("gemm", {"activation": name})


def projections(x, parts):
    return [x.astype(np.float64) @ nvfp4.dequantize(q).astype(np.float64).T for q in parts]


def test_no_activation_is_left_out():
    assert {"swiglu", *TEXTBOOK} == set(ACTIVATIONS)


@each_activation
def test_the_oracle_follows_the_textbook(rng, name):
    (op, options), parts, x = call_of(name), weights_for(rng, name), random_x(rng, 9, K)
    hidden, down = TEXTBOOK[name](*projections(x, parts)), random_tensor(rng, 24, N)
    got = getattr(reference, op)(x, *parts, out_dtype="float32", **options)
    np.testing.assert_allclose(got, hidden, rtol=1e-5, atol=1e-6)

    (truth,) = projections(hidden, [down])
    got = reference.mlp(x, *(None, *parts)[-2:], down, activation=name, out_dtype="float32")
    assert np.linalg.norm(got - truth) < 0.005 * np.linalg.norm(truth)


@each_activation
def test_a_dense_call_has_the_oracle_s_bits(rng, backend, name):
    (op, options), parts, x = call_of(name), weights_for(rng, name), random_x(rng, 5, K, "nvfp4")
    got = run_and_compare(op, x, parts, backend, **options)
    w = nvfp4.pack(*parts, backend=backend)
    report = nvfp4.verify(x, w, activation=name, result=got)
    assert report and name in str(report)
    assert (report.plan.op, report.plan.activation) == (op, name)
    assert not nvfp4.verify(x, w, result=got)


@each_activation
@pytest.mark.slow_to_emulate
def test_experts_with_a_bias_and_nvfp4_results(rng, backend, name):
    (op, options), parts = call_of(name), weights_for(rng, name, experts=3)
    options |= {"expert_offsets": [4, 4, 11], "out_dtype": "nvfp4", "out_global_scale": [0.002, 1, 0.03]}
    for x_dtype in ("float16", "nvfp4"):
        run_and_compare(op, random_x(rng, 13, K, x_dtype), parts, backend, bias_for(rng, parts), **options)


@each_activation
@pytest.mark.slow_to_emulate
def test_any_bits_in_the_epilogue(rng, kernel_backend, name):
    """Zero weights and a bias put chosen float32 values into the epilogue."""
    special = np.float32([0, np.inf, -np.inf, np.nan, 1e-45, 1e-23, -10, -10.1, 2e19, -2e19, 3e38, 256])
    any_bits = rng.integers(0, 2**32, (2, 500), np.uint32).view(np.float32)
    pairs = np.stack(np.meshgrid(special, special)).reshape(2, -1)
    bias = np.concatenate([pairs, any_bits, 4 * rng.standard_normal((2, 500), np.float32)], 1)
    (op, options), inputs = call_of(name), ACTIVATIONS[name].inputs
    parts, x = [exact_tensor(np.zeros((bias.shape[1], 16)))] * inputs, np.ones((1, 16), "bfloat16")
    bias = tuple(bias) if inputs == 2 else bias[0]
    run_and_compare(op, x, parts, kernel_backend, bias, out_dtype="float32", **options)


@each_activation
@pytest.mark.parametrize("held", [{}, {"activation_format": "nvfp4", "hidden_global_scale": 0.01}], ids=str)
@pytest.mark.slow_to_emulate
def test_mlp_and_moe(rng, backend, name, held):
    x, routes = random_x(rng, 6, K), (rng.integers(-1, 3, (6, 2)), rng.random((6, 2), np.float32))
    for block, experts, routing in (("mlp", None, ()), ("moe", 3, routes)):
        parts = weights_for(rng, name, experts)
        down = random_stack(rng, experts, 32, N) if experts else random_tensor(rng, 32, N)
        bias, options = bias_for(rng, parts), {"activation": name, **held}
        packed = nvfp4.pack(*parts, bias=bias, backend=backend), nvfp4.pack(down, backend=backend)
        got = getattr(nvfp4, block)(x, *packed, *routing, split_k=1, **options)
        sample, offsets = nvfp4.quantize(x) if held else x, [0] * experts if experts else None
        options["summation"] = nvfp4.plan(sample, packed[0], split_k=1, expert_offsets=offsets).summation
        gate_and_up = (None, *parts)[-2:]
        assert_bits(got, getattr(reference, block)(x, *gate_and_up, down, *routing, bias=bias, **options))


@each_activation
def test_a_repeated_call_keeps_its_own_activation(rng, gpu_backend, gpu_library, name):
    (op, options), parts, x = call_of(name), weights_for(rng, name), gpu_library(random_x(rng, 5, K))
    w, default = nvfp4.pack(*parts, backend=gpu_backend), nvfp4.gate_up_swiglu if op != "gemm" else nvfp4.gemm
    for _ in range(2):
        assert nvfp4.verify(x, w, result=default(x, w))
        assert nvfp4.verify(x, w, activation=name, result=getattr(nvfp4, op)(x, w, **options))


@each_activation
@pytest.mark.parametrize("between", DTYPES)
def test_explain_accepts_other_people_s_kernels(rng, name, between):
    parts, keep = weights_for(rng, name), kernels.to(between)
    for gain in (0.01, 1, 3):
        x = (gain * random_x(rng, 200, K, "float32")).astype("bfloat16")
        with np.errstate(over="ignore"):  # A cube can overflow float16, and its tanh is still right.
            got = TEXTBOOK[name](*(keep(kernels.blas(x, q)) for q in parts), keep=keep)
        report = nvfp4.explain(got, x, *parts, activation=name)
        assert report, report


@each_activation
def test_explain_finds_a_wrong_activation_and_the_usual_faults(rng, name):
    parts, x = weights_for(rng, name), random_x(rng, 20, K)
    right, other = TEXTBOOK[name](*projections(x, parts)), kernels.kernel(x, *parts)
    assert f"the activation is {name}; if that is meant" in nvfp4.explain(right, x, *parts).summary
    words = "the activation is swiglu" if len(parts) == 2 else "the activation is left out"
    assert words in nvfp4.explain(other, x, *parts, activation=name).summary

    cut = np.where(np.arange(K) < 64, x, 0)
    report = nvfp4.explain(TEXTBOOK[name](*projections(cut, parts)), x, *parts, activation=name)
    assert report.cause == "k_tail_dropped"


@each_activation
def test_what_does_not_suit_the_activation_is_refused(rng, name):
    pair, x, down = random_pair(rng, N, K), random_x(rng, 2, K), random_tensor(rng, 16, N)
    inputs = ACTIVATIONS[name].inputs
    right, wrong = pair[:inputs], pair[: 3 - inputs]
    w_right, w_wrong, w_down = (nvfp4.pack(*q, backend="reference") for q in (right, wrong, [down]))
    got = np.zeros((2, N), np.float32)

    def calls(parts, w, **options):
        yield lambda: nvfp4.plan(x, w, **options)
        yield lambda: nvfp4.mlp(x, w, w_down, **options)
        yield lambda: reference.mlp(x, *(None, *parts)[-2:], down, **options)
        yield lambda: nvfp4.explain(got, x, *parts, **options)

    for arguments, options, message in (
        (
            (wrong, w_wrong),
            {"activation": name},
            f"activation='{name}' takes (one weight|a gate and up pair)",
        ),
        ((right, w_right), {"activation": name, "limit": 7}, "limit=7, .* describe SwiGLU"),
        ((right, w_right), {"activation": "gelu"}, f"activation='gelu'.*{name}"),
    ):
        for call in calls(*arguments, **options):
            with pytest.raises(ValueError, match=message):
                call()


def test_an_operation_cannot_take_another_s_activation(rng):
    w = nvfp4.pack(*random_pair(rng, N, K), backend="reference")
    for op in ("gate_up", "gate_up_swiglu"):
        with pytest.raises(ValueError, match=f"belongs to gate_up_geglu, not to {op}"):
            nvfp4.plan(random_x(rng, 2, K), w, op=op, activation="geglu")
