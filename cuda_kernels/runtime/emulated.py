"""A device that runs each kernel's PTX on the CPU. It is the very text that ptxas assembled."""

import struct
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.device import Allocation, Device, Grid, TiledTensor
from nvfp4.cuda_kernels.runtime.signature import KernelSpec, field_codes, field_values
from nvfp4.cuda_kernels.runtime.toolchain import capability
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.kernel import Kernel
from nvfp4.reference.emulator.tensor_maps import TensorMap

_parsed = lru_cache(maxsize=32)(Kernel)
# A call can use several sets of weights, so the devices of one target share their memory.
_memories: WeakValueDictionary[str, GlobalMemory] = WeakValueDictionary()

# Each card has its name, its SMs, and its bytes a nanosecond at 92% of the data sheet's bandwidth.
CARDS = {
    "sm_80": ("A100", 108, 1876.0),
    "sm_89": ("RTX 4090", 128, 927.0),
    "sm_90a": ("H100", 132, 3084.0),
    "sm_100a": ("B200", 148, 7084.0),
    "sm_103a": ("B300", 148, 7084.0),
    "sm_110a": ("Thor", 20, 251.0),
    "sm_120a": ("RTX 5090", 170, 1649.0),
    "sm_121a": ("GB10", 48, 251.0),
}


class EmulatedGpu(Device):
    """An emulated card. It has the real one's size and bandwidth, so calls get the same plans and bits."""

    index, driver = None, "none"
    max_cluster = 8

    def __init__(self, target: str, seed: int = 0) -> None:
        card, self.sms, self.bytes_per_nanosecond = CARDS[target]
        self.name, self.target, self.capability = f"emulated {card}", target, capability(target)[:2]
        self.seed, self._memory = seed, _memories.setdefault(target, GlobalMemory())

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
        fields = zip(field_codes(spec.arguments), field_values(arguments), strict=True)
        _parsed(self.ptx(spec)).launch(
            self._memory,
            [struct.pack(f"<{code}", value) for code, value in fields],
            (grid.ctas, grid.splits, 1),
            spec.threads,
            cluster=grid.cluster_shape,
            shared_bytes=spec.shared_bytes,
            seed=self.seed,
        )
