"""What the one-thread-per-item kernels share."""

from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.ptx.memory import load_float
from nvfp4.cuda_kernels.runtime.numba_glue import device, u64


@device
def item_index() -> int:
    return u64(threads.block_index()) * threads.block_threads() + threads.thread_index()


@device
def read_scalar(pointer: int, value: float) -> float:
    """See `specs.Scalar`."""
    return load_float(pointer) if pointer != 0 else value
