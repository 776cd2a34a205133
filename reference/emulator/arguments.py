"""Turns arrays, numbers, tensor maps and structs into the bytes of a kernel's parameters."""

import gc
import operator
import struct
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from nvfp4.reference.arrays import ceil_div, is_torch
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import Buffer, GlobalMemory
from nvfp4.reference.emulator.program import Variable
from nvfp4.reference.emulator.tensor_maps import TensorMap

_KINDS = "an array, a number, bytes, a TiledArray, a tuple or None"


@dataclass(frozen=True, eq=False)
class TiledArray:
    """An argument of `launch` that reaches the kernel as a `CUtensorMap`, by value or by pointer.

    Attributes:
        array: a NumPy array or a torch tensor on the CPU, with 1 to 5 axes. The last is contiguous, and the
            others' strides are multiples of 16 bytes. Its dtype is the one in which a copy reduces.
        box: the shape of one copy, in the array's order of axes. PTX lists coordinates in the opposite order.
        swizzle: 0 for none, or 32, 64 or 128, which must be the number of bytes in a row of the box.
        padded_nibbles: whether the map has the type `16U4_ALIGN16B`. The array's bytes then hold two values
            each, and a copy leaves a gap of 8 bytes after every 8. The last side of `box`, which must be
            128, and the first coordinate both count 4-bit values.
        packed_nibbles: whether the map has the type `16U4_ALIGN8B`. It counts in the same way, but a copy
            leaves no gaps.
    """

    array: Any
    box: tuple[int, ...]
    swizzle: int = 0
    padded_nibbles: bool = False
    packed_nibbles: bool = False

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
        array = _checked_array(self.array, "a TiledArray's array")
        box = tuple(map(operator.index, self.box))
        padded, packed = bool(self.padded_nibbles), bool(self.packed_nibbles)
        sizes = (array.shape[-1] * (2 if padded or packed else 1), *array.shape[-2::-1])
        form = self.swizzle, padded, packed, str(self.array.dtype).removeprefix("torch.")
        return TensorMap(pointer, array.itemsize, sizes, array.strides[-2::-1], box[::-1], *form)


def _storage(tensor: Any, name: str) -> tuple[np.ndarray, int]:
    """Returns all the bytes of a torch tensor's storage, and the offset of the tensor in them."""
    if tensor.device.type != "cpu":
        raise TypeError(f"{name} is on {tensor.device}, but the emulator runs on the host; pass tensor.cpu()")
    torch = sys.modules["torch"]
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    # `numpy()` would stop the storage from ever being resized.
    return np.from_dlpack(whole), tensor.storage_offset() * tensor.element_size()


def _storage_at(address: int) -> np.ndarray | None:
    """Returns the storage of the live torch tensor that holds an address from `data_ptr()`."""
    if torch := sys.modules.get("torch"):
        for tensor in gc.get_objects():
            if (
                type(tensor) in (torch.Tensor, torch.nn.Parameter)
                and tensor.is_cpu
                and torch._C._has_storage(tensor)
            ):
                storage = tensor.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return _storage(tensor, "a tensor")[0]
    return None


def _checked_array(array: Any, name: str) -> np.ndarray:
    """Returns a NumPy array as it is, and a torch tensor as a view of its bits."""
    if is_torch(array):
        item, (storage, offset) = array.element_size(), _storage(array, name)
        return np.ndarray(array.shape, f"u{item}", storage, offset, [item * step for step in array.stride()])
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type(array).__name__}, but must be a NumPy array or a torch tensor")
    if array.dtype.hasobject or not array.dtype.isnative:
        raise TypeError(
            f"{name} has dtype {array.dtype}, but must hold plain little-endian values; convert it"
        )
    return array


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
            f"{name} is an int, but the kernel takes {parameter.nbytes} bytes;"
            " pass a tuple, bytes or a TiledArray"
        )
    bits = 8 * parameter.nbytes
    if not -(1 << bits - 1) <= value < 1 << bits:
        raise ValueError(f"{name} is {value}, which does not fit in its {bits} bits")
    return (value % (1 << bits)).to_bytes(parameter.nbytes, "little")


def _padded(raw: bytes, alignment: int) -> bytes:
    return raw.ljust(ceil_div(len(raw), alignment) * alignment, b"\0")


def _is_pointer(value: Any) -> bool:
    return value is None or isinstance(value, np.ndarray) or is_torch(value)


class Arguments:
    """Encodes arguments, and keeps the allocations behind their pointers alive."""

    def __init__(self) -> None:
        self.memory = GlobalMemory(_storage_at)
        self._buffers: list[Buffer] = []

    def _adopt(self, array: np.ndarray) -> int:
        self._buffers.append(self.memory.adopt(array))
        return self._buffers[-1].pointer

    def _pointer(self, value: Any, name: str) -> bytes:
        if value is None:
            return bytes(8)
        if is_torch(value):  # Kernels are given a tensor's strides, so they may reach all of its storage.
            storage, offset = _storage(value, name)
            return struct.pack("<Q", self._adopt(storage) + offset)
        if not _checked_array(value, name).flags.forc:
            raise ValueError(
                f"{name} is not contiguous; pass np.ascontiguousarray(array), and keep that copy"
            )
        return struct.pack("<Q", self._adopt(value))

    def _field(self, value: Any, name: str, map_alignment: int) -> tuple[bytes, int]:
        """Returns the bytes of a value that knows its own C type, and that type's alignment."""
        if _is_pointer(value):
            return self._pointer(value, name), 8
        if isinstance(value, TiledArray):
            return bytes(value._map(self._adopt(_checked_array(value.array, name)))), map_alignment
        if isinstance(value, bytes):
            return value, 1
        if isinstance(value, np.generic):
            return value.tobytes(), value.dtype.alignment
        if isinstance(value, int | float):
            raise TypeError(
                f"{name} is {value}, whose size in a struct is not known; pass np.int32(x) or such"
            )
        if not isinstance(value, tuple):
            raise TypeError(f"{name} is a {type(value).__name__}; pass {_KINDS}")
        raw, strictest = b"", 1
        for index, member in enumerate(value):
            part, alignment = self._field(member, f"field {index} of {name}", map_alignment)
            raw, strictest = _padded(raw, alignment) + part, max(strictest, alignment)
        return _padded(raw, strictest), strictest

    def encode(self, value: Any, parameter: Variable, name: str) -> bytes:
        is_float = parameter.kind in ("f32", "f64")
        if _is_pointer(value) and (parameter.nbytes != 8 or is_float):
            raise TypeError(
                f"{name} is not a pointer in the kernel, but {parameter.nbytes} bytes of .{parameter.kind}"
            )
        if isinstance(value, np.generic) and not isinstance(value, bytes):
            if parameter.kind[0] != "b" and value.itemsize >= 4 and (value.dtype.kind == "f") != is_float:
                raise TypeError(
                    f"{name} is a {value.dtype}, but the kernel declares it .{parameter.kind}; convert it"
                )
        elif isinstance(value, int | float):
            return _number(value, parameter, name)
        # A CUtensorMap is aligned to 64 bytes or to 128, according to the release of CUDA.
        raw, _ = self._field(value, name, min(max(parameter.alignment, 64), 128))
        if isinstance(value, TiledArray) and parameter.nbytes == 8:
            raw = self._pointer(np.frombuffer(raw, np.uint8), name)
        if isinstance(value, tuple):
            raw = _padded(raw, parameter.alignment)
        if len(raw) != parameter.nbytes:
            raise TypeError(f"{name} has {len(raw)} bytes, but the kernel takes {parameter.nbytes} there")
        return raw
