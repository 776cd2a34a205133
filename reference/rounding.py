"""IEEE float32 steps that NumPy has no function for."""

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.reference.arrays import dtype_name


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> np.ndarray:
    """Returns a * b + c for float32 values, rounded once, as PTX's `fma.rn.f32` does."""
    product = np.multiply(a, b, dtype=np.float64)  # It has 48 bits, so it is exact.
    total = np.asarray(product + c)
    result = total.astype(np.float32)
    # Rounding to float64 and then to float32 goes wrong only if the first lands on a float32 midpoint.
    # Its low 28 bits are then zero, for subnormals too. Step those off it, towards the true sum.
    suspect = np.flatnonzero(((total.view(np.uint64) & 0x0FFF_FFFF) == 0) & (result != total))
    if suspect.size:
        p, addend, rounded = (np.broadcast_to(v, total.shape).flat[suspect] for v in (product, c, total))
        share = rounded - p
        lost = (p - (rounded - share)) + (addend - share)  # Knuth's two-sum
        result.flat[suspect] = np.where(lost == 0, rounded, np.nextafter(rounded, np.copysign(np.inf, lost)))
    return result


def truncate(x: np.ndarray, fraction_bits: int = 23) -> np.ndarray:
    """Rounds float64 to float32 toward zero, as a tensor core does: zero is +0 and overflow is infinity."""
    exponent = np.maximum(np.frexp(x)[1] - 1, -126) - fraction_bits
    return (np.ldexp(np.trunc(np.ldexp(x, -exponent)), exponent) + 0.0).astype(np.float32)


def round_result(x: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds float32 to a result dtype, ties to even. A NaN becomes the GPU's: all ones but the sign."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = np.array(x, dtype)
    bits = result.view(f"u{result.itemsize}")
    bits[np.isnan(x)] = np.iinfo(bits.dtype).max >> 1
    return result


def round_operand(x: np.ndarray) -> np.ndarray:
    """Returns the 16-bit values that a tensor core gets. Wider floats go to bfloat16 by way of float32."""
    if dtype_name(x.dtype) in ("bfloat16", "float16"):
        return x
    with np.errstate(over="ignore", invalid="ignore"):
        return x.astype(np.float32, copy=False).astype("bfloat16")
