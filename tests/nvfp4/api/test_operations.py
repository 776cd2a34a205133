from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nvfp4
from nvfp4 import reference
from nvfp4.reference.arrays import to_numpy
from tests.support import assert_bits, random_pair, random_tensor, random_x, run_and_compare


@pytest.fixture
def w(rng, backend):
    return nvfp4.pack(*random_pair(rng, 24, 64), backend=backend)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1, 70), st.integers(1, 300), st.integers(1, 70), st.none() | st.integers(1, 8), st.booleans()
)
@pytest.mark.slow_to_emulate
def test_any_shape_gives_the_oracle_s_bits(backend, m, n, blocks, split_k, quantized):
    rng, k = np.random.default_rng([m, n]), 16 * blocks
    x = random_x(rng, m, k, "nvfp4" if quantized else "bfloat16")
    run_and_compare(
        "gate_up_swiglu", x, random_pair(rng, n, k), backend, split_k=split_k, out_dtype="float32"
    )


@pytest.mark.parametrize(
    ("x_dtype", "out_dtype"),
    [
        ("bfloat16", "bfloat16"),
        ("float16", "float16"),
        ("float32", "float32"),
        ("float64", "float32"),
        ("nvfp4", "float32"),
    ],
)
def test_results_come_back_in_x_s_library(rng, backend, library, x_dtype, out_dtype):
    pair = [library(q) for q in random_pair(rng, 24, 64)]
    bias = (library(rng.standard_normal(24, np.float32).astype("bfloat16")), None)
    got = run_and_compare("gate_up_swiglu", library(random_x(rng, 5, 64, x_dtype)), pair, backend, bias)
    assert library.owns(got) and to_numpy(got).dtype == out_dtype


def test_wide_floats_are_rounded_to_bfloat16(rng, backend, library):
    x, w = rng.standard_normal((5, 64)), nvfp4.pack(random_tensor(rng, 24, 64), backend=backend)
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    x[1] *= 1e-39  # subnormal in float32 and bfloat16
    expected = nvfp4.gemm(x.astype(np.float32).astype("bfloat16"), w, out_dtype="float32")
    assert_bits(nvfp4.gemm(library(x), w), expected)
    assert_bits(nvfp4.gemm(library(x.astype(np.float32)), w), expected)


@pytest.mark.parametrize("x_dtype", ["bfloat16", "nvfp4"])
@pytest.mark.slow_to_emulate
def test_fused_equals_separate(rng, backend, x_dtype):
    x, pair, biases = (
        random_x(rng, 40, 528, x_dtype),
        random_pair(rng, 72, 528),
        tuple(rng.standard_normal((2, 72))),
    )
    options, gating = {"out_dtype": "float32", "split_k": 1}, {"limit": 1.5, "alpha": 1.702, "beta": 1}
    apart = [
        nvfp4.gemm(x, nvfp4.pack(q, bias=b, backend=backend), **options)
        for q, b in zip(pair, biases, strict=True)
    ]
    w = nvfp4.pack(*pair, bias=biases, backend=backend)
    assert_bits(np.stack(nvfp4.gate_up(x, w, **options)), np.stack(apart))
    assert_bits(nvfp4.gate_up_swiglu(x, w, **options, **gating), reference.swiglu(*apart, **gating))


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 2)])
def test_leading_axes(rng, w, library, leading):
    x = rng.standard_normal((*leading, 64)).astype("bfloat16")
    for given_x in (x, nvfp4.quantize(x)):
        assert tuple(nvfp4.gate_up_swiglu(library(given_x), w).shape) == (*leading, 24)
        assert nvfp4.verify(library(given_x), w)


def test_no_columns(rng, backend):
    w = nvfp4.pack(random_tensor(rng, 0, 32), backend=backend)
    assert nvfp4.gemm(random_x(rng, 3, 32), w).shape == (3, 0)
    assert nvfp4.unpack(w).shape == (0, 32)


def broadcast(a):
    return a[:1, :64].expand(5, 64) if hasattr(a, "expand") else np.broadcast_to(a[:1, :64], (5, 64))


VIEWS = {
    "column slice": lambda a: a[:, 8:72],
    "misaligned slice": lambda a: a[:, 1:65],
    "every other column": lambda a: a[:, ::2],
    "every other row": lambda a: a[::2, :64],
    "transpose": lambda a: a.T,
    "reversed": lambda a: a.flip(0, 1)[:, :64] if hasattr(a, "flip") else a[::-1, 63::-1],
    "reversed rows": lambda a: a.flip(0)[:, :64] if hasattr(a, "flip") else a[::-1, :64],
    "broadcast": broadcast,
    "misaligned start": lambda a: a.reshape(-1)[1:193].reshape(3, 64),
    "permuted": lambda a: a.reshape(8, 16, 64).swapaxes(0, 1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow_to_emulate
def test_views_give_the_bits_of_a_copy(rng, w, library, view, dtype):
    x = view(library(random_x(rng, 64, 128, dtype)))
    assert_bits(nvfp4.gate_up_swiglu(x, w), nvfp4.gate_up_swiglu(to_numpy(x).copy(), w))


def test_out_is_filled_and_returned(rng, w, library):
    x = library(random_x(rng, 5, 64))
    out, other = (library(np.full((5, 24), np.nan, np.float32)) for _ in range(2))
    assert nvfp4.gate_up_swiglu(x, w, out=out) is out
    assert_bits(out, nvfp4.gate_up_swiglu(x, w, out_dtype="float32"))
    gate, up = nvfp4.gate_up(x, w, out=(out, other))
    assert gate is out and up is other
    assert_bits(up, nvfp4.gate_up(x, w, out_dtype="float32")[1])


@pytest.mark.parametrize("m", [5, 40])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "nvfp4"])
def test_out_at_an_odd_address(rng, w, library, m, x_dtype):
    x, buffer = library(random_x(rng, m, 64, x_dtype)), library(np.full(m * 24 + 2, 7, "bfloat16"))
    nvfp4.gate_up_swiglu(x, w, out=buffer[1:-1].reshape(m, 24))
    assert_bits(
        buffer,
        np.pad(to_numpy(nvfp4.gate_up_swiglu(x, w, out_dtype="bfloat16")).ravel(), 1, constant_values=7),
    )


def test_a_strided_out_is_filled_or_refused(rng, w, library):
    x, buffer = library(random_x(rng, 5, 64)), library(np.zeros((5, 48), "bfloat16"))
    if library.on_gpu and w.backend != "reference":
        with pytest.raises(ValueError, match="must be contiguous"):
            nvfp4.gate_up_swiglu(x, w, out=buffer[:, ::2])
    else:
        nvfp4.gate_up_swiglu(x, w, out=buffer[:, ::2])
        assert_bits(buffer[:, ::2], nvfp4.gate_up_swiglu(x, w))
    assert not to_numpy(buffer)[:, 1::2].any()


def test_gpu_out_may_not_overlap_x_or_be_elsewhere(rng, gpu_library):
    x, w = gpu_library(random_x(rng, 5, 64)), nvfp4.pack(random_tensor(rng, 64, 64))
    with pytest.raises(ValueError, match="overlaps"):
        nvfp4.gemm(x, w, out=x)
    with pytest.raises(ValueError, match="allocate out beside x"):
        nvfp4.gemm(x, w, out=np.empty((5, 64), "bfloat16"))


@pytest.mark.slow_to_emulate
def test_calls_from_many_threads(rng, w):
    xs = [random_x(rng, m, 64) for m in range(1, 33)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: nvfp4.gate_up_swiglu(x, w), xs))
    for x, result in zip(xs, results, strict=True):
        assert_bits(result, nvfp4.gate_up_swiglu(x, w))


X = np.ones((2, 64), np.float32)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X[:, :48], {}, ValueError, r"shape \(2, 48\).*must be \[..., 64\]"),
        (X.astype(np.int32), {}, TypeError, "dtype int32"),
        ("text", {}, TypeError, "x is a str"),
        (X, {"out_dtype": "int8"}, ValueError, "out_dtype=int8"),
        (X, {"limit": -1}, ValueError, "limit=-1"),
        (X, {"limit": np.nan}, ValueError, "limit=nan"),
        (X, {"alpha": np.inf}, ValueError, "alpha=inf"),
        (X, {"beta": None}, TypeError, "beta=None"),
        (X, {"split_k": 0}, ValueError, "split_k=0"),
        (X, {"split_k": 9}, ValueError, "split_k=9"),
        (X, {"split_k": 1.5}, TypeError, "split_k=1.5"),
        (X, {"stream": "default"}, TypeError, "not a CUDA stream"),
        (X, {"out": np.empty((2, 23), np.float32)}, ValueError, r"result is float32 \(2, 24\)"),
        (X, {"out": np.empty((2, 24))}, ValueError, "out.dtype=float64"),
        (X, {"out": np.empty((2, 24), np.float16), "out_dtype": "float32"}, ValueError, "out is float16"),
        (X, {"out": np.broadcast_to(np.float32(0), (2, 24))}, ValueError, "read-only"),
        (X, {"out": [0]}, TypeError, "out is a list"),
    ],
)
def test_bad_calls(w, x, options, error, message):
    with pytest.raises(error, match=message):
        nvfp4.gate_up_swiglu(x, w, **options)


def test_the_operation_must_fit_the_weights(rng, backend, w):
    single = random_tensor(rng, 8, 64)
    with pytest.raises(ValueError, match="call gate_up"):
        nvfp4.gemm(X, w)
    with pytest.raises(ValueError, match=r"pack\(gate, up\)"):
        nvfp4.gate_up_swiglu(X, nvfp4.pack(single, backend=backend))
    with pytest.raises(TypeError, match=r"call nvfp4\.pack"):
        nvfp4.gemm(X, single)
    with pytest.raises(TypeError, match="two results"):
        nvfp4.gate_up(X, w, out=np.empty((2, 24), np.float32))


def test_plan(rng, backend):
    w, x = nvfp4.pack(*random_pair(rng, 8, 1296), backend=backend), random_x(rng, 9, 1296)
    plan, quantized = (nvfp4.plan(given, w, split_k=1) for given in (x, nvfp4.quantize(x)))
    assert (plan.op, plan.backend, plan.split_k) == ("gate_up_swiglu", backend, 1)
    assert (plan.kernel, quantized.kernel) == {
        "reference": (None, None),
        "sm100": ("sm80", "sm100"),
        "sm120": ("sm80", "sm120"),
    }.get(backend, (backend, backend))
    if backend != "sm80":  # whose adder is its card's
        adder = {"reference": "exact", "sm90": "hopper"}.get(backend, "blackwell")
        assert plan.summation == quantized.summation == reference.Summation(adder)
    if backend != "reference":
        assert nvfp4.plan(x, w, split_k=4).summation.k_splits == (256, 768, 1024)
        assert nvfp4.plan(nvfp4.quantize(x), w, split_k=8).split_k == (4 if backend == "sm80" else 6)
    with pytest.raises(ValueError, match="op='mlp' is unknown"):
        nvfp4.plan(x, w, op="mlp")
