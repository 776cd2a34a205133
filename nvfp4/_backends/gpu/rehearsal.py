"""Finds the kernels that calls need by rehearsing them, and compiles those on every core."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import numpy as np
from tqdm.auto import tqdm

from nvfp4._backends.gpu.memory import Memory
from nvfp4._core.interop import Origin
from nvfp4._core.placeholder import Placeholder
from nvfp4.cuda_kernels.host.launch.elementwise import Queue
from nvfp4.cuda_kernels.runtime import compiler
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import Binary


class _NoteTaker:
    """Stands in for a device, and only notes which kernels are launched."""

    def __init__(self, device: Device) -> None:
        self.target, self.sms, self.capability = device.target, device.sms, device.capability
        self.kernels: dict[KernelSpec, None] = {}

    def launch(self, spec: KernelSpec, *_: Any) -> None:
        self.kernels[spec] = None

    def _skip(self, *_: Any) -> None:
        pass

    zero = write = tensor_map = _skip


class Rehearsal(Memory):
    """The memory of every call on its placeholders. Such a call takes the usual way, but nothing runs."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, 0)
        notes = _NoteTaker(device)
        self.queue, self.kernels = Queue(cast(Device, notes), 0), notes.kernels

    def __exit__(self, *exception: object) -> None:
        for kept in (self.weights, self.made, self._used):
            kept.clear()

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Placeholder:
        return Placeholder(tuple(shape), np.dtype(dtype), self)

    def _follow(self, origin: Origin) -> None:
        pass


def build(device: Device, specs: Iterable[KernelSpec]) -> None:
    """Compiles those of the kernels that the cache lacks, behind a progress bar, and loads them all."""
    binaries: dict[KernelSpec, Binary | None] = {}

    def is_missing(spec: KernelSpec) -> bool:
        return spec not in binaries and not binaries.setdefault(spec, compiler.cached(spec, device.target))

    missing = filter(is_missing, specs)
    if first := next(missing, None):
        with tqdm(total=1, desc=f"nvfp4 compiles for the {device.name}", unit="kernel") as bar:

            def count(spec: KernelSpec) -> KernelSpec:
                bar.total += 1
                return spec

            def note(spec: KernelSpec, binary: Binary) -> None:
                binaries[spec] = binary
                bar.update()

            compiler.compile_together(chain([first], map(count, missing)), device.target, note)
    if isinstance(device, Gpu):
        for spec, binary in binaries.items():
            device.kernel(spec, binary)
