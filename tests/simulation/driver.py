"""A CUDA driver whose kernels run in the emulator, as late as the rules of streams allow.

A stream runs only when something waits for it, so a missing wait always shows. Freed memory is unmapped, so a
kernel that outlives its arguments always faults.
"""

import ctypes
import itertools
import struct
import weakref
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np

from nvfp4.cuda_kernels.runtime import gpu
from nvfp4.cuda_kernels.runtime.driver import cu
from nvfp4.cuda_kernels.runtime.emulated import _parsed
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.tensor_maps import LAYOUT, TensorMap
from tests.cuda_kernels.mock_driver import MockDriver

_ACTIVE, _IDLE = (
    getattr(cu.CUstreamCaptureStatus, f"CU_STREAM_CAPTURE_STATUS_{s}") for s in ("ACTIVE", "NONE")
)


class Graph:
    """Its user objects end with the last reference to it, which a queued launch also holds."""

    def __init__(self, number):
        self.number, self.steps = number, []

    def run(self):
        for step in self.steps:
            step()


class SimulatedDriver(MockDriver):
    """An H100. With a `clock`, which gives the nanoseconds of a spec and a launch's grid, no kernel runs."""

    def __init__(self, monkeypatch):
        self.memory, self.clock, self.now, self.launched = GlobalMemory(), None, 0.0, []
        self.queues, self.capturing, self.objects = defaultdict(deque), {}, {}
        self.numbers, self.open = itertools.count(100), True
        super().__init__(monkeypatch, (9, 0))
        make, free = gpu.Kernel, gpu._Allocation._free

        def load(spec, binary, *options):
            kernel = make(spec, binary, *options)
            kernel._function = cu.CUfunction(self._add((spec, binary.ptx, kernel.codes)))
            return kernel

        monkeypatch.setattr(gpu, "Kernel", load)
        monkeypatch.setattr(gpu._Allocation, "_free", staticmethod(lambda *a: self.open and free(*a)))

    def answers(self):
        forget = lambda handle: self.objects.pop(int(handle)) and None  # noqa: E731
        return {
            "cuMemAlloc": self._allocate,
            "cuMemFree": lambda pointer: self.synchronize() or forget(pointer),
            "cuMemsetD32Async": lambda at, value, words, s: self._write(at, np.full(words, value, "u4"), s),
            "cuMemcpyHtoDAsync": lambda at, host, size, s: self._write(at, ctypes.string_at(host, size), s),
            "cuMemcpyDtoHAsync": self._read,
            "cuTensorMapEncodeTiled": _encode,
            "cuTensorMapReplaceAddress": _replace_address,
            "cuLaunchKernelEx": self._launch,
            "cuStreamCreate": lambda flags: cu.CUstream(next(self.numbers)),
            "cuStreamSynchronize": self.synchronize,
            "cuStreamWaitEvent": lambda stream, event, flags: self._wait(stream, self.objects[int(event)]),
            "cuEventCreate": lambda flags: cu.CUevent(self._add(SimpleNamespace(time=0.0))),
            "cuEventRecord": lambda event, stream: self._record(self.objects[int(event)], stream),
            "cuEventQuery": lambda event: (
                (cu.CUresult.CUDA_ERROR_NOT_READY,) if self.objects[int(event)].time is None else None
            ),
            "cuEventElapsedTime": lambda a, b: (self.objects[int(b)].time - self.objects[int(a)].time) / 1e6,
            "cuStreamBeginCapture": lambda stream, mode: self.begin_capture(stream),
            "cuStreamEndCapture": lambda stream: cu.CUgraph(self._add(self.capturing.pop(stream))),
            "cuStreamIsCapturing": lambda stream: _ACTIVE if stream in self.capturing else _IDLE,
            "cuStreamGetCaptureInfo": lambda stream: (
                cu.CUresult.CUDA_SUCCESS,
                *(_ACTIVE, cu.cuuint64_t(self.capturing[stream].number), cu.CUgraph(stream), [], [], 0),
            ),
            "cuUserObjectCreate": lambda data, function, count, flags: cu.CUuserObject(
                self._add(partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(function)), data))
            ),
            "cuGraphRetainUserObject": lambda graph, token, count, flags: (
                weakref.finalize(self.capturing[int(graph)], self.objects.pop(int(token))) and None
            ),
            "cuGraphInstantiate": lambda graph, flags: cu.CUgraphExec(self._add(self.objects[int(graph)])),
            "cuGraphLaunch": lambda graph, stream: self.enqueue(stream, self.objects[int(graph)].run),
            **dict.fromkeys(["cuEventDestroy", "cuGraphDestroy", "cuGraphExecDestroy"], forget),
        }

    def _add(self, thing):
        self.objects[number := next(self.numbers)] = thing
        return number

    def enqueue(self, stream, step):
        (self.capturing[stream].steps if stream in self.capturing else self.queues[stream]).append(step)

    def synchronize(self, stream=None):
        assert not self.capturing if stream is None else stream not in self.capturing, "this spoils a capture"
        for queue in list(self.queues.values()) if stream is None else [self.queues[stream]]:
            while queue:
                queue.popleft()()

    def begin_capture(self, stream):
        self.capturing[stream] = Graph(next(self.numbers))

    def _record(self, event, stream):
        assert stream not in self.capturing, "such an event can never be queried"
        event.stream, event.time = stream, None
        self.enqueue(stream, lambda: setattr(event, "time", self.now))

    def _wait(self, stream, event):
        assert stream not in self.capturing, "a capture cannot wait for work outside it"

        def catch_up():
            while event.time is None:
                self.queues[event.stream].popleft()()

        self.enqueue(stream, catch_up)

    def order(self, stream, other):
        """Has a stream wait for another, as the libraries do when they exchange an array."""
        if stream != other:
            self._record(event := SimpleNamespace(), other)
            self._wait(stream, event)

    def _allocate(self, nbytes):
        buffer = self.memory.allocate(nbytes)
        self.objects[buffer.pointer] = buffer
        return cu.CUdeviceptr(buffer.pointer)

    def _write(self, pointer, data, stream):
        values = np.frombuffer(data, np.uint8)
        if not self.clock:
            self.enqueue(stream, lambda: self.memory.write(pointer + np.arange(len(values)), values))

    def _read(self, host, pointer, size, stream):
        def copy():
            values = bytes(size) if self.clock else self.memory.read(pointer + np.arange(size)).tobytes()
            ctypes.memmove(host, values, size)

        self.enqueue(stream, copy)

    def _launch(self, config, function, pointers, extra):
        spec, ptx, codes = self.objects[int(function)]
        fields = zip((ctypes.c_void_p * len(codes)).from_address(pointers), codes, strict=True)
        arguments = [ctypes.string_at(at, struct.calcsize(code)) for at, code in fields]
        grid, cluster = (config.gridDimX, config.gridDimY, 1), (1, config.gridDimY, 1)
        shape = {"cluster": cluster, "shared_bytes": config.sharedMemBytes}

        def run():
            if self.clock:
                self.now += self.clock(spec, grid)
            else:
                _parsed(ptx).launch(self.memory, arguments, grid, spec.threads, **shape)

        self.launched.append(spec)
        self.enqueue(int(config.hStream), run)


def _encode(kind, rank, pointer, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    item_bytes = int(kind.name.rpartition("UINT")[2]) // 8
    width = int(swizzle.name.rpartition("_")[2].replace("NONE", "0B")[:-1])
    axes = (tuple(map(int, each)) for each in (sizes, strides, box))
    encoded = cu.CUtensorMap()
    ctypes.memmove(encoded.getPtr(), bytes(TensorMap(pointer, item_bytes, *axes, width)), LAYOUT.itemsize)
    return encoded


def _replace_address(tensor_map, address):
    ctypes.memmove(tensor_map.getPtr() + LAYOUT.fields["global_address"][1], address.to_bytes(8, "little"), 8)
