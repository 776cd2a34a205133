"""How tensor cores add.

One instruction aligns its terms and the accumulator to the largest nominal exponent, truncates each
toward zero, adds them exactly, and truncates the sum to float32. The rule and its constants are those
measured by Khattak and Mikaitis (arXiv 2512.07004) and by MMA-Sim (arXiv 2511.10909).
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.formats import BLOCK
from nvfp4.reference.rounding import truncate
from nvfp4.reference.tensor import check_choice, check_compute

ADDERS = ("exact", "ampere", "hopper", "blackwell")

# The exponent that a format's subnormals are counted at.
MIN_EXPONENT = {"bfloat16": -126, "float16": -14, "float32": -126, "e4m3": -6, "e2m1": 0, "e8m0": -127}
DEAD = -4096  # A zero has this exponent, so low that no product with a zero is ever the largest.
# One 16-bit multiply brings an NVFP4 code only to this power of two times its value.
ONE_MULTIPLY_SHIFT = -7


@dataclass(frozen=True)
class Summation:
    """The order and rounding of a sum over K.

    Attributes:
        adder: "exact" (float64), "ampere" (Ada too), "hopper" or "blackwell".
        k_splits: the values of k at which a new partial sum starts. Partial sums are rounded to
            float32 and added in ascending order, to nearest.
        unsigned_scales: whether to ignore bit 7 of NVFP4's block scales, as Blackwell's tensor cores do.
            By default it is a sign, as in `dequantize`.
        compute: "fp8" if both operands are rounded to E4M3, as in `pack`. "hopper" then names its FP8 adder.
        weight_shift: the weights reach the tensor core times 2**weight_shift, and their global scale makes
            up for that. It changes bits only where a sum or a float16 weight is near underflow or overflow.
    """

    adder: str = "exact"
    k_splits: tuple[int, ...] = ()
    unsigned_scales: bool = field(default=False, kw_only=True)
    compute: str | None = field(default=None, kw_only=True)
    weight_shift: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("summation", self.adder, ADDERS)
        check_compute(self.compute)
        if self.compute and self.adder not in ("exact", "hopper"):
            raise ValueError(f"compute='fp8' has no {self.adder!r} adder; pass 'hopper' or 'exact'")
        if self.weight_shift not in (0, ONE_MULTIPLY_SHIFT):
            raise ValueError(f"weight_shift={self.weight_shift!r} must be 0 or {ONE_MULTIPLY_SHIFT}")
        if self.weight_shift and (self.compute or self.adder not in ("exact", "hopper")):
            raise ValueError("weight_shift belongs to Hopper's 16-bit tensor cores; leave it out")
        object.__setattr__(self, "k_splits", tuple(self.k_splits))
        if any(a >= b or b % BLOCK for a, b in pairwise((0, *self.k_splits))):
            raise ValueError(f"k_splits={self.k_splits} must be positive, ascending multiples of {BLOCK}")

    def ranges(self, k: int) -> list[slice]:
        """Returns the range of k that each partial sum covers."""
        if self.k_splits and self.k_splits[-1] >= k:
            raise ValueError(f"k_splits={self.k_splits} do not fit K={k}; use the plan of this same call")
        return [slice(a, b) for a, b in pairwise((0, *self.k_splits, k))]

    def __str__(self) -> str:
        cuts = ", ".join(map(str, self.k_splits))
        adder = self.adder + " on FP8" * bool(self.compute)
        adder += f", weights times 2**{self.weight_shift}" * bool(self.weight_shift)
        return adder + f", K split at {cuts}" * bool(cuts) + ", unsigned scales" * self.unsigned_scales

    def __repr__(self) -> str:
        compute = f", compute={self.compute!r}" if self.compute else ""
        shift = f", weight_shift={self.weight_shift}" if self.weight_shift else ""
        return f"Summation(adder={self.adder!r}, k_splits={self.k_splits}{compute}{shift})"


def as_summation(summation: Any, compute: str | None = None) -> Summation:
    """Returns a Summation, or the one that an adder's name stands for, with `compute` if that is given."""
    summation = summation if isinstance(summation, Summation) else Summation(summation)
    return summation if compute is None else replace(summation, compute=compute)


def nominal_exponents(x: np.ndarray, format: str) -> np.ndarray:
    """Returns floor(log2 |x|), but no less than the type's least normal exponent, and DEAD for zero."""
    exponents = np.maximum(np.frexp(x)[1] - 1, MIN_EXPONENT[format])
    return np.where(x == 0, DEAD, exponents).astype(np.int16)


class Adder(NamedTuple):
    """The widths with which one tensor-core instruction adds."""

    terms: int  # the terms that one instruction adds
    aligned_bits: int  # the bits that are kept below the largest exponent
    min_exponent: int  # the least exponent that terms are aligned to
    fraction_bits: int = 23  # the fraction bits that the result keeps

    def add(self, c: np.ndarray, terms: np.ndarray, exponents: np.ndarray) -> np.ndarray:
        """Returns float32 `c` plus exact float64 `terms` [T, *c.shape], as one instruction adds them.

        It overwrites `terms`.
        """
        largest = np.maximum(exponents.max(0), nominal_exponents(c, "float32"))
        to_units = np.ldexp(1.0, self.aligned_bits - np.maximum(largest, self.min_exponent))
        terms *= to_units
        units = np.trunc(terms, out=terms).sum(0) + np.trunc(c * to_units)
        return truncate(units / to_units, self.fraction_bits)


ADDER_16BIT = Adder(terms=16, aligned_bits=25, min_exponent=-133)  # Hopper and Blackwell alike
ADDER_16BIT_AMPERE = Adder(terms=8, aligned_bits=24, min_exponent=-132)  # Ampere and Ada alike
ADDER_FP8_HOPPER = Adder(terms=32, aligned_bits=13, min_exponent=-133, fraction_bits=13)
ADDER_8BIT_BLACKWELL = Adder(terms=32, aligned_bits=25, min_exponent=-133)  # FP4 in bytes, and FP8
ADDER_FP4_BLACKWELL = Adder(terms=4, aligned_bits=35, min_exponent=-139)  # A term is 16 products.


class Terms(NamedTuple):
    """One side of a product: exact values [K, R], and a nominal exponent for each value or block.

    A further axis at the end, here and in the accumulator, holds independent products.
    """

    values: np.ndarray
    exponents: np.ndarray


def sum_products(a: Terms, b: Terms, c: np.ndarray, adder: Adder = ADDER_16BIT) -> np.ndarray:
    """Returns `c + a.T @ b`, added by one instruction after another along K."""
    for start in range(0, len(a.values), adder.terms):
        k = slice(start, start + adder.terms)
        products = a.values[k, :, None] * b.values[k, None, :]
        c = adder.add(c, products, a.exponents[k, :, None] + b.exponents[k, None, :])
    return c


def _block_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns `a.T @ b` for each block of 16 along K, as [block, M, N]."""
    left, right = (side.reshape(-1, BLOCK, *side.shape[1:]) for side in (a, b))
    return np.matmul(left, right, axes=[(2, 1), (1, 2), (1, 2)])


def sum_blocks(a: Terms, b: Terms, c: np.ndarray) -> np.ndarray:
    """Returns `c + a.T @ b` as Blackwell's block-scaled FP4 instruction adds it.

    The exponents are those of the scales. Each block of 16 products is summed exactly. It counts towards the
    alignment if any product is non-zero, even when they cancel.
    """
    adder = ADDER_FP4_BLACKWELL
    for start in range(0, len(a.exponents), adder.terms):
        j, k = slice(start, start + adder.terms), slice(BLOCK * start, BLOCK * (start + adder.terms))
        live = _block_products(np.abs(a.values[k]), np.abs(b.values[k])) != 0
        exponents = np.where(live, a.exponents[j, :, None] + b.exponents[j, None, :], DEAD)
        c = adder.add(c, _block_products(a.values[k], b.values[k]), exponents)
    return c
