"""Which backends exist, what each rests on, and which one a machine gets."""

import ctypes
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from nvfp4.cuda_kernels.runtime.toolchain import INSTALL_HINT
from nvfp4.reference.tensor import check_choice

if TYPE_CHECKING:
    from nvfp4.cuda_kernels.runtime.device import Device
    from nvfp4.cuda_kernels.runtime.gpu import Gpu


class Backend(NamedTuple):
    runs_on: str
    adder: str
    evidence: str
    capability: tuple[int, int] | None = None


BACKENDS = {
    "sm90": Backend("Hopper (H100, H200)", "hopper", "run on an H200, and emulated", (9, 0)),
    "reference": Backend("any CPU", "exact", "run; this is the oracle"),
}


class NoGPUError(RuntimeError):
    """No GPU can be used. `present` says that there may be one, behind a broken set-up."""

    def __init__(self, reason: str, present: bool) -> None:
        super().__init__(reason)
        self.present = present


def _gpu_present() -> bool:
    """Asks the driver directly, since cuda-bindings may be what is missing."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    stub_library, no_device = 34, 100
    return library.cuInit(0) not in (stub_library, no_device)


def gpus() -> list["Gpu"]:
    """All visible GPUs; there is at least one."""
    if not _gpu_present():
        raise NoGPUError("no NVIDIA GPU was found", present=False)
    try:
        from nvfp4.cuda_kernels.runtime.gpu import device_count, get_gpu
    except ImportError as error:
        raise NoGPUError(f"there is a GPU, but no cuda-bindings; {INSTALL_HINT}", present=True) from error
    try:
        return [get_gpu(index) for index in range(device_count())]
    except RuntimeError as error:
        raise NoGPUError(f"the CUDA driver does not start ({error})", present=True) from error


def backend_for(gpu: "Gpu") -> str | None:
    return next((name for name, backend in BACKENDS.items() if backend.capability == gpu.capability), None)


def _device_index(device: Any) -> int | None:
    """Of 1, "cuda:1", a torch.device or a cupy.cuda.Device. None stands for the current one."""
    text = str(getattr(device, "id", device))
    match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", text)
    if not match:
        raise ValueError(f"device={device!r} is unknown; pass a GPU's index, 'cuda:0' or 'cpu'")
    return None if match[1] is None else int(match[1])


def _usable_gpu(index: int | None) -> tuple[str, "Gpu"]:
    gpus()
    from nvfp4.cuda_kernels.runtime.gpu import current_index, get_gpu

    gpu = get_gpu(current_index() if index is None else index)
    backend = backend_for(gpu)
    if backend is None:
        raise NoGPUError(f"nvfp4 has no kernel for the {gpu.name} ({gpu.target})", present=True)
    return backend, gpu


def _emulator(backend: str, device: Any) -> "Device":
    if backend != "sm90":
        raise ValueError(f"emulate=True needs a GPU backend by name, not {backend!r}; pass backend='sm90'")
    if str(device) not in ("cpu", "None"):
        raise ValueError(f"emulate=True runs on the CPU, not on device={device!r}; leave one of them out")
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedH100

    return EmulatedH100()


def select(
    backend: str, device: Any, weights_index: int | None, emulate: bool
) -> tuple[str, "Device | None"]:
    """The backend and what runs it, for weights that are on GPU `weights_index` or the host."""
    check_choice("backend", backend, ("auto", *BACKENDS))
    if emulate:
        return backend, _emulator(backend, device)
    if str(device) == "cpu" or backend == "reference":
        if backend not in ("auto", "reference") or str(device) not in ("cpu", "None"):
            raise ValueError(f"backend={backend!r} does not run on device={device!r}; leave one of them out")
        return "reference", None
    try:
        return _usable_gpu(weights_index if device is None else _device_index(device))
    except NoGPUError as error:
        if backend != "auto" or device is not None:
            asked = f"backend={backend!r}" if backend != "auto" else f"device={device!r}"
            raise ValueError(f"{asked} cannot run here: {error}. backend='reference' needs no GPU") from None
        if error.present:
            warnings.warn(f"{error}, so the slow 'reference' backend will run on the CPU", stacklevel=3)
        return "reference", None
