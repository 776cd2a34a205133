"""The public entry point, which launches a kernel's PTX on NumPy arrays and scalars."""

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import Buffer, GlobalMemory
from nvfp4.reference.emulator.kernel import Kernel
from nvfp4.reference.emulator.machine import Shape
from nvfp4.reference.emulator.parser import Variable
from nvfp4.reference.emulator.tensor_maps import TensorMap

_MAX_SHARED_BYTES = 232448  # the most that any card gives one CTA


@dataclass(frozen=True, eq=False)
class TiledArray:
    """An argument of `launch` that reaches the kernel as a `CUtensorMap`, by value or by pointer.

    Attributes:
        array: the tensor, with 1 to 5 axes. The last is contiguous, and the others' strides are multiples
            of 16 bytes.
        box: the shape of one copy, in the array's order of axes. PTX lists coordinates in the opposite order.
        swizzle: 0 for none, or 32, 64 or 128, which must be the number of bytes in a row of the box.
        padded_nibbles: whether the map has the type `16U4_ALIGN16B`. The array's bytes then hold two values
            each, and a copy leaves a gap of 8 bytes after every 8. The last side of `box`, which must be
            128, and the first coordinate both count 4-bit values.
    """

    array: np.ndarray
    box: tuple[int, ...]
    swizzle: int = 0
    padded_nibbles: bool = False

    def __post_init__(self) -> None:
        array = _checked_array(self.array, "a TiledArray's array")
        if np.shape(self.box) != (array.ndim,) or not array.ndim:
            raise ValueError(
                f"box={self.box} needs one side for each axis of an array of shape {array.shape}"
            )
        if array.strides[-1] != array.itemsize or min(array.strides) < 0:
            raise ValueError(
                f"the array has strides {array.strides}, but its last axis must be contiguous"
                " and none reversed; pass np.ascontiguousarray(array)"
            )
        try:
            self._map(0)
        except EmulationError as error:
            raise ValueError(str(error)) from None

    def _map(self, pointer: int) -> TensorMap:
        array = self.array
        box = tuple(map(operator.index, self.box))
        padded = bool(self.padded_nibbles)
        sizes = (array.shape[-1] * (2 if padded else 1), *array.shape[-2::-1])
        return TensorMap(
            pointer, array.itemsize, sizes, array.strides[-2::-1], box[::-1], self.swizzle, padded
        )


def _checked_array(array: Any, name: str) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type(array).__name__}, but must be a NumPy array")
    if array.dtype.hasobject or not array.dtype.isnative:
        raise TypeError(
            f"{name} has dtype {array.dtype}, but must hold plain little-endian values; convert it"
        )
    return array


def _shape(value: Any, name: str) -> Shape:
    try:
        sides = [operator.index(side) for side in (value if np.iterable(value) else [value])]
    except TypeError:
        raise TypeError(f"{name}={value!r} must be an integer, or a tuple of up to three") from None
    if not 1 <= len(sides) <= 3 or min(sides) < 1:
        raise ValueError(f"{name}={value!r} must have one to three sides, each at least 1")
    x, y, z, *_ = *sides, 1, 1
    return x, y, z


def _number(value: int | float, parameter: Variable, name: str) -> bytes:
    if parameter.kind in ("f32", "f64") and parameter.nbytes <= 8:
        return np.array(value, f"<f{parameter.nbytes}").tobytes()
    if isinstance(value, float):
        raise TypeError(
            f"{name} is the float {value}, but the kernel declares it .{parameter.kind};"
            " pass an int, or a NumPy scalar such as np.float32(x)"
        )
    if parameter.nbytes > 8:
        raise TypeError(
            f"{name} is an int, but the kernel takes {parameter.nbytes} bytes; pass bytes or a TiledArray"
        )
    bits = 8 * parameter.nbytes
    if not -(1 << bits - 1) <= value < 1 << bits:
        raise ValueError(f"{name} is {value}, which does not fit in its {bits} bits")
    return (value % (1 << bits)).to_bytes(parameter.nbytes, "little")


class _Arguments:
    """Turns arguments into bytes, and keeps the allocations behind their pointers alive."""

    def __init__(self) -> None:
        self.memory = GlobalMemory()
        self._buffers: list[Buffer] = []

    def _pointer(self, array: np.ndarray) -> int:
        self._buffers.append(self.memory.adopt(array))
        return self._buffers[-1].pointer

    def encode(self, value: Any, parameter: Variable, name: str) -> bytes:
        raw = b""
        is_float = parameter.kind in ("f32", "f64")
        if isinstance(value, TiledArray):
            raw = bytes(value._map(self._pointer(value.array)))
            if parameter.nbytes == 8:
                value = np.frombuffer(raw, np.uint8)
        if isinstance(value, np.ndarray) or value is None:
            if parameter.nbytes != 8 or is_float:
                raise TypeError(
                    f"{name} is not a pointer in the kernel,"
                    f" but {parameter.nbytes} bytes of .{parameter.kind}"
                )
            if value is not None and not _checked_array(value, name).flags.forc:
                raise ValueError(
                    f"{name} is not contiguous; pass np.ascontiguousarray(array), and keep that copy"
                )
            return struct.pack("<Q", 0 if value is None else self._pointer(value))
        if isinstance(value, np.generic) and not isinstance(value, bytes):
            if parameter.kind[0] != "b" and value.itemsize >= 4 and (value.dtype.kind == "f") != is_float:
                raise TypeError(
                    f"{name} is a {value.dtype}, but the kernel declares it .{parameter.kind}; convert it"
                )
            raw = value.tobytes()
        elif isinstance(value, bytes):
            raw = value
        elif isinstance(value, int | float):
            raw = _number(value, parameter, name)
        elif not raw:
            raise TypeError(
                f"{name} is a {type(value).__name__};"
                " pass a NumPy array, a number, bytes, a TiledArray or None"
            )
        if len(raw) != parameter.nbytes:
            raise TypeError(f"{name} has {len(raw)} bytes, but the kernel takes {parameter.nbytes} there")
        return raw


@lru_cache(maxsize=8)
def _parsed(ptx: str, entry: str | None) -> Kernel:
    return Kernel(ptx, entry, approximate=True)


def launch(
    ptx: str,
    arguments: Sequence[Any],
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    cluster: int | Sequence[int] | None = None,
    shared_bytes: int = 0,
    entry: str | None = None,
    seed: int = 0,
    allow_scale_reuse: bool = False,
) -> None:
    """Runs a kernel on the CPU. It writes straight into the arrays that it is given.

    Args:
        ptx: the text of a module that ptxas accepts, such as `nvcc -ptx` writes.
        arguments: one value for each parameter. A contiguous NumPy array is a pointer, and None a null one.
            A Python number takes the parameter's type. A NumPy scalar or `bytes` is passed bit for bit.
            A `TiledArray` is a tensor map.
        grid: the number of CTAs, as x or (x, y, z).
        block: the number of threads in a CTA, as x or (x, y, z).
        cluster: the number of CTAs in a cluster. The default is what the kernel declares, or else one.
        shared_bytes: the bytes of dynamic shared memory for each CTA.
        entry: the kernel's name in the PTX, if the module has several.
        seed: the random seed for the order of CTAs and warps, completion times, and places in tensor memory.
        allow_scale_reuse: assume that a `tcgen05.cp` waits for the same thread's earlier `tcgen05.mma`.
            Published kernels rely on that, but the ISA does not promise it.

    Raises:
        EmulationError: the kernel did something illegal or unordered, or something that is not modelled.
            What it wrote until then stays in the arrays.
        TypeError, ValueError: the arguments do not fit the kernel. Nothing has run.
    """
    if not isinstance(ptx, str):
        raise TypeError(
            f"ptx is a {type(ptx).__name__}, but must be the module's text; read or decode it first"
        )
    if not isinstance(arguments, list | tuple):
        raise TypeError(
            f"arguments is a {type(arguments).__name__}, but must be a list with one for each parameter"
        )
    if not 0 <= operator.index(shared_bytes) <= _MAX_SHARED_BYTES:
        raise ValueError(f"shared_bytes={shared_bytes} must be from 0 to {_MAX_SHARED_BYTES}")
    kernel = _parsed(ptx, entry)
    encoder = _Arguments()
    program = kernel.program
    if len(arguments) != len(program.parameters):
        raise TypeError(f"{program.name} takes {len(program.parameters)} arguments, but got {len(arguments)}")
    kernel.launch(
        encoder.memory,
        [
            encoder.encode(arguments[i], parameter, f"argument {i}")
            for i, parameter in enumerate(program.parameters)
        ],
        _shape(grid, "grid"),
        _shape(block, "block"),
        cluster=_shape(
            program.directives.get("reqnctapercluster", 1) if cluster is None else cluster, "cluster"
        ),
        shared_bytes=int(shared_bytes),
        seed=operator.index(seed),
        allow_scale_reuse=allow_scale_reuse,
    )
