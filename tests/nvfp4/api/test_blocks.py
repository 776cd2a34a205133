"""`mlp` and `moe`."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import expit

import nvfp4
from nvfp4 import reference
from nvfp4.reference.arrays import to_numpy
from tests.nvfp4.backends.test_streams import Streams
from tests.support import (
    EMULATED,
    Library,
    assert_bits,
    random_pair,
    random_stack,
    random_stacked_pair,
    random_tensor,
    random_x,
)

K, N = 32, 16
NVFP4 = {"activation_format": "nvfp4"}


class Block:
    """Three weights, packed, beside their oracle."""

    def __init__(self, rng, backend, experts=None, k=K, n=N, out=K):
        pair = random_stacked_pair(rng, experts, n, k) if experts else random_pair(rng, n, k)
        self.parts = (*pair, random_stack(rng, experts, out, n) if experts else random_tensor(rng, out, n))
        self.packed = nvfp4.pack(*pair, backend=backend), nvfp4.pack(self.parts[2], backend=backend)

    def expected(self, op, x, *routing, **options):
        """With no split, one adder serves both products."""
        sample, w = np.ones((1, self.parts[0].shape[-1])), self.packed[0]
        quantized = "activation_format" in options or isinstance(x, nvfp4.QuantizedTensor)
        offsets = [0] * w.experts if w.experts else None
        plan = nvfp4.plan(
            nvfp4.quantize(sample) if quantized else sample, w, split_k=1, expert_offsets=offsets
        )
        return getattr(reference, op)(x, *self.parts, *routing, summation=plan.summation, **options)

    def check(self, op, x, *routing, **options):
        got = getattr(nvfp4, op)(x, *self.packed, *routing, split_k=1, **options)
        assert_bits(got, self.expected(op, x, *routing, **options))
        return got


def routing(rng, tokens, experts, top_k):
    return rng.integers(-1, experts, (tokens, top_k)), rng.random((tokens, top_k), np.float32)


def textbook(x, gate, up, down):
    g, u, d = (nvfp4.dequantize(q).astype(np.float64) for q in (gate, up, down))
    x = x.astype(np.float64)
    return (x @ g.T * expit(x @ g.T) * (x @ u.T)) @ d.T


def distance(got, truth):
    return np.linalg.norm(got.astype(np.float64) - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(("options", "tolerance"), [({}, 0.005), (NVFP4, 0.25)])
def test_the_oracle_is_the_textbook_block(rng, options, tolerance):
    block, x, (ids, weights) = (
        Block(rng, "reference", 5, 64, 128, 40),
        random_x(rng, 30, 64),
        routing(rng, 30, 5, 3),
    )
    each = np.stack([textbook(x, *(q[e] for q in block.parts)) for e in range(5)])
    assert distance(reference.mlp(x, *(q[2] for q in block.parts), **options), each[2]) < tolerance
    truth = (each[ids, np.arange(30)[:, None]] * (weights * (ids >= 0))[..., None]).sum(1)
    assert distance(reference.moe(x, *block.parts, ids, weights, **options), truth) < tolerance


MODES = {
    "16-bit": {},
    "found": NVFP4,
    "calibrated": NVFP4 | {"x_global_scale": 500, "hidden_global_scale": 200, "global_kind": "divide"},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow_to_emulate
def test_mlp(rng, backend, library, mode):
    x = library(random_x(rng, 6, K).reshape(2, 3, K))
    got = Block(rng, backend).check("mlp", x, **MODES[mode])
    assert library.owns(got) and to_numpy(got).dtype == "bfloat16" and tuple(got.shape) == (2, 3, K)


def test_mlp_is_its_operations(rng):
    (w_gate_up, w_down), x, gating = (
        Block(rng, "auto").packed,
        random_x(rng, 5, K, "float16"),
        {"limit": 1, "beta": 1},
    )
    assert_bits(
        nvfp4.mlp(x, w_gate_up, w_down, **gating),
        nvfp4.gemm(nvfp4.gate_up_swiglu(x, w_gate_up, **gating), w_down),
    )
    q = nvfp4.quantize(x, recipe="vllm")
    hidden = nvfp4.quantize(nvfp4.gate_up_swiglu(q, w_gate_up), recipe="vllm")
    assert_bits(nvfp4.mlp(q, w_gate_up, w_down, recipe="vllm"), nvfp4.gemm(hidden, w_down))
    calibrated = {"hidden_global_scale": hidden.global_scale, "global_kind": "divide", "recipe": "vllm"}
    assert_bits(nvfp4.mlp(q, w_gate_up, w_down, **calibrated), nvfp4.gemm(hidden, w_down))


@pytest.mark.parametrize("mode", [*MODES, "each expert calibrated", "quantized x", "float16", "float64"])
@pytest.mark.slow_to_emulate
def test_moe(rng, backend, library, mode):
    x = random_x(rng, 9, K, {"quantized x": "nvfp4", "float16": mode, "float64": mode}.get(mode, "bfloat16"))
    (ids, weights), options = routing(rng, 9, 5, 3), MODES.get(mode, {})
    if mode == "each expert calibrated":
        options = NVFP4 | {
            f"{name}_global_scale": library(rng.uniform(1e-3, 1e-2, 5).astype(np.float32))
            for name in ("x", "hidden")
        }
    if mode in ("float16", "float64"):
        ids, weights = ids.astype(np.int32), weights.astype(mode)
    got = Block(rng, backend, 5, out=K + (mode == "float16")).check(
        "moe", library(x), library(ids), library(weights), **options
    )
    assert library.owns(got)


@pytest.mark.parametrize("options", [{}, NVFP4 | {"x_global_scale": 0.002}], ids=["16-bit", "nvfp4"])
def test_odd_routes(rng, backend, options):
    block, x = Block(rng, backend, 36), random_x(rng, 3, K)
    ids, weights = (
        np.array([[0, -1], [-1, -1], [35, 35]]),
        np.float32([[0.5, np.nan], [np.inf, 0.5], [0.5, 0.5]]),
    )
    got = block.check("moe", x, ids, weights, out_dtype="float32", **options)
    alone = [
        block.expected(
            "mlp", x[[t]], expert_offsets=(np.arange(36) >= e).astype(int), out_dtype="float32", **options
        )[0]
        for t, e in ((0, 0), (2, 35))
    ]
    assert_bits(got, np.stack([alone[0] / 2, np.zeros(K, np.float32), alone[1]]))


@pytest.mark.parametrize(("width", "out_dtype"), [(192, "bfloat16"), (96, "bfloat16"), (96, "float32")])
def test_the_combine_discards_only_lines_that_it_has_read(rng, kernel_backend, width, out_dtype):
    """A warp spans several tokens, the last of 9 choices is alone in its load, and some are skipped."""
    block = Block(rng, kernel_backend, 3, out=width)
    block.check("moe", random_x(rng, 5, K), *routing(rng, 5, 3, 9), out_dtype=out_dtype)


@pytest.mark.parametrize("kernel_backend", [pytest.param("emulated-sm80", marks=EMULATED)], indirect=True)
def test_x_beyond_the_loader_s_reach_is_gathered_for_it(rng, kernel_backend, monkeypatch):
    from nvfp4._backends.gpu import prepare_x
    from nvfp4._backends.gpu.routing import Router

    block, x, gathered = Block(rng, kernel_backend, 3), random_x(rng, 5, K), []
    gather = Router.gather
    monkeypatch.setattr(Router, "gather", lambda *args: gathered.append(1) or gather(*args))
    for reach in (x.nbytes, x.nbytes - 1):
        monkeypatch.setattr(prepare_x, "MAX_GATHERED_BYTES", reach)
        block.check("moe", x, *routing(rng, 5, 3, 2))
        assert len(gathered) == x.nbytes - reach


@pytest.mark.slow_to_emulate
def test_many_experts(rng, backend):
    ids = np.stack([rng.permutation(512)[:22] for _ in range(2)])
    ids[0, :2] = 0, 511
    Block(rng, backend, 512, 16, 16, 16).check(
        "moe", random_x(rng, 2, 16), ids, rng.random((2, 22), np.float32)
    )


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=8)
@given(st.integers(0, 40), st.integers(1, 40), st.integers(0, 5))
@pytest.mark.slow_to_emulate
def test_any_routing(backend, tokens, experts, top_k):
    rng = np.random.default_rng([tokens, experts])
    Block(rng, backend, experts).check("moe", random_x(rng, tokens, K), *routing(rng, tokens, experts, top_k))


@pytest.mark.parametrize("options", [{}, NVFP4], ids=["16-bit", "nvfp4"])
@pytest.mark.slow_to_emulate
def test_a_nan_token_spoils_only_itself(rng, backend, options):
    packed, x, (ids, weights), results = (
        Block(rng, backend, 3).packed,
        random_x(rng, 6, K),
        routing(rng, 6, 3, 2),
        [],
    )
    ids[2] = 0, 1
    for value in (0, np.nan):
        x[2] = value
        results.append(nvfp4.moe(x, *packed, ids, weights, **options))
    assert_bits(np.delete(results[1], 2, 0), np.delete(results[0], 2, 0))
    assert np.isnan(results[1][2].astype(np.float32)).all()


@pytest.mark.slow_to_emulate
def test_out_may_be_x_itself(rng, backend, library):
    host, (ids, weights) = random_x(rng, 4, K), routing(rng, 4, 3, 2)
    for op, block, extra in (
        ("mlp", Block(rng, backend), ()),
        ("moe", Block(rng, backend, 3), (ids, weights)),
    ):
        x = library(host)
        assert getattr(nvfp4, op)(x, *block.packed, *map(library, extra), out=x) is x
        assert_bits(x, block.expected(op, host, *extra))


def test_bad_blocks(rng):
    dense, stacked, x = Block(rng, "auto").packed, Block(rng, "auto", 3).packed, random_x(rng, 2, K)
    ids, weights = np.zeros((2, 2), int), np.ones((2, 2))
    for op, arguments, options, error, message in [
        (nvfp4.mlp, dense[::-1], {}, ValueError, "x must be"),
        (nvfp4.mlp, (dense[0], dense[0]), {}, ValueError, "check their order"),
        (nvfp4.mlp, (dense[0], None), {}, TypeError, "w_down is a NoneType"),
        (nvfp4.mlp, (dense[0], stacked[1]), {}, ValueError, r"down must be \[any, 16\]"),
        (nvfp4.mlp, dense, {"hidden_global_scale": 1}, ValueError, "pass activation_format='nvfp4'"),
        (nvfp4.mlp, dense, {"activation_format": "int4"}, ValueError, "activation_format='int4'"),
        (nvfp4.mlp, dense, {"out_dtype": "nvfp4"}, ValueError, "out_dtype=nvfp4"),
        (nvfp4.moe, (*dense, ids, weights), {}, ValueError, r"moe takes \[E, N, K\]"),
        (nvfp4.moe, (*stacked, ids + 3, weights), {}, ValueError, r"topk_ids\[0, 0\] is 3"),
        (nvfp4.moe, (*stacked, ids - 2, weights), {}, ValueError, "-1 to skip"),
        (nvfp4.moe, (*stacked, ids[:1], weights[:1]), {}, ValueError, r"both must be \[2, top_k\]"),
        (nvfp4.moe, (*stacked, weights, ids), {}, TypeError, "topk_ids has dtype float64"),
        (
            nvfp4.moe,
            (*stacked, ids, weights),
            NVFP4 | {"x_global_scale": [1, 0, 1]},
            ValueError,
            "expert 1 has x_global_scale",
        ),
    ]:
        with pytest.raises(error, match=message):
            op(x, *arguments, **options)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_sort_puts_unchecked_ids_last(rng, dtype):
    pytest.importorskip("numba_cuda")
    from nvfp4._backends.gpu.routing import Router
    from nvfp4._core.interop import Origin

    w = nvfp4.pack(random_stack(rng, 3, 1, 16), backend="sm120", emulate=True)
    ids = np.array([[3, 1, -2], [np.iinfo(dtype).max // 2 + 2, np.iinfo(dtype).min, 2]], dtype)
    router = Router(w._open(Origin("numpy"), None), 3, Origin("numpy"), ids)
    rows = router.gather(np.float32([[5] * 16, [7] * 16]))
    assert router.offsets.tolist() == [0, 1, 2] and rows[:2, 0].tolist() == [5, 7]


@pytest.mark.parametrize("tokens", [171, 3001])
def test_the_sort_s_ctas_give_every_slot_a_row_of_its_own(rng, kernel_backend, tokens):
    from nvfp4._backends.gpu.routing import Router
    from nvfp4._core.interop import Origin

    w, ids = (
        nvfp4.pack(random_stack(rng, 37, 1, 16), backend=kernel_backend),
        rng.integers(-1, 37, (tokens, 3)),
    )
    memory = w._open(Origin("numpy"), None)
    router = Router(memory, 37, Origin("numpy"), ids)
    rows, sources = (w._device.read(at, (ids.size,), "int32", 0) for at in (router._rows, router.sources))
    experts = ids.ravel() % 38  # Skipped slots go last.
    assert router.offsets.tolist() == np.bincount(experts).cumsum()[:37].tolist()
    assert sorted(rows) == list(range(ids.size))
    assert (np.sort(experts)[rows] == experts).all() and (sources[rows] == np.arange(ids.size) // 3).all()


def test_moe_gathers_from_x_of_any_shape_and_pitch(rng, gpu_backend, gpu_library):
    block, wide, (ids, weights) = Block(rng, gpu_backend, 3), random_x(rng, 6, 2 * K), routing(rng, 6, 3, 2)
    expected, on_gpu = block.expected("moe", wide[:, K:], ids, weights), gpu_library(wide)[:, K:]
    for shape in ((6, -1), (2, 3, -1)):
        x, *own = (array.reshape(shape) for array in (on_gpu, gpu_library(ids), gpu_library(weights)))
        assert_bits(nvfp4.moe(x, *block.packed, *own, split_k=1), expected.reshape(shape))


def test_ids_on_a_gpu_that_name_no_expert_are_skipped(rng, gpu_backend, gpu_library):
    block, x, weights = Block(rng, gpu_backend, 3), random_x(rng, 2, K), np.ones((2, 3), np.float32)
    ids = np.int64([[3, 1, -2], [2**32, 2**32 + 1, 2]])
    got = nvfp4.moe(gpu_library(x), *block.packed, gpu_library(ids), gpu_library(weights))
    assert_bits(got, block.expected("moe", x, np.int64([[-1, 1, -1], [-1, -1, 2]]), weights))


@pytest.mark.parametrize("mode", MODES)
def test_a_graph_sees_new_routing(rng, gpu_backend, gpu_library, mode):
    block, streams = Block(rng, gpu_backend, 40, 256, 128, 256), Streams(gpu_library)
    inputs = [gpu_library(array) for array in (random_x(rng, 50, 256), *routing(rng, 50, 40, 4))]

    def work():
        return nvfp4.moe(inputs[0], *block.packed, *inputs[1:], **MODES[mode])

    streams.synchronize()
    with streams.current():
        work()
    result, replay = streams.capture(work)
    for experts in (40, 1, 0, 7):
        fresh = random_x(rng, 50, 256), *routing(rng, 50, experts, 4)
        for array, host in zip(inputs, fresh, strict=True):
            array[...] = gpu_library(host)
        streams.synchronize()
        replay()
        streams.synchronize()
        assert_bits(result, block.expected("moe", *fresh, **MODES[mode]))


def test_host_routing_is_refused_during_capture(rng, gpu_library):
    block, streams, x = Block(rng, "auto", 3), Streams(gpu_library), gpu_library(random_x(rng, 2, K))
    ids, weights = routing(rng, 2, 3, 2)

    def work():
        with pytest.raises(ValueError, match="topk_ids is on the host"):
            nvfp4.moe(x, *block.packed, ids, weights)

    streams.capture(work)


@pytest.mark.gpu
def test_the_workspace_is_linear_in_slots(rng):
    library = Library("torch-cuda")
    cuda, packed = library.module.cuda, Block(rng, "auto", 256, 256, 64, 256).packed
    for tokens in (8, 2048):
        inputs = [library(array) for array in (random_x(rng, tokens, 256), *routing(rng, tokens, 256, 4))]
        cuda.reset_peak_memory_stats()
        before = cuda.memory_stats()["requested_bytes.all.current"]
        nvfp4.moe(inputs[0], *packed, *inputs[1:])
        assert (
            cuda.memory_stats()["requested_bytes.all.peak"] - before
            <= 4 * tokens * (2 * (256 + 64 + 256) + 256) + 4096
        )
