"""Streams, graphs, allocators, foreign arrays and sizes beyond 32 bits. All need a GPU."""

import contextlib
from functools import partial

import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from tests.support import Library, assert_bits, random_pair, random_tensor, random_x

pytestmark = pytest.mark.gpu


class Streams:
    """The same few steps in CuPy and torch."""

    def __init__(self, library):
        self.module, self.is_cupy = library.module, library.name == "cupy"
        self.stream = (
            self.module.cuda.Stream(non_blocking=True) if self.is_cupy else self.module.cuda.Stream()
        )

    def current(self):
        return self.stream if self.is_cupy else self.module.cuda.stream(self.stream)

    def synchronize(self):
        self.module.cuda.Device().synchronize() if self.is_cupy else self.module.cuda.synchronize()

    def busy(self):
        return not (self.stream.done if self.is_cupy else self.stream.query())

    def delay(self):
        cycles = 400_000_000
        if self.is_cupy:
            body = f"auto start = clock64(); while (clock64() - start < {cycles});"
            source = f'extern "C" __global__ void spin() {{ {body} }}'
            self.module.RawKernel(source, "spin")((1,), (1,), ())
        else:
            self.module.cuda._sleep(cycles)

    def capture(self, work):
        """What `work` returned, and a function that replays it."""
        if self.is_cupy:
            with self.stream:
                self.stream.begin_capture()
                result = work()
                graph = self.stream.end_capture()
            return result, lambda: graph.launch(self.stream)
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph, stream=self.stream):
            result = work()
        return result, graph.replay


def two_layers(x, w_gate_up, w_down, quantized, stream=None):
    if quantized:
        x = nvfp4.quantize(x, stream=stream)
    hidden = nvfp4.gate_up_swiglu(x, w_gate_up, out_dtype="bfloat16", stream=stream)
    return nvfp4.gemm(hidden, w_down, split_k=2, stream=stream)


@pytest.fixture
def pack(gpu_backend):
    return partial(nvfp4.pack, backend=gpu_backend)


@pytest.fixture
def layers(rng, pack):
    return pack(*random_pair(rng, 1024, 256)), pack(random_tensor(rng, 256, 1024))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("given", ["current", "object", "handle"])
def test_calls_follow_their_stream_and_do_not_wait(rng, gpu_library, layers, quantized, given):
    host, streams = random_x(rng, 9, 256), Streams(gpu_library)
    source, x, consumed = (
        gpu_library(host),
        gpu_library(np.zeros_like(host)),
        gpu_library(np.zeros_like(host)),
    )
    handle = streams.stream.ptr if streams.is_cupy else streams.stream.cuda_stream
    stream = {"current": None, "object": streams.stream, "handle": handle}[given]
    for lap in range(2):  # the first loads kernels and fills the memory pool, which may synchronise
        x[...] = gpu_library(np.zeros_like(host))
        streams.synchronize()
        with streams.current():
            streams.delay()
            x[...] = source
        with streams.current() if stream is None else contextlib.nullcontext():
            result = two_layers(x, *layers, quantized, stream)
        assert lap == 0 or streams.busy()
        with streams.current():
            consumed[...] = result
        streams.synchronize()
        del result
    assert_bits(consumed, two_layers(host, *layers, quantized))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_graph_sees_new_activations(rng, gpu_library, layers, quantized, dtype):
    x, streams = gpu_library(random_x(rng, 20, 256, dtype)), Streams(gpu_library)
    streams.synchronize()
    with streams.current():
        two_layers(x, *layers, quantized)
    result, replay = streams.capture(lambda: two_layers(x, *layers, quantized))
    for scale in (1, 30, 0.01):
        host = (random_x(rng, 20, 256, "float32") * scale).astype(dtype)
        x[...] = gpu_library(host)
        streams.synchronize()
        replay()
        streams.synchronize()
        assert_bits(result, two_layers(host, *layers, quantized))


def test_a_kernel_can_first_be_loaded_during_capture(rng, gpu_library, layers):
    host, streams = random_x(rng, 3, 256), Streams(gpu_library)
    x, out = gpu_library(host), gpu_library(np.zeros((3, 1024), "bfloat16"))
    layers[0]._device._kernels.clear()
    streams.synchronize()
    _, replay = streams.capture(lambda: nvfp4.gate_up_swiglu(x, layers[0], out=out))
    replay()
    streams.synchronize()
    assert_bits(out, nvfp4.gate_up_swiglu(host, layers[0]))


@pytest.mark.parametrize("m", [4, 200])
def test_overlapping_launches_see_each_other_s_results(rng, gpu_library, pack, m):
    """Each kernel starts before the last has ended, reads its output, and overwrites its input."""
    w, host, streams = (
        pack(random_tensor(rng, 2048, 2048)),
        random_x(rng, m, 2048),
        Streams(gpu_library),
    )
    buffers = [gpu_library(host), gpu_library(host)]
    for _ in range(20):
        host = nvfp4.gemm(host, w)
    streams.synchronize()
    _, replay = streams.capture(
        lambda: [nvfp4.gemm(buffers[i % 2], w, out=buffers[1 - i % 2]) for i in range(20)]
    )
    replay()
    streams.synchronize()
    assert np.isfinite(host.astype(np.float32)).all() and host.any()
    assert_bits(buffers[0], host)


@pytest.mark.parametrize("m", [1, 8, 33])
def test_stale_memory_does_not_matter(rng, pack, m):
    library = Library("cupy")
    cupy, host, pair = library.module, random_x(rng, m, 80, "float32"), random_pair(rng, 21, 80)
    x = reference.quantize(host)
    expected = reference.gate_up_swiglu(x, *pair, summation=nvfp4.plan(x, pack(*pair)).summation)
    for byte in (0x00, 0x7E, 0x7F, 0xFF):

        def dirty(size, byte=byte):
            memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size + 512), 0)
            memory.memset(byte, size + 512)
            return memory

        with cupy.cuda.using_allocator(dirty):
            got = nvfp4.gate_up_swiglu(nvfp4.quantize(library(host)), pack(*map(library, pair)))
        assert_bits(got, expected)


def test_other_dlpack_arrays(rng, layers, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    host = random_x(rng, 5, 256)
    for quantized in (False, True):
        got = two_layers(jax.numpy.asarray(host), *layers, quantized)
        assert isinstance(got, jax.Array)
        assert_bits(got, two_layers(host, *layers, quantized))


@pytest.mark.parametrize("quantized", [False, True])
def test_offsets_beyond_32_bits(rng, pack, quantized):
    torch = Library("torch-cuda").module
    m, k, n = 299_600, 7168, 7200
    w = pack(*random_pair(rng, n, k))
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    x[-1] = x[0]
    ends = x[[0, -1]]
    if quantized:
        x[-1, -1] = x[0, -1] = 100
        x = nvfp4.quantize(x)
        ends = nvfp4.QuantizedTensor(x.codes[[0, -1]], x.scales[[0, -1]], x.global_scale)
        assert float(x.global_scale) == np.float32(100) / np.float32(2688)
    got = nvfp4.gate_up_swiglu(x, w, out_dtype="bfloat16", split_k=1)[[0, -1]]
    del x
    torch.cuda.empty_cache()
    assert_bits(got[0], got[1])
    assert nvfp4.verify(ends, w, result=got, out_dtype="bfloat16", split_k=1)


def test_calls_that_wait_refuse_capture(rng, gpu_library, layers):
    x, streams = gpu_library(random_x(rng, 3, 256)), Streams(gpu_library)
    q, out = nvfp4.quantize(x), nvfp4.gate_up_swiglu(x, layers[0])
    streams.synchronize()

    def work():
        for call in (lambda: nvfp4.pack(q), lambda: nvfp4.quantize(x, check_finite=True)):
            with pytest.raises(ValueError, match="graph capture forbids"):
                call()
        nvfp4.gate_up_swiglu(x, layers[0], out=out)

    streams.capture(work)[1]()
    streams.synchronize()


def test_no_wide_copy_of_the_weights_or_of_gate_and_up_is_made(rng, pack):
    library = Library("torch-cuda")
    cuda, pair, x = (
        library.module.cuda,
        [*map(library, random_pair(rng, 4096, 2048))],
        library(random_x(rng, 64, 2048)),
    )
    cuda.reset_peak_memory_stats()
    before = cuda.memory_stats()["requested_bytes.all.current"]
    w = pack(*pair)
    h = nvfp4.gate_up_swiglu(x, w, split_k=2)
    peak = cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert w.nbytes <= peak <= w.nbytes + h.nbytes + 4096
