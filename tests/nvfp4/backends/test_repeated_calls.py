"""A call like an earlier one skips the checks and the planner. Nothing else about it may differ."""

import ctypes
import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from nvfp4._backends import run, signatures
from nvfp4._backends.select import BACKENDS
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.operations import GATE_UP
from tests.nvfp4.backends import calls
from tests.nvfp4.backends.test_streams import Streams
from tests.support import assert_bits, random_pair, random_stacked_pair, random_tensor, random_x

pytest.importorskip("cuda.bindings")

from nvfp4._backends.gpu.weights import PinnedWeights
from nvfp4.cuda_kernels.host.families import FAMILIES, SM80
from nvfp4.cuda_kernels.host.launch import gemm as launch
from nvfp4.cuda_kernels.host.launch.elementwise import Queue
from nvfp4.cuda_kernels.host.operands import Panels, Slabs, Tokens
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, make_schedule
from nvfp4.cuda_kernels.host.specs import Scalar
from nvfp4.cuda_kernels.runtime import kernel
from nvfp4.cuda_kernels.runtime.driver import check, cu
from nvfp4.cuda_kernels.runtime.recording import Recorder
from tests.cuda_kernels.rigs import SMALL_TILES

M, N, K = 5, 96, 256


@pytest.fixture
def checks(monkeypatch):
    """Grows with each call that takes the full path."""
    signatures.forget_all()  # An earlier test may have made the same call of the quantizer.
    made, open_memory = [], run._open
    monkeypatch.setattr(run, "_open", lambda job: made.append(job.origin) or open_memory(job))
    return made


def test_a_module_s_short_way_reads_the_signature_under_which_its_call_was_recorded():
    """Otherwise a module would still be right, but would read its arguments twice on every call."""
    x, weights = pytest.importorskip("torch").ones(M, K), (SimpleNamespace(_repeats=signatures.Repeats()),)
    recorded = signatures.read(len, weights, {"x": x}, {"split_k": 2}, None)
    short = signatures.read_one(len, weights, x, (2,))
    assert (short.signature, short.addresses, short.outs) == (recorded.signature, [x.data_ptr()], 0)


class Layer:
    def __init__(self, rng, library, parts, backend="auto", op="gate_up_swiglu"):
        self.rng, self.library, self.parts, self.op = rng, library, parts, op
        self.w = nvfp4.pack(*parts, backend=backend)

    def __call__(self, x, **options):
        return getattr(nvfp4, self.op)(x, self.w, **options)

    def x(self):
        return self.library(random_x(self.rng, M, K))

    def zeros(self, *shape):
        return self.library(np.zeros(shape or (M, N), "bfloat16"))

    def expected(self, x, **options):
        summation = nvfp4.plan(x, self.w, op=self.op, **options).summation
        return getattr(reference, self.op)(x, *self.parts, summation=summation, **options)

    def check(self, x, out=None, **options):
        assert_bits(self(x, out=out, **options), self.expected(x, **options))


@pytest.fixture
def layer(rng, stream_library):
    return Layer(rng, stream_library, random_pair(rng, N, K))


@pytest.fixture(params=["auto", "sm80"])
def packing(request):
    """The portable kernel takes the address of x, and the others a tensor map."""
    return request.param


@pytest.fixture
def any_layer(rng, stream_library, packing):
    return Layer(rng, stream_library, random_pair(rng, N, K), packing)


@pytest.mark.parametrize("op", ["gemm", "gate_up", "gate_up_swiglu"])
@pytest.mark.parametrize("with_out", [False, True])
def test_new_addresses(rng, stream_library, packing, checks, op, with_out):
    layer = Layer(rng, stream_library, random_pair(rng, N, K)[: 1 + (op != "gemm")], packing, op)
    xs = [layer.x() for _ in range(4)]
    outs = [(layer.zeros(), layer.zeros()) if op == "gate_up" else layer.zeros() for _ in xs]
    results = [layer(x, out=out if with_out else None) for x, out in zip(xs, outs, strict=True)]
    assert len(checks) == 1
    for x, out, result in zip(xs, outs, results, strict=True):
        each = (out, result, layer.expected(x))
        for given, got, wanted in zip(*each, strict=True) if op == "gate_up" else [each]:
            assert (got is given) == with_out and stream_library.owns(got)
            assert_bits(got, wanted)


@pytest.mark.parametrize("kind", ["float32", "host global", "device global"])
def test_x_that_takes_a_workspace(rng, any_layer, checks, kind):
    library = any_layer.library
    make = {
        "float32": lambda: library(random_x(rng, M, K, "float32")),
        "host global": lambda: library(random_x(rng, M, K, "nvfp4")),
        "device global": lambda: nvfp4.quantize(any_layer.x()),
    }
    for x in [make[kind]() for _ in range(3)]:
        any_layer.check(x, out_dtype="bfloat16")
    assert len(checks) == 1 + (kind == "device global")  # The quantizer is checked once too.
    if kind == "host global":
        any_layer.check(nvfp4.QuantizedTensor(x.codes, x.scales, 0.01), out_dtype="bfloat16")


@pytest.mark.parametrize("name", calls.CALLS)
def test_every_kind_of_call_is_checked_once(stream_library, checks, name):
    w, given = calls.packed(stream_library), [calls.on(stream_library, seed) for seed in range(3)]
    results = [calls.CALLS[name](w, calls.arguments(arrays)) for arrays in given]
    assert len(checks) == 1
    for seed, result in enumerate(results):
        assert type(result) is type(results[0])
        calls.check(result, name, w, seed)


def test_a_block_s_recording_is_not_used_for_other_down_weights(rng, stream_library):
    w, x = nvfp4.pack(*random_pair(rng, N, K)), random_x(rng, M, K)
    for _ in range(3):
        down = nvfp4.pack(stream_library(random_tensor(rng, K, N)))
        assert_bits(nvfp4.mlp(stream_library(x), w, down), nvfp4.mlp(x, w, down))
        del down


def test_a_block_s_second_gemm_asks_for_an_sm_of_its_own(rng, idle):
    import cupy

    first, down = nvfp4.pack(*random_pair(rng, N, K)), nvfp4.pack(random_tensor(rng, K, N))
    x, hidden = (cupy.asarray(random_x(rng, M, k)) for k in (K, N))
    for _ in range(2):
        nvfp4.mlp(x, first, down)
    nvfp4.gemm(hidden, down)
    sizes = [config.sharedMemBytes for config, *_ in idle.driver.arguments_of("cuLaunchKernelEx")[-5:]]
    assert [2 * (size + 1024) > 228 << 10 for size in sizes] == [False, True, False, True, False]


def test_a_call_that_reads_or_waits_is_never_replayed(rng, stream_library):
    x = random_x(rng, M, K)
    nvfp4.quantize(stream_library(x), check_finite=True)
    x[1, 2] = np.inf
    with pytest.raises(ValueError, match="inf"):
        nvfp4.quantize(stream_library(x), check_finite=True)


def test_new_offsets(rng, stream_library, checks):
    layer = Layer(rng, stream_library, random_stacked_pair(rng, 3, N, K))
    for offsets in [stream_library(np.int32(ends)) for ends in ([1, 3, 5], [0, 4, 4], [2, 2, 3])]:
        layer.check(layer.x(), layer.zeros(), expert_offsets=offsets)
    assert len(checks) == 1
    for ends in ([1, 3, 5], [0, 4, 4]):
        layer.check(layer.x(), expert_offsets=np.int32(ends))


def test_views_of_the_same_shape(any_layer, checks):
    layer, values = any_layer, lambda count: any_layer.library(random_x(any_layer.rng, 1, count))[0]
    for _ in range(2):
        layer.check(layer.x(), layer.zeros())
        layer.check(values(2 * M * K).reshape(M, 2 * K)[:, K:], layer.zeros())
        layer.check(values(M * K + 1)[1:].reshape(M, K), layer.zeros())
        layer.check(values(M * K).reshape(K, M).T, layer.zeros())
        layer.check(layer.x(), layer.zeros(M * N + 1)[1:].reshape(M, N))
    assert len(checks) == 5 + 2  # the two that are copied are checked each time


def test_options_that_change(layer):
    x, limit = layer.x(), layer.library(np.float32([0.5]))
    for value in (0.5, 0.25, 0.5):
        layer.check(x, limit=value)
    for value in (0.5, 0.25):
        limit[...] = layer.library(np.float32([value]))
        assert_bits(layer(x, limit=limit), layer.expected(x, limit=value))


def test_bad_calls_after_good_ones(layer):
    flat, out = layer.zeros(2 * M * K), layer.zeros()
    x, at = flat[M * N :][: M * K].reshape(M, K), lambda start: flat[start : start + M * N].reshape(M, N)
    for good in (out, at(0), at(M * N + M * K)):  # the last two touch x
        layer(x, out=good, split_k=1)
    for bad, message in [
        (at(8), "out overlaps x"),
        (at(M * N), "out overlaps x"),
        (at(M * N + M * K - 8), "out overlaps x"),
        (layer.zeros(M, 2 * N)[:, :N], "must be contiguous"),
        (layer.zeros(M + 1, N), "allocate it to match"),
        (to_numpy(out), "on a GPU and the other is not"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(x, out=bad, split_k=1)
    with pytest.raises(ValueError, match="x must be"):
        layer(x[:, :-16], out=out, split_k=1)
    for split_k in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="not an integer"):
            layer(x, out=out, split_k=split_k)
    with pytest.raises(TypeError, match="not a CUDA stream"):
        layer(x, out=out, split_k=1, stream="default")

    nvfp4.gate_up(x, layer.w, out=(out, at(0)))
    with pytest.raises(ValueError, match="same array twice"):
        nvfp4.gate_up(x, layer.w, out=(out, out))
    with pytest.raises(ValueError, match="overlaps the other result"):
        nvfp4.gate_up(layer.x(), layer.w, out=(at(0), at(8)))


@pytest.mark.parametrize("given", [False, True])
def test_another_stream(layer, checks, given):
    source, x, out, streams = layer.x(), layer.zeros(M, K), layer.zeros(), Streams(layer.library)
    layer(x, out=out)
    streams.synchronize()
    with streams.current():
        streams.delay()
        x[...] = source
        if not given:
            layer(x, out=out)
    if given:
        layer(x, out=out, stream=streams.stream)
    streams.synchronize()
    assert len(checks) == 1
    assert_bits(out, layer.expected(source))


def test_a_graph_keeps_the_addresses_of_each_call(any_layer, checks):
    layer, streams = any_layer, Streams(any_layer.library)
    xs, outs = [layer.x() for _ in range(3)], [layer.zeros() for _ in range(3)]
    layer(layer.x(), out=layer.zeros())
    streams.synchronize()
    _, replay = streams.capture(lambda: [layer(x, out=out) for x, out in zip(xs, outs, strict=True)])
    layer.check(layer.x(), layer.zeros())
    for x in xs:
        x[...] = layer.x()
    streams.synchronize()
    replay()
    streams.synchronize()
    assert len(checks) == 1
    for x, out in zip(xs, outs, strict=True):
        assert_bits(out, layer.expected(x))


def test_threads_with_no_context(rng, gpu_library, packing, checks):
    layer = Layer(rng, gpu_library, random_pair(rng, N, K), packing)
    xs = [layer.x() for _ in range(4)]
    outs = [[layer.zeros() for _ in range(50)] for _ in xs]
    layer(xs[0], out=layer.zeros())

    def work(x, own):
        for out in own:
            check(cu.cuCtxSetCurrent(cu.CUcontext(0)))
            layer(x, out=out, stream=0)
        return int(check(cu.cuCtxGetCurrent()))

    with ThreadPoolExecutor(len(xs)) as pool:
        assert not any(pool.map(work, xs, outs))
    assert len(checks) == 1
    for x, own in zip(xs, outs, strict=True):
        expected = layer.expected(x)
        for out in own:
            assert_bits(out, expected)


def test_nothing_is_kept_alive(layer):
    x, out = layer.x(), layer.zeros()
    for _ in range(2):
        layer(x, out=out)
    references = [weakref.ref(thing) for thing in (x, out, layer.w)]
    gc.disable()
    try:
        del x, out, layer.w
        assert [reference() is None for reference in references] == [True] * 3
    finally:
        gc.enable()


def test_signatures_are_bounded(layer):
    x = layer.x()
    for step in range(signatures.MAX_LAUNCHES + 1):
        layer(x, limit=1.0 + step)
    assert 0 < len(layer.w._repeats.recordings) <= signatures.MAX_LAUNCHES


def test_pinned_weights_are_planned_each_time(layer, checks):
    w, x = PinnedWeights("sm80", layer.w._device, layer.parts, SM80.tile("8x128x256")), layer.x()
    for _ in range(2):
        nvfp4.gate_up_swiglu(x, w)
    assert len(checks) == 2


def signature(x, op="gemm", offsets=None, out=None, split_k=None):
    arguments = signatures.read(op, (), {"x": x, "offsets": offsets}, {"split_k": split_k}, out)
    return arguments and arguments.signature


def test_a_signature_holds_all_but_addresses():
    torch = pytest.importorskip("torch")
    x = torch.zeros(4, 32)
    codes, scales = torch.zeros(4, 16, dtype=torch.uint8), torch.zeros(4, 2, dtype=torch.uint8)
    quantized = partial(nvfp4.QuantizedTensor, codes, scales)
    assert signature(x, out=x) == signature(x.clone(), out=x.clone()) is not None
    different = [
        signature(x),
        signature(x, "gate_up"),
        signature(x[:3]),
        signature(x.int()),
        signature(x, out=(x,)),
        signature(x, out=(x, x)),
        signature(torch.zeros(4, 64)[:, :32]),
        signature(torch.zeros(129)[1:].view(4, 32)),
        signature(x, out=x),
        signature(x, offsets=x),
        *(signature(x, split_k=one) for one in (1, 1.0, True)),
        *(signature(quantized(scale)) for scale in (1, 2)),
        signature(quantized(global_kind="divide")),
    ]
    assert None not in different and len(set(different)) == len(different)


def test_other_arguments_have_no_signature():
    torch = pytest.importorskip("torch")
    x = torch.zeros(4, 32)
    subclass = x.as_subclass(type("Wrapped", (torch.Tensor,), {}))
    for other in (x.numpy(), x.to_sparse(), x.to("meta"), torch._neg_view(x), subclass, ["1"]):
        assert signature(other) is signature(x, out=other) is signature(x, offsets=other) is None
    assert signature(x, split_k=torch.tensor(1)) is signature(x, split_k=np.ones(1)) is None


@pytest.fixture
def idle_gpu(monkeypatch):
    """It runs nothing, and lists the bytes of each launch's arguments. A tensor map is just its address."""
    launches, made = [], []

    def accept(*_):
        return cu.CUresult.CUDA_SUCCESS, 0

    def launch(config, function, pointers, extra):
        codes = made[-1].codes
        fields = zip((ctypes.c_void_p * len(codes)).from_address(pointers), codes, strict=True)
        launches.append([ctypes.string_at(at, struct.calcsize(code)) for at, code in fields])
        return accept()

    def replace_address(tensor_map, address):
        assert tensor_map.getPtr() % 128 == 0
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        return accept()

    def load(spec):
        made.append(kernel.Kernel(spec, SimpleNamespace(cubin=b"")))
        return made[-1]

    for name in (
        "ModuleLoadData",
        "ModuleGetFunction",
        "FuncSetAttribute",
        "ThreadExchangeStreamCaptureMode",
    ):
        monkeypatch.setattr(cu, f"cu{name}", accept)
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(cu, "cuTensorMapReplaceAddress", replace_address)
    return SimpleNamespace(
        launches=launches,
        target="sm_90a",
        kernel=load,
        write=accept,
        tensor_map=lambda tensor: tensor.pointer.to_bytes(128, "little"),
        launch=lambda spec, *rest: load(spec).launch(*rest),
    )


def launch_gemm(device, kernel, starts):
    x, offsets, *outs = starts
    layout, tile = BACKENDS[SMALL_TILES[kernel].backend].layout, SMALL_TILES[kernel]
    w = Panels(1 << 40, N, K, True, layout, experts=3, expert_multipliers=2 << 40)
    schedule = make_schedule(Problem(M, w.total, K, 3), Card(3, 1.0), tile, 1)
    scale = Scalar(x + 4000, 0.0)
    given = (
        Slabs(x, x + 2048, M, scale, "nvfp4", in_place=True)
        if FAMILIES[kernel].block_scaled
        else Tokens(x, M, 2 * K, "bfloat16", scale)
    )
    results, groups = launch.Results("float32", outs), launch.Groups(offsets)
    launch.gemm(Queue(device, 0), GATE_UP, (), schedule, given, w, results, groups)


STARTS = [(3 << 40) + 4096 * index for index in range(4)]
REGIONS = [range(start, start + 4096) for start in STARTS]


@pytest.mark.parametrize("name", SMALL_TILES)
def test_a_prepared_launch_has_the_arguments_of_a_new_one(idle_gpu, name):
    recorder, moved = Recorder(idle_gpu), [(4 << 40) - 8192 * index for index in range(4)]
    launch_gemm(recorder, name, STARTS)
    launch_gemm(idle_gpu, name, moved)
    (prepared,) = recorder.prepare(REGIONS)
    prepared.launch(moved, 0)
    first, new, repeated = idle_gpu.launches
    assert repeated == new != first


def test_what_cannot_be_prepared(idle_gpu):
    recorder = Recorder(idle_gpu)
    launch_gemm(recorder, "sm80", STARTS)
    assert recorder.prepare(REGIONS) and not recorder.prepare([*REGIONS, REGIONS[0][-1:]])
    recorder.write(STARTS[2], np.zeros(1), 0)
    assert not recorder.prepare(REGIONS)
