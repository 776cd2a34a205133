"""Calls the CUDA driver, through cuda-bindings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from nvfp4.cuda_kernels.runtime.compatibility import check_driver
from nvfp4.cuda_kernels.runtime.toolchain import INSTALL_HINT

try:
    from cuda import bindings
    from cuda.bindings import driver as cu
except ImportError as error:
    raise ImportError(f"nvfp4 needs cuda-bindings to use a GPU; {INSTALL_HINT}") from error

_SUCCESS = cu.CUresult.CUDA_SUCCESS


class CudaError(RuntimeError):
    """The CUDA driver refused a call."""


def check(result: tuple[Any, ...]) -> Any:
    """Returns the value of a cuda-bindings call, or raises if its status is an error."""
    status = result[0]
    if status == _SUCCESS:
        return result[1] if len(result) > 1 else None
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # We always start the driver first.
        raise CudaError(
            f"{status.name}: CUDA does not work in a process that was forked after its parent had used it; "
            "start such processes with multiprocessing's 'spawn' method, or keep their work on the CPU"
        )
    raise CudaError(f"{status.name}: {(cu.cuGetErrorString(status)[1] or b'').decode()}")


@cache
def checked_version() -> tuple[int, int]:
    """Returns the CUDA release that the driver is for, or raises if the installed packages need a later."""
    version = divmod(check(cu.cuDriverGetVersion()) // 10, 100)
    check_driver(version, bindings.__version__)
    return version


def record_event(stream: int) -> Any:
    """Returns a new event that marks the stream's present end. The caller destroys it."""
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
    check(cu.cuEventRecord(event, stream))
    return event


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allows loading code or freeing memory while a graph is being captured, without spoiling it."""
    mode = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
