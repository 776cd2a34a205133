"""A device that runs each kernel's PTX on the CPU. It is the very text that ptxas assembled."""

import struct
from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.device import Allocation, Device, Grid, TiledTensor
from nvfp4.cuda_kernels.runtime.signature import KernelSpec, field_codes
from nvfp4.reference.emulator import GlobalMemory, Kernel, TensorMap

_parsed = lru_cache(maxsize=32)(Kernel)


class EmulatedH100(Device):
    """It has an H100's size and bandwidth, so calls get that card's plans, and with them its bits."""

    index, name, target = None, "the emulator", "sm_90a"
    sms, bytes_per_nanosecond = 132, 3084.0

    def __init__(self, seed: int = 0) -> None:
        self.seed, self._memory = seed, GlobalMemory()

    def ptx(self, spec: KernelSpec) -> str:
        return compile_kernel(spec, self.target).ptx

    def allocate(self, nbytes: int) -> Allocation:
        return self._memory.allocate(nbytes)

    def zero(self, pointer: int, words: int, stream: int) -> None:
        self.write(pointer, np.zeros(words, np.uint32), stream)

    def write(self, pointer: int, host: np.ndarray, stream: int) -> None:
        self._memory.write(pointer + np.arange(host.nbytes), np.frombuffer(host.tobytes(), np.uint8))

    def read(self, pointer: int, shape: tuple[int, ...], dtype: Any, stream: int) -> np.ndarray:
        nbytes = np.empty(shape, dtype).nbytes
        return self._memory.read(pointer + np.arange(nbytes)).view(dtype).reshape(shape)

    def tensor_map(self, tensor: TiledTensor) -> bytes:
        return bytes(TensorMap(*tensor))

    def launch(self, spec: KernelSpec, arguments: tuple[Any, ...], grid: Grid, stream: int) -> None:
        codes = field_codes(spec.arguments)
        _parsed(self.ptx(spec)).launch(
            self._memory,
            [struct.pack(f"<{code}", value) for code, value in zip(codes, arguments, strict=True)],
            (grid.blocks, grid.cluster, 1),
            spec.threads,
            cluster=(1, grid.cluster, 1),
            shared_bytes=spec.shared_bytes,
            seed=self.seed,
        )
