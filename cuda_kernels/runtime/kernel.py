"""A cubin loaded on a GPU. Numba's own launcher is slow, and has no clusters or dependent launch."""

import ctypes
import struct
import threading
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

from cuda.bindings import driver as cu

from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.driver import Device, check, outside_capture
from nvfp4.cuda_kernels.runtime.signature import KernelSpec, field_codes


@lru_cache(maxsize=1024)
def _configuration(
    blocks: int, cluster: int, threads: int, shared_bytes: int, dependent: bool, stream: int
) -> Any:
    attributes = []
    if cluster > 1:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = 1, cluster, 1
    if dependent:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, cluster, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cu.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class Kernel:
    def __init__(self, spec: KernelSpec, device: Device) -> None:
        self._device, self._threads, self._shared_bytes = device, spec.threads, spec.shared_bytes
        if device.capability < (8, 0):
            raise ValueError(f"the {device.name} is older than sm_80; move the data to the host")
        cubin = compile_kernel(spec, device.target).cubin
        with device, outside_capture():
            module = check(cu.cuModuleLoadData(cubin))
            self._function = check(cu.cuModuleGetFunction(module, spec.name.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(self._function, limit, spec.shared_bytes))

        # The driver wants a pointer to each argument, and copies them all before it returns.
        codes = field_codes(spec.arguments)
        self._layout = struct.Struct("<" + "".join(codes))
        self._values = ctypes.create_string_buffer(self._layout.size)
        starts = accumulate(map(struct.calcsize, codes[:-1]), initial=ctypes.addressof(self._values))
        self._pointers = (ctypes.c_void_p * len(codes))(*starts)
        self._lock = threading.Lock()

    def launch(
        self,
        arguments: tuple[Any, ...],
        blocks: int,
        stream: int,
        *,
        cluster: int = 1,
        dependent: bool = False,
    ) -> None:
        """Runs a grid of `blocks` by `cluster`, clustered along y.

        A `dependent` kernel may start before the stream's previous one ends, and must itself wait.
        """
        config = _configuration(blocks, cluster, self._threads, self._shared_bytes, dependent, stream)
        with self._lock, self._device:
            self._layout.pack_into(self._values, 0, *arguments)
            check(cu.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._pointers), 0))


@cache
def load_kernel(spec: KernelSpec, device: Device) -> Kernel:
    return Kernel(spec, device)
