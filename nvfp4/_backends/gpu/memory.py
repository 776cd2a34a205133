"""Allocates GPU memory through the caller's own library, so that its pool, streams and graphs all work."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nvfp4._core.interop import Origin, adopt, byte_strides, deliver, pointer, stream_handle
from nvfp4.cuda_kernels.host.launch.elementwise import Queue
from nvfp4.cuda_kernels.host.specs import Rows, Scalar
from nvfp4.cuda_kernels.runtime.device import Allocation, Device
from nvfp4.cuda_kernels.runtime.gpu import Gpu, get_gpu
from nvfp4.reference.arrays import Array, dtype_name, is_cupy, is_torch, on_device, to_numpy
from nvfp4.reference.formats import BLOCK, FORMATS

ALIGNMENT = 16  # TMA and vector loads need addresses that are multiples of this.


class DeviceArray(NamedTuple):
    """A contiguous array in memory that the device allocated itself."""

    allocation: Allocation
    shape: tuple[int, ...]
    dtype: np.dtype


class Memory(ABC):
    """The allocator and copier for one call, which must use it inside its `scope`."""

    queue: Queue

    def __init__(self) -> None:
        self._staged: list[Array] = []  # Copies must outlive the launch that reads them.
        self.workspaces: list[Array] = []
        self.in_place = True  # It stays True while no argument has been copied.

    def scope(self) -> AbstractContextManager[Any]:
        """Returns a context in which the array library works on this call's device and stream."""
        return nullcontext()

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def scratch(self, nbytes: int) -> int:
        """Returns the address of new uninitialised bytes, which live as long as this object."""
        self.workspaces.append(self.empty((nbytes,), "uint8"))
        return self.pointer(self.workspaces[-1])

    def pointer(self, array: Array) -> int:
        return array.allocation.pointer if isinstance(array, DeviceArray) else pointer(array)

    def upload(self, host: np.ndarray) -> Array:
        array = self.empty(host.shape, dtype_name(host.dtype))
        native = np.ascontiguousarray(host, host.dtype.newbyteorder("="))
        self.queue.device.write(self.pointer(array), native, self.queue.stream)
        return array

    def download(self, array: Array) -> np.ndarray:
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

    def _check_not_capturing(self, argument: str) -> None:
        device = self.queue.device
        if self.queue.stream and isinstance(device, Gpu) and device.is_capturing(self.queue.stream):
            raise ValueError(
                f"{argument} is on the host, and graph capture forbids the copy; move it to the GPU"
            )

    def stage(self, x: Array, argument: str) -> int:
        """Returns the address of x, or of a copy if x is on the host, strided or misaligned."""
        array, origin = adopt(x, argument)
        if origin.device is None:
            self._check_not_capturing(argument)
            array = self.upload(to_numpy(array))
        else:
            check_device(origin, self.queue.device, argument)
            array = _dense(array)
        self._staged.append(array)
        self.in_place &= array is x
        return self.pointer(array)

    def scalar(self, value: Any, argument: str) -> Scalar:
        """Returns a kernel's argument for one float32, or for one for each expert."""
        if math.prod(value.shape) > 1:
            return Scalar(self.stage(value, argument), 0.0, stride=4)
        if not on_device(value):
            return Scalar(0, value.item())
        array, origin = adopt(value, argument)
        check_device(origin, self.queue.device, argument)
        return Scalar(pointer(array), 0.0)

    def rows(self, shape: tuple[int, ...], offsets: Array) -> Rows:
        """Returns a kernel's argument for the rows of x, and stages the expert offsets if there are any."""
        if offsets is None:
            return Rows()
        staged = self.stage(offsets, "expert_offsets")
        return Rows(offsets=staged, experts=offsets.shape[0], m=shape[0], row_blocks=shape[1] // BLOCK)


def check_device(origin: Origin, device: Device, argument: str) -> None:
    """Raises ValueError unless an array is on the GPU that the call runs on."""
    if origin.device != device.index:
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
        super().__init__()
        self.queue = Queue(device, stream or 0)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        kind = np.dtype(dtype)
        return DeviceArray(self.queue.device.allocate(math.prod(shape) * kind.itemsize), shape, kind)


class TorchMemory(Memory):
    """The memory of a call on torch tensors, which comes from torch's allocator."""

    @staticmethod
    def current_stream(index: int) -> int:
        torch = sys.modules["torch"]
        quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # The public way takes microseconds.
        return quick(index) if quick else torch.cuda.current_stream(index).cuda_stream

    def __init__(self, gpu: Gpu, stream: int | None) -> None:
        super().__init__()
        self._torch = sys.modules["torch"]
        current = self.current_stream(gpu.index)
        self.queue = Queue(gpu, current if stream is None else stream)
        self._switches = self.queue.stream != current

    def scope(self) -> AbstractContextManager[Any]:
        if not self._switches:
            return nullcontext()
        cuda = self._torch.cuda
        index = self.queue.device.index
        stream = self.queue.stream
        return cuda.stream(cuda.ExternalStream(stream, index) if stream else cuda.default_stream(index))

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        torch = self._torch
        return torch.empty(
            shape, dtype=getattr(torch, dtype), device=torch.device("cuda", self.queue.device.index)
        )


class CupyMemory(Memory):
    """The memory of a call on CuPy arrays, which comes from CuPy's pool."""

    @staticmethod
    def current_stream(index: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(index).ptr

    def __init__(self, gpu: Gpu, stream: int | None) -> None:
        super().__init__()
        self._cupy = sys.modules["cupy"]
        current = self.current_stream(gpu.index)
        self.queue = Queue(gpu, current if stream is None else stream)
        self._switches = self.queue.stream != current

    def scope(self) -> AbstractContextManager[Any]:
        return self._on_stream() if self._switches else self._cupy.cuda.Device(self.queue.device.index)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        cuda = self._cupy.cuda
        handle = self.queue.stream
        foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        with cuda.Device(self.queue.device.index), cuda.Stream.from_external(foreign):
            yield

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._cupy.empty(shape, np.dtype(dtype))


def memory_for(origin: Origin, stream: Any, device: Device | None = None) -> Memory:
    """Returns the Memory for a call on arrays from `origin`. For host arrays, `device` must be given."""
    handle = stream_handle(stream)
    if origin.device is None:
        assert device is not None
        return HostMemory(device, handle)
    kind = TorchMemory if origin.library == "torch" else CupyMemory
    return kind(get_gpu(origin.device), handle)


def synchronize(origin: Origin, stream: int | None, caller: str) -> None:
    """Waits for the stream, or raises ValueError in the name of `caller` if a graph is being captured."""
    assert origin.device is not None
    gpu = get_gpu(origin.device)
    stream = memory_for(origin, stream).queue.stream
    if gpu.is_capturing(stream):
        raise ValueError(f"{caller} waits for the GPU, which graph capture forbids; keep it outside")
    gpu.synchronize(stream)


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
        out, origin = adopt(given, "out")
        check_device(origin, memory.queue.device, "out")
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
