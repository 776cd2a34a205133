"""What a queued kernel or a captured graph uses stays its own, and is written before it and read after it.

The simulated GPU faults on freed memory. On a real one, a test takes the freed memory and overwrites it.
"""

import gc
import time
import weakref

import numpy as np
import pytest

import nvfp4
from nvfp4._backends import signatures
from nvfp4.reference.arrays import to_numpy
from tests.conftest import SIMULATED
from tests.nvfp4.backends.calls import CALLS, arguments, check, host_arrays, on, packed
from tests.nvfp4.backends.test_streams import Streams
from tests.support import Library, assert_bits, output_of, python, random_x

each_call = pytest.mark.parametrize("name", CALLS)
checked_and_replayed = pytest.mark.parametrize("replayed", [False, True])


def take_freed_memory(put):
    return [put(np.full(1 << size, 0x7F, np.uint8)) for size in range(9, 17) for _ in range(24)]


def delay(streams):
    with streams.current():
        streams.delay()


def rehearse(name, put, w, replayed, **options):
    """Loads the kernels, which would wait for the GPU, and leaves a recording on `w` only if `replayed`."""
    CALLS[name](w, arguments(on(put, 0)), **options)
    if not replayed:
        signatures.forget_all()


def is_freed_soon(reference):
    deadline = time.monotonic() + 10
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.005)
    return reference() is None


@each_call
@checked_and_replayed
def test_weights_and_arguments_that_are_freed_while_another_stream_uses_them(stream_library, name, replayed):
    streams, w = Streams(stream_library), packed(stream_library)
    rehearse(name, stream_library, w, replayed, stream=streams.stream)
    a = arguments(on(stream_library, 1))
    streams.synchronize()
    delay(streams)
    result = CALLS[name](w, a, stream=streams.stream)
    references = list(map(weakref.ref, vars(w).values()))
    del w, a
    taken = take_freed_memory(stream_library)
    streams.synchronize()
    check(result, name, packed(stream_library), 1)
    assert all(map(is_freed_soon, references)) and taken


@checked_and_replayed
def test_weights_that_are_freed_while_the_current_stream_is_not_the_one_that_packed_them(
    stream_library, replayed
):
    streams, w = Streams(stream_library), packed(stream_library)
    rehearse("mlp", stream_library, w, replayed)
    a = arguments(on(stream_library, 1))
    streams.synchronize()
    with streams.current():
        streams.delay()
        result = CALLS["mlp"](w, a)
    del w
    taken = take_freed_memory(stream_library)
    streams.synchronize()
    check(result, "mlp", packed(stream_library), 1)
    assert taken


@each_call
@checked_and_replayed
def test_a_given_stream_waits_for_the_current_one(stream_library, name, replayed):
    busy, given, w = Streams(stream_library), Streams(stream_library), packed(stream_library)
    rehearse(name, stream_library, w, replayed, stream=given.stream)
    arrays, late = on(stream_library, 0), on(stream_library, 1)
    busy.synchronize()
    with busy.current():
        busy.delay()
        for key, array in arrays.items():
            array[...] = late[key]
        result = CALLS[name](w, arguments(arrays), stream=given.stream)
    given.stream.synchronize()
    check(result, name, w, 1)


@pytest.mark.parametrize("name", ["grouped mlp", "moe", "calibrated w4a4", "nvfp4 result", "quantize groups"])
@pytest.mark.parametrize("given", [False, True])
def test_gpu_arguments_beside_host_x_are_waited_for(stream_library, name, given):
    streams, other, w = Streams(stream_library), Streams(stream_library), packed(stream_library)
    arrays, late = on(stream_library, 0), on(stream_library, 1)
    a = arguments(arrays)
    a.x = host_arrays(1)["x"]
    CALLS[name](w, a)
    streams.synchronize()
    with streams.current():
        streams.delay()
        for key, array in arrays.items():
            array[...] = late[key]
        result = CALLS[name](w, a, stream=other.stream if given else None)
    check(result, name, w, 1)


@each_call
@checked_and_replayed
def test_a_graph_keeps_its_weights_and_workspaces(stream_library, name, replayed):
    streams, w = Streams(stream_library), packed(stream_library)
    rehearse(name, stream_library, w, replayed)
    arrays = on(stream_library, 0)
    streams.synchronize()
    result, replay = streams.capture(lambda w=w: CALLS[name](w, arguments(arrays)))
    references = list(map(weakref.ref, vars(w).values()))
    del w
    with streams.current():  # CuPy has a pool for each stream.
        taken = take_freed_memory(stream_library)
    taken += take_freed_memory(stream_library)
    for key, late in on(stream_library, 1).items():
        arrays[key][...] = late
    streams.synchronize()
    replay()
    streams.synchronize()
    assert all((to_numpy(array) == 0x7F).all() for array in taken)
    check(result, name, packed(stream_library), 1)
    del replay
    assert all(map(is_freed_soon, references))


@pytest.fixture(params=[SIMULATED, pytest.param("jax", marks=pytest.mark.gpu)])
def lend(request, monkeypatch):
    """Gives a function that makes an array of a foreign library, which is still writing it."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
        return Library("cupy").module.Lent.asarray
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    square = jax.numpy.ones((2048, 2048))

    @jax.jit
    def slowly(x, square):
        busy = jax.lax.fori_loop(0, 20, lambda _, y: jax.numpy.tanh(y @ y), square)
        return jax.numpy.where(busy[0, 0] > 0, x, x[::-1])

    return lambda host: slowly(jax.numpy.asarray(host), square)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "strided x"])
@pytest.mark.parametrize("given", [False, True])
def test_borrowed_arrays_are_waited_for_and_kept_and_their_library_waits_for_the_result(lend, name, given):
    cupy = Library("cupy")
    streams, w = Streams(cupy), packed(cupy)
    rehearse(name, cupy, w, True)
    streams.synchronize()
    for held_up in (False, True):
        arrays = on(lend, 1) | {"wide": np.zeros((1, 1))}
        if held_up:  # The lender is done first, and free to reuse the arrays.
            for array in on(lend, 0).values():
                array.block_until_ready()
            delay(streams)
        if given:
            result = CALLS[name](w, arguments(arrays), stream=streams.stream)
        else:
            with streams.current():
                result = CALLS[name](w, arguments(arrays))
        kind = type(arrays["x"])
        del arrays
        taken = [array.block_until_ready() for array in on(lend, 2).values()]
        assert type(getattr(result, "codes", result)) is kind and taken
        check(result, name, w, 1)


@pytest.mark.parametrize("function", ["stack", "shard"])
def test_copies_of_borrowed_arrays_keep_them_too(lend, function):
    streams, q = Streams(Library("cupy")), random_x(np.random.default_rng(0), 8, 64, "nvfp4")
    copy = {"stack": lambda q: nvfp4.stack([q, q]), "shard": lambda q: nvfp4.shard(q, 1, 2, by="rows")}[
        function
    ]
    lent = nvfp4.QuantizedTensor(lend(q.codes).block_until_ready(), lend(q.scales).block_until_ready())
    with streams.current():
        streams.delay()
        result = copy(lent)
    del lent
    taken = lend(~q.codes), lend(~q.scales).block_until_ready()
    assert_bits(result.codes, copy(q).codes)
    assert taken


@pytest.mark.lengthy
def test_the_usual_call_takes_no_event_and_holds_nothing(simulated):
    cupy = Library("cupy")
    w, a = packed(cupy), arguments(on(cupy, 0))
    CALLS["mlp"](w, a)
    simulated.calls.clear()
    CALLS["mlp"](w, a)
    assert {name for name, _ in simulated.calls if "Ctx" not in name} <= {
        "cuLaunchKernelEx",
        "cuTensorMapReplaceAddress",
    }
    references = list(map(weakref.ref, vars(w).values()))
    gc.disable()
    try:
        del w
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


_FORKED = """
import os, sys, numpy as np, nvfp4
q, x = nvfp4.quantize(np.ones((32, 64))), np.ones((1, 64), "bfloat16")
w = nvfp4.pack(q)
want = nvfp4.gemm(x, w)
if os.fork() == 0:
    for call in (lambda: nvfp4.gemm(x, w), lambda: nvfp4.pack(q)):
        try:
            call()
        except RuntimeError as error:
            print("forked" in str(error) and "spawn" in str(error))
    del w
    print(nvfp4.gemm(x, nvfp4.pack(q, device="cpu")).tobytes() == want.tobytes())
    sys.exit()
os.wait()
print(nvfp4.gemm(x, w).tobytes() == want.tobytes())
"""


@pytest.mark.gpu
def test_a_forked_child_is_told_why_and_spoils_nothing():
    process = python("-W", "ignore::DeprecationWarning", "-c", _FORKED)
    out, errors = process.communicate(timeout=300)
    assert (out.split(), errors) == (["True"] * 4, "")


_ASYNC_ALLOCATOR = """
import torch
from tests.nvfp4.backends.calls import *
from tests.support import Library
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
put = Library("torch-cuda")
w, arrays = packed(put), on(put, 0)
for call in CALLS.values():
    call(w, arguments(arrays))
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    results = {name: call(w, arguments(arrays)) for name, call in CALLS.items()}
for seed in (1, 2):
    for key, late in on(put, seed).items():
        arrays[key].copy_(late)
    graph.replay()
    for name, result in results.items():
        check(result, name, w, seed)
print(len(results))
"""


@pytest.mark.gpu
def test_a_graph_replays_under_torch_s_asynchronous_allocator():
    Library("torch-cuda")
    process = python("-c", _ASYNC_ALLOCATOR, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert output_of(process) == str(len(CALLS))
