"""A kernel loaded on a GPU. Numba's own launcher is slow, and has no clusters or dependent launch."""

import ctypes
import struct
import threading
from array import array
from functools import lru_cache
from typing import Any

from nvfp4.cuda_kernels.runtime import toolchain
from nvfp4.cuda_kernels.runtime.device import Grid
from nvfp4.cuda_kernels.runtime.driver import check, cu, outside_capture
from nvfp4.cuda_kernels.runtime.signature import TENSOR_MAP_CODE, KernelSpec, field_codes, field_values

_MAP_ALIGNMENT = 128  # The driver edits a tensor map in host memory only at this alignment.
_EMPTY_KERNEL = ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"
_PORTABLE_CLUSTER = 8  # The driver allows no more unless a kernel asks.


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
    config.gridDimX, config.gridDimY, config.gridDimZ = grid.ctas, grid.splits, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cu.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _load(image: bytes, name: str, shared_bytes: int) -> Any:
    """Loads a cubin or PTX into the current context, and returns its function."""
    with outside_capture():
        module = check(cu.cuModuleLoadData(image))
        function = check(cu.cuModuleGetFunction(module, name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def largest_cluster(target: str, shared_bytes: int) -> int:
    """Asks the current context how many CTAs with this much shared memory can form a cluster.

    The driver answers only for a loaded kernel, and the planner needs the answer before it chooses one.
    """
    function = _load(toolchain.assemble(_EMPTY_KERNEL, target).cubin, "empty", shared_bytes)
    config = _configuration(Grid(_PORTABLE_CLUSTER), 32, shared_bytes, 0)
    return check(cu.cuOccupancyMaxPotentialClusterSize(function, config))


class Parameters:
    """A launch's arguments in host memory. The driver wants a pointer to each, and copies them at once."""

    def __init__(self, layout: struct.Struct, starts: list[int]) -> None:
        storage = ctypes.create_string_buffer(layout.size + _MAP_ALIGNMENT)
        skip = -ctypes.addressof(storage) % _MAP_ALIGNMENT
        self.values = memoryview(storage).cast("B")[skip : skip + layout.size]
        first = ctypes.addressof(storage) + skip
        self.pointers = array("Q", [first + start for start in starts])
        self.address = self.pointers.buffer_info()[0]
        self.lock = threading.Lock()


class Kernel:
    """A loaded kernel. It belongs to the context that is current when it is made, and runs in that one."""

    def __init__(
        self, spec: KernelSpec, binary: toolchain.Binary, as_ptx: bool = False, half_sm_bytes: int = 0
    ) -> None:
        self._threads, self._shared_bytes = spec.threads, spec.shared_bytes
        # CTAs are kept apart by asking for so much shared memory that an SM cannot hold two.
        self._apart_bytes = spec.shared_bytes and max(spec.shared_bytes, half_sm_bytes)
        image = binary.ptx.encode() + b"\0" if as_ptx else binary.cubin
        self._function = _load(image, spec.name, self._apart_bytes)

        # Each argument is padded to 8 bytes, or to a tensor map's alignment if one comes next.
        self.codes, self.starts, layout = field_codes(spec.arguments), [], "<"
        for code in self.codes:
            layout += f"{-struct.calcsize(layout) % (_MAP_ALIGNMENT if code == TENSOR_MAP_CODE else 8)}x"
            self.starts.append(struct.calcsize(layout))
            layout += code
        self.layout = struct.Struct(f"{layout}{-struct.calcsize(layout) % 8}x")
        self._parameters = Parameters(self.layout, self.starts)

    def launch(self, arguments: tuple[Any, ...], grid: Grid, stream: int) -> None:
        with self._parameters.lock:
            self.layout.pack_into(self._parameters.values, 0, *field_values(arguments))
            check(cu.cuLaunchKernelEx(*self.launch_arguments(self._parameters, grid, stream)))

    def launch_arguments(self, parameters: Parameters, grid: Grid, stream: int) -> tuple[Any, ...]:
        """Returns the arguments of `cuLaunchKernelEx`."""
        shared_bytes = self._apart_bytes if grid.apart else self._shared_bytes
        return (
            _configuration(grid, self._threads, shared_bytes, stream),
            self._function,
            parameters.address,
            0,
        )
