"""Compares the bits of arrays and QuantizedTensors, and describes the differences."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from nvfp4._core.interop import adopt
from nvfp4.reference.arrays import dtype_name, is_torch, to_numpy
from nvfp4.reference.formats import unpack_nibbles
from nvfp4.reference.tensor import QuantizedTensor, tensor_to_numpy

_SHOWN = 5


def _on_host(value: Any, argument: str) -> np.ndarray:
    array = adopt(value, argument)[0]
    if is_torch(array) and (name := dtype_name(array.dtype)).startswith(("float8", "float4")):
        data = to_numpy(array.view(sys.modules["torch"].uint8))  # torch does not export these types.
        return data.view(name) if name in np.sctypeDict else data
    array = to_numpy(array)
    if array.dtype.hasobject or array.itemsize not in (1, 2, 4, 8):
        raise TypeError(
            f"{argument} has dtype {array.dtype}, but must hold numbers of 1 to 8 bytes; convert it"
        )
    return array


def _nature(actual: np.ndarray, expected: np.ndarray) -> str:
    """Returns a clause that says how these floats differ, or "". Every pair given has different bits."""
    if "float" not in actual.dtype.name:
        return ""
    with np.errstate(invalid="ignore"):
        left, right = actual.astype(np.float64), expected.astype(np.float64)
    if ((left == right) | (np.isnan(left) & np.isnan(right))).all():
        return ", but only in the sign of zero or the bits of NaN"
    if not (np.isfinite(left) & np.isfinite(right) & (np.signbit(left) == np.signbit(right))).all():
        return ""
    first, second = (array.view(f"u{array.itemsize}") for array in (actual, expected))
    return f", by at most {(np.maximum(first, second) - np.minimum(first, second)).max():,} ulp"


def _array_differences(actual: np.ndarray, expected: np.ndarray, noun: str) -> Iterator[str]:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        yield f"the {noun} are {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
        return
    actual, expected = np.atleast_1d(actual, expected)
    bits = [array.view(f"u{array.itemsize}") for array in (actual, expected)]
    wrong = bits[0] != bits[1]
    if wrong.any():
        yield f"{wrong.sum():,} of {wrong.size:,} {noun} differ{_nature(actual[wrong], expected[wrong])}"
        for at in zip(*np.unravel_index(np.flatnonzero(wrong)[:_SHOWN], wrong.shape), strict=True):
            got, wanted = (f"{a[at]!s} ({b[at]:#x})" for a, b in zip((actual, expected), bits, strict=True))
            yield f"  {list(map(int, at))} is {got}, not {wanted}"


def _codes(q: QuantizedTensor) -> np.ndarray:
    """Unpacks the codes to one for each value, so that a code's index is its value's."""
    if q.format == "fp8":
        return q.codes
    return unpack_nibbles(q.codes << 4 | q.codes >> 4 if q.format == "nf4" else q.codes)


def _tensor_differences(actual: QuantizedTensor, expected: QuantizedTensor) -> Iterator[str]:
    for name in ("format", "shape", "global_kind"):
        if getattr(actual, name) != getattr(expected, name):
            yield f"{name} is {getattr(actual, name)!r}, not {getattr(expected, name)!r}"
            return
    yield from _array_differences(actual.global_scale, expected.global_scale, "global scales")
    yield from _array_differences(actual.scales, expected.scales, "block scales")
    yield from _array_differences(_codes(actual), _codes(expected), "codes")
    if not np.array_equal(actual.expert_offsets, expected.expert_offsets):
        yield f"expert_offsets is {actual.expert_offsets}, not {expected.expert_offsets}"


def differences(actual: Any, expected: Any) -> list[str]:
    """Returns lines of text that describe the differences, or no lines if the bits are the same."""
    quantized = [isinstance(value, QuantizedTensor) for value in (actual, expected)]
    if all(quantized):
        return list(_tensor_differences(tensor_to_numpy(actual), tensor_to_numpy(expected)))
    if any(quantized):
        return [f"got a {type(actual).__name__}, not a {type(expected).__name__}"]
    return list(_array_differences(_on_host(actual, "actual"), _on_host(expected, "expected"), "values"))


def assert_bit_exact(actual: Any, expected: Any) -> None:
    """Asserts that two arrays, or two QuantizedTensors, have the same bits.

    The AssertionError gives the number of differences and the first few.

    The arrays may be of any libraries and on any devices. Shapes and dtypes must be equal too.
    -0 is not +0, and a NaN equals only a NaN with the same bits.
    """
    __tracebackhide__ = True
    if lines := differences(actual, expected):
        raise AssertionError("\n".join(lines))
