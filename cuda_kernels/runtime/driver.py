"""GPUs, their memory and their tensor maps, through cuda-bindings.

Everything runs in a device's primary context, which CuPy and torch use too.
"""

import ctypes
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np

from nvfp4.cuda_kernels.runtime.toolchain import INSTALL_HINT

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise ImportError(f"nvfp4 needs cuda-bindings to use a GPU; {INSTALL_HINT}") from error


class CudaError(RuntimeError):
    """The CUDA driver refused a call."""


def check(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which comes after its status."""
    status = result[0]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{status.name}: {(cu.cuGetErrorString(status)[1] or b'').decode()}")
    return result[1] if len(result) > 1 else None


@cache
def device_count() -> int:
    status = cu.cuInit(0)
    if status[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    check(status)
    return check(cu.cuDeviceGetCount())


def current_index() -> int:
    """The device that this thread last selected in any library, or else the first."""
    return int(check(cu.cuCtxGetDevice())) if int(check(cu.cuCtxGetCurrent())) else 0


class Device:
    """One GPU. Calls that touch it go inside `with device:`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = check(cu.cuDeviceGet(index))
        self._context: Any = None
        self.name: str = check(cu.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        self.l2_bytes = self._attribute("L2_CACHE_SIZE")
        # Kilohertz and bits, twice a cycle. Streaming reaches about 92% of that.
        peak = 2e-6 * self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        self.bytes_per_nanosecond = 0.92 * peak or math.inf  # a virtual GPU may not say
        self.capability = tuple(self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        major, minor = self.capability
        self.target = f"sm_{major}{minor}{'a' if major >= 9 else ''}"

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(cu.cuDeviceGetAttribute(attribute, self._handle))

    def __enter__(self) -> None:
        if self._context is None:  # a context takes GPU memory, so listing devices makes none
            self._context = check(cu.cuDevicePrimaryCtxRetain(self._handle))
        check(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    def synchronize(self, stream: int) -> None:
        with self:
            check(cu.cuStreamSynchronize(stream))

    def is_capturing(self, stream: int) -> bool:
        with self:
            status = check(cu.cuStreamIsCapturing(stream))
        return bool(status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def zero(self, pointer: int, words: int, stream: int) -> None:
        with self:
            check(cu.cuMemsetD32Async(pointer, 0, words, stream))

    def write(self, pointer: int, host: np.ndarray, stream: int) -> None:
        """Copies a contiguous array in, and waits, since the caller may free or change it next."""
        if host.nbytes:
            with self:
                check(cu.cuMemcpyHtoDAsync(pointer, host.ctypes.data, host.nbytes, stream))
            self.synchronize(stream)

    def read(self, pointer: int, shape: tuple[int, ...], dtype: Any, stream: int) -> np.ndarray:
        host = np.empty(shape, dtype)
        if host.nbytes:
            with self:
                check(cu.cuMemcpyDtoHAsync(host.ctypes.data, pointer, host.nbytes, stream))
            self.synchronize(stream)
        return host


@cache
def get_device(index: int) -> Device:
    if not 0 <= index < device_count():
        raise ValueError(f"there is no GPU {index}: {device_count()} are visible, counted from 0")
    return Device(index)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allows loading code or freeing memory while a graph is being captured, without spoiling it."""
    mode = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


class Allocation:
    """GPU memory for callers who have no GPU library to allocate it with."""

    def __init__(self, device: Device, nbytes: int) -> None:
        with device, outside_capture():
            self.pointer = int(check(cu.cuMemAlloc(max(nbytes, 1))))
        weakref.finalize(self, self._free, device, self.pointer).atexit = False

    @staticmethod
    def _free(device: Device, pointer: int) -> None:
        with device, outside_capture():
            cu.cuMemFree(pointer)


@lru_cache(maxsize=4096)
def tensor_map(
    device: Device,
    pointer: int,
    item_bytes: int,
    sizes: tuple[int, ...],
    byte_strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzled: bool,
) -> bytes:
    """A TMA descriptor, innermost axis first, that reads zeros beyond `sizes`. The swizzle is 128-byte."""
    swizzle = "128B" if swizzled else "NONE"
    with device:
        encoded = cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_bytes}"),
            len(sizes),
            pointer,
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(stride) for stride in byte_strides],
            [cu.cuuint32_t(size) for size in box],
            [cu.cuuint32_t(1)] * len(sizes),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(check(encoded).getPtr(), 128)
