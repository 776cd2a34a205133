"""GPU memory from the caller's own library, so that its pool, its streams and its graphs all work."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nvfp4._interop import Origin, adopt, pointer, stream_handle
from nvfp4.cuda_kernels.launch import Queue
from nvfp4.cuda_kernels.runtime.driver import Allocation, Device, get_device
from nvfp4.cuda_kernels.specs import Scalar
from nvfp4.reference.arrays import Array, dtype_name, is_cupy, is_torch, on_device, to_numpy

ALIGNMENT = 16  # of TMA and of vector loads


class DeviceArray(NamedTuple):
    """A contiguous array in memory from the driver."""

    allocation: Allocation
    shape: tuple[int, ...]
    dtype: np.dtype


class Memory(ABC):
    """Allocates and copies for one call, inside its `scope`."""

    queue: Queue

    def __init__(self) -> None:
        self._staged: list[Array] = []  # copies must outlive the launch that reads them

    def scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def scratch(self, nbytes: int) -> int:
        self._staged.append(self.empty((nbytes,), "uint8"))
        return self.pointer(self._staged[-1])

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

    def check_device(self, origin: Origin, argument: str) -> None:
        index = self.queue.device.index
        if origin.device != index:
            raise ValueError(
                f"{argument} is on GPU {origin.device}, but the call runs on GPU {index}; move it"
            )

    def stage(self, x: Array, argument: str) -> int:
        """The address of x, or of a copy if it is on the host, strided or misaligned."""
        array, origin = adopt(x, argument)
        if origin.device is None:
            array = self.upload(to_numpy(array))
        else:
            self.check_device(origin, argument)
            array = _dense(array)
        self._staged.append(array)
        return self.pointer(array)

    def scalar(self, value: Any, argument: str) -> Scalar:
        if not on_device(value):
            return Scalar(0, value)
        array, origin = adopt(value, argument)
        self.check_device(origin, argument)
        return Scalar(pointer(array), 0.0)


def is_contiguous(array: Array) -> bool:
    return bool(array.is_contiguous() if is_torch(array) else array.flags.c_contiguous)


def _dense(array: Array) -> Array:
    if is_contiguous(array) and pointer(array) % ALIGNMENT == 0:
        return array
    if is_cupy(array):
        return array.copy(order="C")
    return array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


class DriverMemory(Memory):
    """For host arrays, whose results are copied back."""

    def __init__(self, device: Device, stream: int | None) -> None:
        super().__init__()
        self.queue = Queue(device, stream or 0)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        kind = np.dtype(dtype)
        return DeviceArray(Allocation(self.queue.device, math.prod(shape) * kind.itemsize), shape, kind)


class TorchMemory(Memory):
    def __init__(self, device: Device, stream: int | None) -> None:
        super().__init__()
        self._torch = sys.modules["torch"]
        current = self._torch.cuda.current_stream(device.index).cuda_stream
        self.queue = Queue(device, current if stream is None else stream)
        self._switches = self.queue.stream != current

    def scope(self) -> AbstractContextManager[Any]:
        if not self._switches:
            return nullcontext()
        cuda, index, stream = self._torch.cuda, self.queue.device.index, self.queue.stream
        return cuda.stream(cuda.ExternalStream(stream, index) if stream else cuda.default_stream(index))

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        torch = self._torch
        return torch.empty(
            shape, dtype=getattr(torch, dtype), device=torch.device("cuda", self.queue.device.index)
        )


class CupyMemory(Memory):
    def __init__(self, device: Device, stream: int | None) -> None:
        super().__init__()
        self._cupy = sys.modules["cupy"]
        current = self._cupy.cuda.get_current_stream(device.index).ptr
        self.queue = Queue(device, current if stream is None else stream)
        self._switches = self.queue.stream != current

    def scope(self) -> AbstractContextManager[Any]:
        return self._on_stream() if self._switches else self._cupy.cuda.Device(self.queue.device.index)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        cuda, handle = self._cupy.cuda, self.queue.stream
        foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        with cuda.Device(self.queue.device.index), cuda.Stream.from_external(foreign):
            yield

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._cupy.empty(shape, np.dtype(dtype))


def memory_for(origin: Origin, stream: Any, device: Device | None = None) -> Memory:
    """For a call on arrays from `origin`. Host arrays need to be told a device."""
    handle = stream_handle(stream)
    if origin.device is None:
        assert device is not None
        return DriverMemory(device, handle)
    kind = TorchMemory if origin.library == "torch" else CupyMemory
    return kind(device or get_device(origin.device), handle)
