"""The memory of one call: where it comes from, what the call must wait for, and what must outlive it."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from nvfp4._backends.signatures import ALIGNMENT
from nvfp4._core.interop import Origin, adopt, byte_strides, deliver, pointer, stream_handle
from nvfp4.cuda_kernels.host.launch.elementwise import Queue
from nvfp4.cuda_kernels.host.specs import Rows, Scalar
from nvfp4.cuda_kernels.runtime.device import Allocation, Device
from nvfp4.cuda_kernels.runtime.gpu import Gpu, get_gpu
from nvfp4.reference.arrays import Array, dtype_name, is_cupy, is_torch, on_device, to_numpy
from nvfp4.reference.formats import BLOCK, FORMATS


class DeviceArray(NamedTuple):
    """A contiguous array in memory that the device allocated itself."""

    allocation: Allocation
    shape: tuple[int, ...]
    dtype: np.dtype


def protect(
    gpu: Gpu, stream: int, weights: Sequence[Any], lent: Sequence[Array], pooled: Sequence[Array]
) -> None:
    """Keeps memory from being handed out again while the launches just made on a stream can still use it.

    A library's pool reuses memory in the order of the stream that it was taken for, which is safe for
    launches on that same stream.

    Args:
        lent: arrays of other streams or other libraries.
        pooled: arrays of this stream, whose pool would not know that a graph uses them.
    """
    if stream and gpu.is_capturing(stream):
        gpu.keeper.with_graph(stream, (*weights, *lent, *pooled))
    elif lent or any(w._home not in (None, stream) for w in weights):
        gpu.keeper.until_done(stream, (*weights, *lent))


class Memory(ABC):
    """The allocator and copier of one call, which runs inside `with memory:`.

    Attributes:
        device: the one that `queue` launches on, which may hold a stand-in for it.
        weights: the packed weights that the call reads.
        made: every array that it has allocated.
        in_place: whether it has done nothing but launch kernels on the arguments as they came.
    """

    ignores_graphs = True  # whether the allocator would reuse memory that a captured graph refers to

    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.queue = device, Queue(device, stream)
        self.weights: list[Any] = []
        self.made: list[Array] = []
        self.in_place = True
        self._used: list[Array] = []  # the arguments, and any copies of them
        self._lent = False  # whether any of those belongs to another stream or library

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if isinstance(self.device, Gpu):
            pooled = self._used + self.made if self.ignores_graphs else ()
            protect(self.device, self.queue.stream, self.weights, self._used if self._lent else (), pooled)

    @abstractmethod
    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        self.made.append(self._allocate(shape, dtype))
        return self.made[-1]

    def scratch(self, nbytes: int) -> int:
        """Returns the address of new uninitialised bytes, which live as long as this object."""
        return self.pointer(self.empty((nbytes,), "uint8"))

    def pointer(self, array: Array) -> int:
        return array.allocation.pointer if isinstance(array, DeviceArray) else pointer(array)

    def upload(self, host: np.ndarray) -> Array:
        self.in_place = False
        array = self.empty(host.shape, dtype_name(host.dtype))
        native = np.ascontiguousarray(host, host.dtype.newbyteorder("="))
        self.queue.device.write(self.pointer(array), native, self.queue.stream)
        return array

    def download(self, array: Array) -> np.ndarray:
        self.in_place = False
        shape, dtype = tuple(array.shape), dtype_name(array.dtype)
        return self.queue.device.read(self.pointer(array), shape, dtype, self.queue.stream)

    def codes_and_scales(self, shape: tuple[int, ...], format: str) -> tuple[Array, Array]:
        """Allocates uninitialised codes and scales for values of this shape."""
        codes, scales = FORMATS[format].shapes(tuple(shape))
        return self.empty(codes, "uint8"), self.empty(scales, FORMATS[format].scale_dtype)

    def hand_over(self, array: Array, origin: Origin) -> Array:
        """Returns an array that was allocated here as an array of the caller's library."""
        return (
            origin.from_numpy(self.download(array))
            if isinstance(array, DeviceArray)
            else origin.export(array)
        )

    def deliver(self, arrays: list[Array], origin: Origin, outs: list[Array] | None) -> list[Array]:
        """Returns results as the caller's arrays, or in its `outs`, which on a GPU the kernel has written."""
        if outs is None:
            return [self.hand_over(array, origin) for array in arrays]
        return deliver(list(map(self.download, arrays)), origin, outs) if origin.device is None else outs

    def _is_capturing(self) -> bool:
        return isinstance(self.device, Gpu) and self.device.is_capturing(self.queue.stream)

    def wait(self, caller: str) -> None:
        """Waits for the stream, or raises ValueError in the name of `caller` if a graph is being captured."""
        if self._is_capturing():
            raise ValueError(f"{caller} waits for the GPU, which graph capture forbids; keep it outside")
        self.in_place = False
        if isinstance(self.device, Gpu):
            self.device.synchronize(self.queue.stream)

    def _follow(self, origin: Origin) -> None:
        """Orders the call after the current stream of an argument's library, where that was written."""
        assert isinstance(self.device, Gpu)
        kind = _LIBRARIES[origin.library]
        current = kind.current_stream(self.device.index)
        if current != self.queue.stream:
            self.device.follow(self.queue.stream, current)
        if origin.borrowed or kind is not type(self):
            self._lent, self.in_place = True, False

    def use(self, x: Array, argument: str, dense: bool = False) -> Array:
        """Returns a GPU array as one that the call's kernels may read or write, with any strides.

        With `dense`, that is a copy if x is strided or misaligned.
        """
        array, origin = adopt(x, argument)
        check_device(origin, self.device, argument)
        usable = _dense(array) if dense else array
        self._follow(origin)
        self._used += array, usable
        self.in_place &= usable is x
        return usable

    def stage(self, x: Array, argument: str) -> int:
        """Returns the address of x, or of a copy if x is on the host, strided or misaligned."""
        if on_device(x):
            return pointer(self.use(x, argument, dense=True))
        if self.queue.stream and self._is_capturing():
            raise ValueError(
                f"{argument} is on the host, and graph capture forbids the copy; move it to the GPU"
            )
        return self.pointer(self.upload(to_numpy(adopt(x, argument)[0])))

    def scalar(self, value: Any, argument: str) -> Scalar:
        """Returns a kernel's argument for one float32, or for one for each expert."""
        if math.prod(value.shape) > 1:
            return Scalar(self.stage(value, argument), 0.0, stride=4)
        return (
            Scalar(pointer(self.use(value, argument)), 0.0) if on_device(value) else Scalar(0, value.item())
        )

    def rows(self, shape: tuple[int, ...], offsets: Array) -> Rows:
        """Returns a kernel's argument for the rows of x, and stages the expert offsets if there are any."""
        if offsets is None:
            return Rows()
        staged = self.stage(offsets, "expert_offsets")
        return Rows(offsets=staged, experts=offsets.shape[0], m=shape[0], row_blocks=shape[1] // BLOCK)


def check_device(origin: Origin, device: Device, argument: str) -> None:
    """Raises ValueError unless an array is on the GPU that the call runs on."""
    if origin.device != device.index and not origin.rehearsal:
        place = "the emulator" if device.index is None else f"GPU {device.index}"
        raise ValueError(f"{argument} is on GPU {origin.device}, but the call runs on {place}; move it")


def is_contiguous(array: Array) -> bool:
    return bool(array.is_contiguous() if is_torch(array) else array.flags.c_contiguous)


def _dense(array: Array) -> Array:
    """Returns `array` if it is contiguous and aligned, or else a copy that is."""
    if is_contiguous(array) and pointer(array) % ALIGNMENT == 0:
        return array
    if is_cupy(array):
        return array.copy(order="C")
    return array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


class HostMemory(Memory):
    """The memory of a call on host arrays, which the device allocates. Results are copied back."""

    def __init__(self, device: Device, stream: int | None) -> None:
        super().__init__(device, stream or 0)

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        kind = np.dtype(dtype)
        return DeviceArray(self.device.allocate(math.prod(shape) * kind.itemsize), shape, kind)


class LibraryMemory(Memory):
    """Memory from the library of x, so that its pool, streams and graphs all work.

    While the call runs, its stream is the library's current one. So copies are made on that stream, and a
    library that takes a result through DLPack waits for it.
    """

    address: Any  # This is `pointer` for the library's own arrays, in a fraction of the time.

    def __init__(self, gpu: Gpu, stream: int | None, borrowed: bool = False) -> None:
        self.gpu, self._current = gpu, self.current_stream(gpu.index)
        super().__init__(gpu, self._current if stream is None else stream)
        self._lent = borrowed or self.queue.stream != self._current
        self._scope = ExitStack()

    @staticmethod
    @abstractmethod
    def current_stream(index: int) -> int: ...

    @staticmethod
    @abstractmethod
    def scope(index: int, stream: int, current: int) -> AbstractContextManager[Any]:
        """Returns a context in which the library works on this GPU and stream."""

    @staticmethod
    @abstractmethod
    def allocator(index: int, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        """Returns a function that makes such an array for the GPU's current stream."""

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.allocator(self.gpu.index, shape, dtype)()

    def __enter__(self) -> Self:
        if self.queue.stream != self._current:
            self.gpu.follow(self.queue.stream, self._current)
        self._scope.enter_context(self.scope(self.gpu.index, self.queue.stream, self._current))
        return self

    def __exit__(self, *exception: object) -> None:
        with self._scope:
            super().__exit__()


class TorchMemory(LibraryMemory):
    ignores_graphs = False  # `torch.cuda.graph` allocates from a pool that belongs to the graph.
    address = methodcaller("data_ptr")

    @staticmethod
    def current_stream(index: int) -> int:
        torch = sys.modules["torch"]
        quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # The public way takes microseconds.
        return quick(index) if quick else torch.cuda.current_stream(index).cuda_stream

    @staticmethod
    def scope(index: int, stream: int, current: int) -> AbstractContextManager[Any]:
        if stream == current:
            return nullcontext()
        cuda = sys.modules["torch"].cuda
        return cuda.stream(cuda.ExternalStream(stream, index) if stream else cuda.default_stream(index))

    @staticmethod
    def allocator(index: int, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        return partial(_empty_tensor(index, dtype).new_empty, shape)


@cache
def _empty_tensor(index: int, dtype: str) -> Array:
    """Returns a tensor with no memory, whose `new_empty` takes less host time than `torch.empty`."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=getattr(torch, dtype), device=torch.device("cuda", index))


class CupyMemory(LibraryMemory):
    address = attrgetter("data.ptr")

    @staticmethod
    def current_stream(index: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(index).ptr

    @staticmethod
    def scope(index: int, stream: int, current: int) -> AbstractContextManager[Any]:
        return sys.modules["cupy"].cuda.Device(index) if stream == current else _on_cupy_stream(index, stream)

    @staticmethod
    def allocator(index: int, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        return partial(_cupy_array, index, shape, np.dtype(dtype))


def _cupy_array(index: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(index):
        return cupy.empty(shape, dtype)


@contextmanager
def _on_cupy_stream(index: int, stream: int) -> Iterator[None]:
    cuda = sys.modules["cupy"].cuda
    with cuda.Device(index), cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream))):
        yield


_LIBRARIES: dict[str, type[LibraryMemory]] = {"torch": TorchMemory, "cupy": CupyMemory}


def memory_for(origin: Origin, stream: Any, device: Device | None = None) -> Memory:
    """Returns the Memory for a call on arrays from `origin`. For host arrays, `device` must be given."""
    handle = stream_handle(stream)
    if origin.rehearsal:
        return origin.rehearsal
    if origin.device is None:
        assert device is not None
        return HostMemory(device, handle)
    return _LIBRARIES[origin.library](get_gpu(origin.device), handle, origin.borrowed)


def keep_borrowed(origin: Origin, arrays: Sequence[Any]) -> None:
    """Keeps arrays alive for the work that is on the current stream of the library that borrowed them."""
    assert origin.device is not None
    protect(get_gpu(origin.device), _LIBRARIES[origin.library].current_stream(origin.device), (), arrays, ())


def extent(array: Array) -> range:
    """Returns the range of addresses that a GPU array spans."""
    if 0 in array.shape:
        return range(0)
    reach = [stride * (size - 1) for stride, size in zip(byte_strides(array), array.shape, strict=True)]
    start = pointer(array)
    return range(
        start + sum(r for r in reach if r < 0), start + sum(r for r in reach if r > 0) + array.itemsize
    )


def overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def writable_in_place(memory: Memory, given_outs: list[Array], inputs: dict[str, Array]) -> list[Array]:
    """Adopts the caller's `out` arrays, and checks that a kernel can write straight into them.

    They must not overlap each other, or the `inputs` that the kernel reads while it writes.
    """
    outs = []
    taken = {name: extent(array) for name, array in inputs.items() if on_device(array)}
    for given in given_outs:
        out = memory.use(given, "out")
        if not is_contiguous(out) or pointer(out) % out.itemsize:
            raise ValueError(
                f"out has strides of {byte_strides(out)} bytes, but on a GPU it must be contiguous "
                "and aligned to its dtype; pass a new array and copy from it"
            )
        mine = extent(out)
        for name, span in taken.items():
            if overlap(mine, span):
                raise ValueError(f"out overlaps {name}; give it its own memory")
        outs.append(out)
        taken["the other result"] = mine
    return outs
