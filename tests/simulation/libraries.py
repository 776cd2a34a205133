"""As much of CuPy, and of a library like JAX, as the simulated driver's tests need.

Each has a pool that takes memory back in the order of one stream, and knows nothing of graphs.
"""

import contextlib
import weakref
from types import SimpleNamespace

import numpy as np

driver = None  # The fixture sets this.
_current = []


class Stream:
    def __init__(self, non_blocking=True, ptr=None):
        self.ptr = next(driver.numbers) if ptr is None else ptr

    @classmethod
    def from_external(cls, other):
        return cls(ptr=other.__cuda_stream__()[1])

    def __enter__(self):
        _current.append(self)
        return self

    def __exit__(self, *_):
        _current.pop()

    @property
    def done(self):
        return not driver.queues[self.ptr]

    def synchronize(self):
        driver.synchronize(self.ptr)

    def begin_capture(self):
        driver.begin_capture(self.ptr)

    def end_capture(self):
        graph = driver.capturing.pop(self.ptr)
        return SimpleNamespace(launch=lambda stream: driver.enqueue(stream.ptr, graph.run))


def get_current_stream(index=0):
    return _current[-1] if _current else Stream(ptr=0)


class Device(contextlib.nullcontext):
    def synchronize(self):
        driver.synchronize()


class _Block:
    def __init__(self, nbytes, stream):
        buffer = driver.memory.adopt(np.full(max(nbytes, 1), 0xFF, np.uint8))
        self.pointer, self.data = buffer.pointer, buffer.data
        weakref.finalize(self, _free, driver.queues[stream], buffer)


def _free(queue, buffer):
    if queue:
        queue.append(lambda: buffer)


class ndarray:
    """A NumPy view of a block. Only steps on a stream touch its values."""

    device = SimpleNamespace(id=0)

    def __init__(self, block, view):
        self._block, self._view = block, view
        distance = view.ctypes.data - block.data.ctypes.data
        self.data = SimpleNamespace(ptr=block.pointer + distance if view.size else 0, device_id=0)
        for name in ("shape", "dtype", "strides", "flags", "itemsize", "ndim", "size", "nbytes"):
            setattr(self, name, getattr(view, name))

    def _later(self):
        """Returns a function that gives the values, or faults if they have been freed by then."""
        pointer, view, memory = self._block.pointer, self._view, driver.memory
        return lambda: memory.describe(pointer) and view

    def __getitem__(self, where):
        where = np.index_exp[where]
        return ndarray(self._block, self._view[where if ... in where else (*where, ...)])

    def __setitem__(self, where, source):
        to, values = self._later(), source._later()
        driver.enqueue(get_current_stream().ptr, lambda: to().__setitem__(where, values()))

    def reshape(self, *shape):
        return ndarray(
            self._block, np.reshape(self._view, shape[0] if len(shape) == 1 else shape, copy=False)
        )

    @property
    def T(self):
        return ndarray(self._block, self._view.T)

    def copy(self, order="C"):
        result = empty(self.shape, self.dtype)
        result[...] = self
        return result

    def get(self):
        get_current_stream().synchronize()
        return self._later()().copy()

    def __dlpack_device__(self):
        return 2, 0


def empty(shape, dtype):
    dtype = np.dtype(dtype)
    nbytes = int(np.prod(shape)) * dtype.itemsize
    block = _Block(nbytes, get_current_stream().ptr)
    return ndarray(block, block.data[:nbytes].view(dtype).reshape(shape))


def asarray(host):
    result = empty(host.shape, host.dtype)
    result._view[...] = host
    return result


def zeros(shape, dtype):
    return asarray(np.zeros(shape, dtype))


def from_dlpack(lent):
    driver.order(get_current_stream().ptr, lent.stream)
    return lent._array[...]


class Lent:
    """An array of a library that works on a stream of its own, and that we can only borrow.

    As in JAX, only the readers of an imported array wait for it, and the library's other work goes on.
    """

    STREAM, IMPORTS = 99, 98

    def __init__(self, array, stream=STREAM):
        self._array, self.stream = array, stream
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    @classmethod
    def asarray(cls, host):
        with Stream(ptr=cls.STREAM):
            return cls(asarray(host).copy())  # The copy is still on its way when this returns.

    @classmethod
    def from_dlpack(cls, array):
        driver.order(cls.IMPORTS, get_current_stream().ptr)
        return cls(array, cls.IMPORTS)

    def __array__(self, dtype=None, copy=None):
        with Stream(ptr=self.stream):
            return self._array.get()

    def reshape(self, *shape):
        return Lent(self._array.reshape(*shape), self.stream)

    def block_until_ready(self):
        driver.synchronize(self.stream)
        return self

    def __array_namespace__(self):
        return Lent

    def __dlpack_device__(self):
        return 2, 0


cuda = SimpleNamespace(Stream=Stream, Device=Device, get_current_stream=get_current_stream)


def RawKernel(source, name):
    """Stands for a kernel that delays its stream, which here is always as late as it can be."""
    return lambda *_: driver.enqueue(get_current_stream().ptr, lambda: None)
