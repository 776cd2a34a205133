"""Runs a CuTe DSL program in the emulator, on torch tensors on the CPU. It was written for release 4.9.

The DSL's host code chooses the grid, packs the parameters and builds the tensor maps. So `run` lets that code
run, and takes over its call of `cudaLaunchKernelEx`. Copy this file, or run it to see a small example.
"""

import ctypes
import re
import struct
import tempfile
from typing import Any

import numpy as np
import torch
from cutlass import cute
from cutlass._mlir.execution_engine import ExecutionEngine
from cutlass.cute.runtime import from_dlpack
from ml_dtypes import bfloat16

from nvfp4.reference.emulator import TiledArray, launch
from nvfp4.reference.emulator.parser import parse

_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
_CONFIG, _ATTRIBUTE = struct.Struct("<6IQ8xQI"), struct.Struct("<I4x3I52x")  # cudaLaunchConfig_t's layout
_CLUSTER_ATTRIBUTE = 4
# A tensor map's type is an index of these.
_DTYPES = ("u1", "u2", "u4", "i4", "u8", "i8", "f2", "f4", "f4", "f8", bfloat16, "u1", "u1")
_PACKED, _PADDED = 11, 12


def _memory_at(address: int, tensors: list[torch.Tensor]) -> np.ndarray | None:
    """Returns the bytes from an address to the end of the tensor that holds it, if one does."""
    for storage in (tensor.untyped_storage() for tensor in tensors):
        if 0 < (left := storage.data_ptr() + storage.nbytes() - address) <= storage.nbytes():
            return np.ctypeslib.as_array((ctypes.c_uint8 * left).from_address(address))
    return None


def _tensor_map(raw: bytes, tensors: list[torch.Tensor]) -> TiledArray:
    """Reads a `CUtensorMap` as the DSL writes it. Its sizes and sides are stored less one."""
    address, form, *fields = struct.unpack_from("<QI4I4x5I3x5B", raw)
    rank, kind, swizzle = (form >> 4 & 7) + 1, form >> 7 & 15, (0, 32, 64, 128)[form >> 13 & 3]
    dtype = np.dtype(_DTYPES[kind])
    strides = [dtype.itemsize, *(16 * stride for stride in fields[: rank - 1])]
    sizes, box = ([value + 1 for value in part[:rank]] for part in (fields[4:], fields[9:]))
    sizes[0] //= 2 if kind >= _PACKED else 1
    array = np.ndarray(sizes[::-1], dtype, _memory_at(address, tensors), strides=strides[::-1])
    return TiledArray(array, tuple(box[::-1]), swizzle, kind == _PADDED, kind == _PACKED)


def _argument(raw: bytes, alignment: int, tensors: list[torch.Tensor]) -> Any:
    if alignment >= 64:
        return _tensor_map(raw, tensors)
    words = [raw[start : start + 8] for start in range(0, len(raw), 8)]
    pointed = [
        _memory_at(int.from_bytes(word, "little"), tensors) if alignment == 8 else None for word in words
    ]
    return tuple(word if memory is None else memory for word, memory in zip(words, pointed, strict=True))


def run(program: Any, *args: Any, tensors: list[torch.Tensor], target: str, **options: Any) -> None:
    """Compiles and runs a `@cute.jit` function that has one kernel. `args` point into `tensors`."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = cute.compile(program, *args, options=f"--gpu-arch {target} --keep-ptx --dump-dir {folder}")
        ptx = compiled.artifacts.PTX
    parameters, launches = parse(ptx).parameters, []

    @_LAUNCH
    def record(config: int, kernel: int, values: Any) -> int:
        *sides, shared_bytes, first, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
        attributes = _ATTRIBUTE.iter_unpack(ctypes.string_at(first, count * _ATTRIBUTE.size))
        cluster = next((shape for name, *shape in attributes if name == _CLUSTER_ATTRIBUTE), None)
        raws = [ctypes.string_at(values[i], parameter.nbytes) for i, parameter in enumerate(parameters)]
        launches.append(
            (raws, dict(grid=sides[:3], block=sides[3:], cluster=cluster, shared_bytes=shared_bytes))
        )
        return 0

    # The other CUDA functions only load the kernel, so they must be linked but are never called.
    engine = ExecutionEngine(compiled.ir_module)
    for name in re.findall(r"llvm\.func @(_cu\w+)", str(compiled.ir_module)):
        engine.raw_register_runtime(name, ctypes.cast(record, ctypes.c_void_p))
    pointers, _owners = compiled.generate_execution_args(*args)
    packed = (ctypes.c_void_p * (len(pointers) + 1))(*pointers, ctypes.addressof(status := ctypes.c_int()))
    engine.lookup(compiled.function_name)(packed)
    assert launches and not status.value, "the program launched no kernel"
    for raws, shapes in launches:
        arguments = [
            _argument(raw, each.alignment, tensors) for raw, each in zip(raws, parameters, strict=True)
        ]
        launch(ptx, arguments, **shapes, **options)


@cute.kernel
def _double(x: cute.Tensor) -> None:
    place = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    x[place] = 2 * x[place]


@cute.jit
def _double_rows(x: cute.Tensor) -> None:
    _double(x).launch(grid=(x.shape[0], 1, 1), block=(x.shape[1], 1, 1))


if __name__ == "__main__":
    x = torch.arange(192.0).reshape(3, 64)
    run(_double_rows, from_dlpack(x), tensors=[x], target="sm_100a")
    print(x[-1, -1].item())
