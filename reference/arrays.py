"""Reads the arrays and dtypes of NumPy, CuPy and torch without importing the last two."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

Array = Any  # an array of any supported library, on the host or a GPU

RESULT_DTYPES = ("bfloat16", "float16", "float32")
FLOAT_DTYPES = (*RESULT_DTYPES, "float64")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_NAMES: dict[Any, str] = {}  # np.dtype.name takes microseconds, which is too long for every launch.


def ceil_div(a: int, b: int) -> int:
    """Returns `a / b`, rounded up to a whole number."""
    return -(-a // b)


def dtype_name(dtype: Any) -> str:
    """Returns one name, such as "bfloat16", for a string, a torch dtype or a NumPy dtype."""
    name = _NAMES.get(dtype)
    if name is None:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = str(dtype).removeprefix("torch.")
        _NAMES[dtype] = name
    return name


def result_dtype(dtype: Any, argument: str) -> str:
    """Returns the name of `dtype`, or raises ValueError if results may not have it."""
    name = dtype_name(dtype)
    if name not in RESULT_DTYPES:
        raise ValueError(f"{argument}={name} is not a result type; use one of {', '.join(RESULT_DTYPES)}")
    return name


def float_dtype(x: Array, argument: str) -> str:
    """Returns the name of the dtype of `x`, or raises TypeError if it does not hold floats."""
    name = dtype_name(x.dtype)
    if name not in FLOAT_DTYPES:
        raise TypeError(f"{argument} has dtype {name}; convert it to one of {', '.join(FLOAT_DTYPES)}")
    return name


def is_torch(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_cupy(x: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(x, cupy.ndarray)


def on_device(x: Any) -> bool:
    """Returns whether `x` lives in GPU memory."""
    if is_torch(x):
        return bool(x.is_cuda)
    dlpack_cuda, dlpack_managed = 2, 13
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in (dlpack_cuda, dlpack_managed)


def as_bytes(x: Any, argument: str, other_dtypes: tuple[str, ...]) -> Array:
    """Returns a uint8 view of `x`, whose dtype must be uint8 or one of the one-byte `other_dtypes`."""
    if not hasattr(x, "dtype"):
        raise TypeError(f"{argument} is a {type(x).__name__}; pass a uint8 array")
    name = dtype_name(x.dtype)
    if name in other_dtypes:
        return x.view(sys.modules["torch"].uint8 if is_torch(x) else np.uint8)
    if name != "uint8":
        raise TypeError(
            f"{argument} has dtype {name}; pass the raw bytes, as uint8 or {' or '.join(other_dtypes)}"
        )
    return x


def _has_own_memory(x: Array) -> bool:
    torch = sys.modules["torch"]
    wraps = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or x.is_meta or x.is_nested or not torch._C._has_storage(x):
        return False
    return bool(x.data_ptr() or not x.numel())


def plain_tensor(x: Array, argument: str) -> Array:
    """Returns a torch tensor whose memory holds its values as they are, or raises TypeError."""
    if hasattr(type(x), "trigger_wait"):  # A functional collective returns its result in such a wrapper.
        x = x.trigger_wait()
    if not _has_own_memory(x):
        raise TypeError(
            f"{argument} is a {type(x).__name__} on {x.device} whose values are not in plain memory, as with "
            "a DTensor, a sparse or meta tensor, or vmap; pass an ordinary dense tensor, such as x.to_local()"
        )
    return x.resolve_neg()


def to_numpy(x: Any) -> np.ndarray:
    """Returns `x` as a NumPy array, without a copy if it is on the host already."""
    if is_torch(x):
        x = plain_tensor(x, "the array").detach().cpu()
        name = dtype_name(x.dtype)
        if name == "bfloat16":  # torch refuses to export the dtypes that NumPy itself lacks.
            return x.view(sys.modules["torch"].int16).numpy().view(BFLOAT16)
        return x.numpy()
    if is_cupy(x):
        return x.get()
    return np.asarray(x)
