"""Says which backends exist, what each rests on, and which one a machine gets."""

import ctypes
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from nvfp4._backends import verdicts
from nvfp4.cuda_kernels.host.families import (
    SM80,
    SM90,
    SM90_FP8,
    SM90_PAIR,
    SM90_TEAMS,
    SM100,
    SM100_F16,
    SM120,
    Family,
)
from nvfp4.cuda_kernels.host.layouts.slabs import FRAGMENTS, TENSOR_SLABS, WARP_SLABS, WeightLayout
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.compatibility import DriverTooOld, architecture
from nvfp4.cuda_kernels.runtime.toolchain import INSTALL_HINT
from nvfp4.reference.adders import ONE_MULTIPLY_SHIFT
from nvfp4.reference.tensor import check_choice

if TYPE_CHECKING:
    from nvfp4.cuda_kernels.runtime.device import Device
    from nvfp4.cuda_kernels.runtime.gpu import Gpu


class Backend(NamedTuple):
    """A layout of packed weights, and the kernels that read it.

    Attributes:
        runs_on: the cards that it is for, in words.
        evidence: whether it has been run or only emulated, in words.
        families: its kernel families. A call goes to the first that takes its x.
        targets: the targets that the tests build for. The emulator stands in for the first.
        layout: how it packs NVFP4 weights.
        has_run: whether it has run on real hardware. If not, each card must pass a self-check first.
        one_multiply_tokens: up to this height, its 16-bit tiles decode NVFP4 with one multiply by default.
    """

    runs_on: str
    evidence: str
    families: tuple[Family, ...] = ()
    targets: tuple[str, ...] = ()
    layout: WeightLayout = FRAGMENTS
    has_run: bool = True
    one_multiply_tokens: int = 0

    def family_for(self, x_format: str | None, compute: str | None = None) -> Family:
        """Returns the family that multiplies x of this format. None stands for floats."""
        return next(family for family in self.families if family.takes(x_format, compute))

    def weight_shift(self, tile: Tile, format: str) -> int:
        """Returns the `weight_shift` of a dense call that takes this tile, and names no split-K."""
        applies = format == "nvfp4" and not tile.compute and tile.tokens <= self.one_multiply_tokens
        return ONE_MULTIPLY_SHIFT if applies else 0

    def has(self, compute: str | None) -> bool:
        """Says whether the backend has this arithmetic. The oracle has them all."""
        return not self.families or any(family.compute == compute for family in self.families)


PORTABLE = "sm80"
BACKENDS = {
    "sm80": Backend(
        runs_on="Ampere, Ada and all later",
        evidence="run on an H100; emulated for the rest",
        families=(SM80,),
        targets=("sm_90a", "sm_80", "sm_89", "sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a"),
    ),
    "sm90": Backend(
        runs_on="Hopper (H100, H200)",
        evidence="run on an H100, and emulated",
        families=(SM90, SM90_TEAMS, SM90_PAIR, SM90_FP8),
        targets=("sm_90a",),
        one_multiply_tokens=128,  # Taller tiles are limited by the tensor core, and gain nothing.
    ),
    "sm100": Backend(
        runs_on="B200, B300, Thor",
        evidence="emulated, never run",
        families=(SM100, SM100_F16, SM80),
        targets=("sm_100a", "sm_103a", "sm_110a"),
        layout=TENSOR_SLABS,
        has_run=False,
    ),
    "sm120": Backend(
        runs_on="RTX 50, RTX PRO, GB10",
        evidence="emulated, never run",
        families=(SM120, SM80),
        targets=("sm_120a", "sm_121a"),
        layout=WARP_SLABS,
        has_run=False,
    ),
    "reference": Backend(runs_on="any CPU", evidence="run; this is the oracle"),
}
GPU_BACKENDS = tuple(name for name, backend in BACKENDS.items() if backend.targets)


def has_run(family: Family) -> bool:
    """Says whether the kernel has run on real hardware, in any backend."""
    return any(backend.has_run and family in backend.families for backend in BACKENDS.values())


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
    """Returns all visible GPUs, or raises if there is none."""
    if not _gpu_present():
        raise NoGPUError("no NVIDIA GPU was found", present=False)
    try:
        from nvfp4.cuda_kernels.runtime.gpu import device_count, get_gpu
    except ImportError as error:
        raise NoGPUError(f"there is a GPU, but no cuda-bindings; {INSTALL_HINT}", present=True) from error
    try:
        return [get_gpu(index) for index in range(device_count())]
    except DriverTooOld as error:
        raise NoGPUError(str(error), present=True) from error
    except RuntimeError as error:
        raise NoGPUError(f"the CUDA driver does not start ({error})", present=True) from error


def _made_for(target: str) -> str | None:
    own = (name for name in GPU_BACKENDS if name != PORTABLE and target in BACKENDS[name].targets)
    return next(own, None)


def backend_for(gpu: "Device") -> str | None:
    """Names the best backend that the toolkit can build for this card, whatever its self-check may say."""
    return _made_for(gpu.target) or (PORTABLE if gpu.capability >= (8, 0) else None)


def _failure(backend: str, gpu: "Device", format: str = "nvfp4") -> str | None:
    """Says why a backend that the card could run must not be used on it, or returns None."""
    proven = BACKENDS[backend].has_run or not BACKENDS[backend].layout.holding(format).block_scaled
    reason = None if proven else verdicts.first_failure(backend, gpu, format)
    return reason and (
        f"backend {backend!r} failed its self-check on the {gpu.name} ({reason}). "
        "`nvfp4 selftest` checks again, and writes a report to send us"
    )


def trusts_conversions(gpu: "Device") -> bool:
    """Says whether to quantize with the card's own FP4 conversions, which its self-check covers."""
    backend = backend_for(gpu)
    if backend is None or not BACKENDS[backend].layout.block_scaled:
        return False
    if failure := _failure(backend, gpu):
        warnings.warn(f"{failure}. Ordinary instructions will make the same bytes", stacklevel=4)
    return not failure


def _device_index(device: Any) -> int | None:
    """Returns the index in 1, "cuda:1", a torch.device or a CuPy Device. None stands for the current GPU."""
    text = str(getattr(device, "id", device))
    match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", text)
    if not match:
        raise ValueError(f"device={device!r} is unknown; pass a GPU's index, 'cuda:0' or 'cpu'")
    return None if match[1] is None else int(match[1])


def _gpu(index: int | None) -> "Device":
    gpus()
    from nvfp4.cuda_kernels.runtime.gpu import current_index, get_gpu

    return get_gpu(current_index() if index is None else index)


def _usable_gpu(backend: str, index: int | None) -> tuple[str, "Device"]:
    gpu = _gpu(index)
    own = backend_for(gpu)
    if own is None:
        raise NoGPUError(f"nvfp4 has no kernel for the {gpu.name} ({gpu.target})", present=True)
    card = architecture(gpu.capability)
    if (lost := _made_for(card)) and lost != own and backend in ("auto", lost):
        reason = f"the CUDA toolkit does not know the {gpu.name} ({card}); the `cuda` extra has one that does"
        if backend == lost:
            raise NoGPUError(reason, present=True)
        warnings.warn(f"{reason}. The slower {PORTABLE!r} backend will run", stacklevel=5)
    if backend not in ("auto", own, PORTABLE):
        raise NoGPUError(f"the {gpu.name} is {card}, whose backend is {own!r}", present=True)
    return own if backend == "auto" else backend, gpu


def _emulator(backend: str, device: Any) -> "Device":
    if backend not in GPU_BACKENDS:
        names = ", ".join(map(repr, GPU_BACKENDS))
        raise ValueError(f"emulate=True needs a GPU backend by name, not {backend!r}; pass one of {names}")
    if str(device) not in ("cpu", "None"):
        raise ValueError(f"emulate=True runs on the CPU, not on device={device!r}; leave one of them out")
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

    return EmulatedGpu(BACKENDS[backend].targets[0])


def locate(
    backend: str, device: Any, weights_index: int | None, emulate: bool
) -> tuple[str, "Device | None"]:
    """Returns the backend that is asked for and what runs it. `weights_index` is the weights' GPU, if any."""
    check_choice("backend", backend, ("auto", *BACKENDS))
    if emulate:
        return backend, _emulator(backend, device)
    if str(device) == "cpu" or backend == "reference":
        if backend not in ("auto", "reference") or str(device) not in ("cpu", "None"):
            raise ValueError(f"backend={backend!r} does not run on device={device!r}; leave one of them out")
        return "reference", None
    try:
        return _usable_gpu(backend, weights_index if device is None else _device_index(device))
    except NoGPUError as error:
        if backend != "auto" or device is not None:
            asked = f"backend={backend!r}" if backend != "auto" else f"device={device!r}"
            raise ValueError(f"{asked} cannot run here: {error}. backend='reference' needs no GPU") from None
        if error.present:
            warnings.warn(f"{error}, so the slow 'reference' backend will run on the CPU", stacklevel=4)
        return "reference", None


def select(
    backend: str, device: Any, weights_index: int | None, emulate: bool, format: str
) -> tuple[str, "Device | None"]:
    """Does what `locate` does, and makes sure that a real card has passed its self-check for this format."""
    chosen, runner = locate(backend, device, weights_index, emulate)
    if runner is None or emulate or not (failure := _failure(chosen, runner, format)):
        return chosen, runner
    if backend != "auto":
        raise RuntimeError(f"{failure}. Until then, pass backend={PORTABLE!r}")
    warnings.warn(f"{failure}. The slower {PORTABLE!r} backend will run", stacklevel=3)
    return PORTABLE, runner
