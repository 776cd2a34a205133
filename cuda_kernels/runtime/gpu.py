"""A real GPU. Everything runs in its primary context, which CuPy and torch use too."""

import math
import os
import weakref
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from nvfp4.cuda_kernels.runtime import compatibility, tensor_maps
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.device import Allocation, Device, Grid, TiledTensor
from nvfp4.cuda_kernels.runtime.driver import check, checked_version, cu, outside_capture, record_event
from nvfp4.cuda_kernels.runtime.kernel import Kernel, largest_cluster
from nvfp4.cuda_kernels.runtime.lifetimes import Keeper
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import Binary

_RESERVED_BYTES = 1024  # An SM has this much more shared memory than one CTA can get.


@cache
def device_count() -> int:
    status = cu.cuInit(0)
    if status[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    check(status)
    checked_version()
    return check(cu.cuDeviceGetCount())


def current_index() -> int:
    """Returns the device that this thread last selected in any library, or else the first."""
    return int(check(cu.cuCtxGetDevice())) if int(check(cu.cuCtxGetCurrent())) else 0


class Gpu(Device):
    """One GPU. Driver calls that touch it go inside `with gpu:`."""

    index: int

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = check(cu.cuDeviceGet(index))
        self._context: Any = None
        self._context_address = -1
        self._kernels: dict[KernelSpec, Kernel] = {}
        self.keeper = Keeper(self)
        self.name = check(cu.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        self.driver = "CUDA {}.{}".format(*checked_version())
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        self._most_shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.l2_bytes = self._attribute("L2_CACHE_SIZE")
        # The driver gives kilohertz and bits. Data moves twice a cycle, and streaming reaches 92% of it.
        peak = 2e-6 * self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        self.bytes_per_nanosecond = 0.92 * peak or math.inf  # A virtual GPU may report 0.
        self.capability = tuple(self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.target = compatibility.build_target(self.capability)
        # The driver compiles for a card that the toolkit does not know.
        self.takes_ptx = self.target != compatibility.architecture(self.capability)

    @cached_property
    def max_cluster(self) -> int:  # type: ignore[override]
        if self.capability < (9, 0) or self.takes_ptx:
            return 1  # The portable kernel has no clusters.
        with self:
            return largest_cluster(self.target, self._most_shared_bytes)

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(cu.cuDeviceGetAttribute(attribute, self._handle))

    def __enter__(self) -> None:
        if self._context is None:  # A context takes GPU memory, so listing devices makes none.
            self._context = check(cu.cuDevicePrimaryCtxRetain(self._handle))
            self._context_address = int(self._context)
        check(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    def is_current(self) -> bool:
        """Says whether this thread is in the GPU's context already."""
        return int(check(cu.cuCtxGetCurrent())) == self._context_address

    def synchronize(self, stream: int) -> None:
        with self:
            check(cu.cuStreamSynchronize(stream))

    def is_capturing(self, stream: int) -> bool:
        with self:
            status = check(cu.cuStreamIsCapturing(stream))
        return bool(status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def follow(self, stream: int, other: int) -> None:
        """Has a stream wait for what another holds now. In a capture, that order is the caller's to make."""
        if any(each and self.is_capturing(each) for each in (stream, other)):
            return
        with self:
            event = record_event(other)
            check(cu.cuStreamWaitEvent(stream, event, 0))
            check(cu.cuEventDestroy(event))

    def allocate(self, nbytes: int) -> Allocation:
        return _Allocation(self, nbytes)

    def zero(self, pointer: int, words: int, stream: int) -> None:
        with self:
            check(cu.cuMemsetD32Async(pointer, 0, words, stream))

    def write(self, pointer: int, host: np.ndarray, stream: int) -> None:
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

    def tensor_map(self, tensor: TiledTensor) -> bytes:
        return _encode(self, tensor)

    def kernel(self, spec: KernelSpec, binary: Binary | None = None) -> Kernel:
        """Returns the loaded kernel. It is compiled if need be, unless its `binary` is given."""
        kernel = self._kernels.get(spec)
        if kernel is None:
            if self.capability < (8, 0):
                raise ValueError(f"the {self.name} is older than sm_80; move the data to the host")
            binary = binary or compile_kernel(spec, self.target)
            half_sm_bytes = (self._most_shared_bytes + _RESERVED_BYTES) // 2
            with self:
                kernel = self._kernels[spec] = Kernel(spec, binary, self.takes_ptx, half_sm_bytes)
        return kernel

    def launch(self, spec: KernelSpec, arguments: tuple[Any, ...], grid: Grid, stream: int) -> None:
        with self:
            self.kernel(spec).launch(arguments, grid, stream)


@cache
def get_gpu(index: int) -> Gpu:
    if not 0 <= index < device_count():
        raise ValueError(f"there is no GPU {index}: {device_count()} are visible, counted from 0")
    return Gpu(index)


class _Allocation:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        with gpu, outside_capture():
            self.pointer = int(check(cu.cuMemAlloc(max(nbytes, 1))))
        weakref.finalize(self, self._free, gpu, self.pointer, os.getpid()).atexit = False

    @staticmethod
    def _free(gpu: Gpu, pointer: int, owner: int) -> None:
        """Frees the memory, for which the driver first waits for every stream."""
        if os.getpid() == owner:  # A forked child has no driver.
            with gpu, outside_capture():
                cu.cuMemFree(pointer)


@lru_cache(maxsize=4096)
def _encode(gpu: Gpu, tensor: TiledTensor) -> bytes:
    with gpu:
        return tensor_maps.encode(tensor, gpu.capability[0])
