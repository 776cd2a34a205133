"""A cubin loaded on a GPU. Numba's own launcher is slow, and has no clusters or dependent launch."""

import ctypes
import struct
import threading
from functools import lru_cache
from itertools import accumulate
from typing import Any

from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.device import Grid
from nvfp4.cuda_kernels.runtime.driver import check, cu, outside_capture
from nvfp4.cuda_kernels.runtime.signature import KernelSpec, field_codes, field_values


@lru_cache(maxsize=1024)
def _configuration(grid: Grid, threads: int, shared_bytes: int, stream: int) -> Any:
    attributes = []
    if grid.cluster_shape != (1, 1, 1):
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = grid.cluster_shape
    if grid.dependent:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid.blocks, grid.cluster, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cu.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class Kernel:
    """It belongs to the context that is current when it is made, and is launched in that one."""

    def __init__(self, spec: KernelSpec, target: str) -> None:
        self._threads, self._shared_bytes = spec.threads, spec.shared_bytes
        cubin = compile_kernel(spec, target).cubin
        with outside_capture():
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

    def launch(self, arguments: tuple[Any, ...], grid: Grid, stream: int) -> None:
        config = _configuration(grid, self._threads, self._shared_bytes, stream)
        with self._lock:
            self._layout.pack_into(self._values, 0, *field_values(arguments))
            check(cu.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._pointers), 0))
