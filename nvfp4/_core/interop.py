"""Finds which library and device a caller's array comes from, and returns results there."""

import importlib
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nvfp4._core.placeholder import Placeholder
from nvfp4.reference.arrays import Array, dtype_name, is_cupy, is_torch, on_device, plain_tensor
from nvfp4.reference.tensor import QuantizedTensor


class Origin(NamedTuple):
    """The library and the device of a caller's array."""

    library: str  # the library whose arrays are worked on: "numpy", "torch" or "cupy"
    device: int | None = None  # a GPU's index, or None for the host
    namespace: Any = None  # the caller's own library if it is another, such as jax.numpy
    borrowed: bool = False  # whether the GPU memory is that other library's
    rehearsal: Any = None  # the one that a Placeholder belongs to

    @property
    def inner(self) -> "Origin":
        """The origin of a result that only the next step reads, and that so stays in `library`."""
        return self._replace(namespace=None)

    def export(self, array: Array) -> Array:
        """Returns an array of `library` as an array of the library that the caller used."""
        if self.namespace is None:
            return array
        return self.namespace.asarray(array) if self.device is None else self.namespace.from_dlpack(array)

    def from_numpy(self, array: np.ndarray) -> Array:
        """Returns a NumPy array as an array of the caller's library, on its device."""
        if self.library == "torch":
            torch = sys.modules["torch"]
            bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # torch lacks NumPy's bfloat16.
            result = bits.view(getattr(torch, dtype_name(array.dtype)))
            return self.export(result if self.device is None else result.cuda(self.device))
        if self.library == "cupy":
            cupy = sys.modules["cupy"]
            with cupy.cuda.Device(self.device):
                return self.export(cupy.asarray(array))
        return self.export(array)


def _borrow(x: Any, argument: str) -> Array:
    """Views another library's GPU array through CuPy or torch, preferring one that is already imported."""
    for name in sorted(("cupy", "torch"), key=lambda name: name not in sys.modules):
        try:
            library = importlib.import_module(name)
        except ImportError:
            continue
        return library.from_dlpack(x)
    raise TypeError(
        f"{argument} is a {type(x).__name__} on a GPU, which is read through CuPy or torch; install one"
    )


def adopt(x: Any, argument: str) -> tuple[Array, Origin]:
    """Returns x as a NumPy, CuPy or torch array over the same memory, and where it came from."""
    if is_torch(x):
        return plain_tensor(x, argument), Origin("torch", x.device.index if x.is_cuda else None)
    if is_cupy(x):
        return x, Origin("cupy", x.device.id)
    if isinstance(x, np.ndarray | np.generic | list | tuple):
        return np.asarray(x), Origin("numpy")
    if isinstance(x, Placeholder):
        return x, Origin("placeholder", x.device, rehearsal=x.rehearsal)
    namespace = x.__array_namespace__() if hasattr(x, "__array_namespace__") else None
    if on_device(x):
        array, origin = adopt(_borrow(x, argument), argument)
        return array, origin._replace(namespace=namespace, borrowed=True)
    if hasattr(x, "__array__"):
        return np.asarray(x), Origin("numpy", None, namespace)
    if hasattr(x, "__dlpack__"):
        return np.from_dlpack(x), Origin("numpy", None, namespace)
    raise TypeError(f"{argument} is a {type(x).__name__}; pass a NumPy, CuPy, torch or other DLPack array")


def check_same_place(origin: Origin, argument: str, other: Origin, other_argument: str) -> None:
    """Raises ValueError unless two arguments share a library and a device."""

    def place(where: Origin) -> str:
        return f"a {where.library} array on " + ("the CPU" if where.device is None else f"GPU {where.device}")

    if (origin.library, origin.device) != (other.library, other.device):
        raise ValueError(
            f"{argument} is {place(origin)} and {other_argument} is {place(other)}, "
            "but they must share a library and a device; move them together"
        )


def origin_of(q: QuantizedTensor) -> Origin:
    return adopt(q.codes, "codes")[1]


def tensor_from_numpy(q: QuantizedTensor, origin: Origin) -> QuantizedTensor:
    """Returns `q` with its NumPy codes and scales moved to the caller's library and device."""
    codes, scales = origin.from_numpy(q.codes), origin.from_numpy(q.scales)
    return replace(q, codes=codes, scales=scales)


def pointer(array: Array) -> int:
    """Returns the address of a CuPy or torch array."""
    return int(array.data.ptr if is_cupy(array) else array.data_ptr())


def byte_strides(array: Array) -> tuple[int, ...]:
    return tuple(s * array.itemsize for s in array.stride()) if is_torch(array) else tuple(array.strides)


def stream_handle(stream: Any) -> int | None:
    """Returns the integer handle of any library's CUDA stream, or None for None."""
    if stream is None or (isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise TypeError(f"stream={stream!r} is not a CUDA stream; pass a CuPy or torch stream, or its handle")


def deliver(results: list[Any], origin: Origin, outs: list[Array] | None) -> list[Any]:
    """Returns host results as arrays of x's library, or copies them into `outs` and returns those."""
    if outs is None:
        return [
            tensor_from_numpy(r, origin) if isinstance(r, QuantizedTensor) else origin.from_numpy(r)
            for r in results
        ]
    for out, result in zip(outs, results, strict=True):
        array, where = adopt(out, "out")
        array[...] = where.inner.from_numpy(result)
    return outs
