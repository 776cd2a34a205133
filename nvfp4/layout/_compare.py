"""Compares two captures of one matrix, whatever their layouts and precisions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nvfp4.layout._capture import Capture
from nvfp4.layout._checks import one_of, whole
from nvfp4.layout._fragment import DTYPES, bits_of
from nvfp4.layout._picture import Picture
from nvfp4.reference.formats import encode_e2m1

ROUNDINGS = ("nearest", "zero")


class Mismatch(NamedTuple):
    """A cell that differs. `places` and `values` have one entry for each capture, as it was dumped."""

    slot: int
    row: int
    column: int
    places: tuple[Any, Any]
    values: tuple[float, float]


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`, which is true if nothing differs. `print` gives it in words.

    Attributes:
        dtype: the type in which the values were compared.
        checked, mismatched: the numbers of cells that were compared, and that differ.
        first: the first few mismatches.
        mask: a [slot, row, column] array that is true where the captures differ.
        hint: a change that would make them all match, if one was found.
    """

    a: Capture
    b: Capture
    dtype: str
    checked: int
    mismatched: int
    first: tuple[Mismatch, ...]
    mask: np.ndarray
    hint: str | None

    @property
    def ok(self) -> bool:
        """Whether every value matches."""
        return not self.mismatched

    def __bool__(self) -> bool:
        return self.ok

    def draw(self, slot: int | None = None, **options: Any) -> Picture:
        """Draws a slot's mismatches on the first capture's layout. The default is the first slot with any."""
        slot = int(self.mask.any((1, 2)).argmax()) if slot is None else slot
        mask = self.mask[whole(slot, "slot", least=0, most=len(self.mask) - 1)]
        title = f"{mask.sum()} of {mask.size} differ in slot {slot}: {self.a.layout.name}"
        options = {"highlight": mask if mask.any() else None, "title": title} | options
        return self.a.layout.draw(**options)

    def __repr__(self) -> str:
        verdict = "OK" if self.ok else "FAILED"
        lines = [f"{verdict}: {self.checked:,} checked, {self.mismatched:,} mismatched, as {self.dtype}"]
        for slot, row, column, _, values in self.first:
            a, b = (
                f"{value:.9g} in {capture.layout._describe(row, column)}"
                for capture, value in zip((self.a, self.b), values, strict=True)
            )
            lines.append(f"  {f'slot {slot} ' * (len(self.mask) > 1)}({row}, {column}): {a}; {b}")
        rest = self.mismatched - len(self.first)
        lines += [f"  and {rest:,} more"] if rest and self.first else []
        return "\n".join([*lines, *([self.hint] if self.hint else [])])


def _codes(values: np.ndarray, dtype: str, rounding: str) -> np.ndarray:
    """Returns the values' bits in `dtype`. Types of 8 bits or fewer saturate, as `cvt.satfinite` does."""
    kind = DTYPES[dtype]
    bits = bits_of(dtype)
    unsigned = f"u{max(bits // 8, 1)}"
    if values.dtype == kind:
        return values.view(unsigned).astype(np.int64)
    wide = values.astype(np.float32)
    largest = float(ml_dtypes.finfo(kind).max)
    if dtype == "e2m1":
        narrow = encode_e2m1(wide).view(kind)
    else:
        narrow = (np.clip(wide, -largest, largest) if bits == 8 else wide).astype(kind)
    too_far = np.abs(narrow.astype(np.float32)) > np.abs(wide)
    return narrow.view(unsigned).astype(np.int64) - (too_far & (rounding == "zero"))


def _differences(a: np.ndarray, b: np.ndarray, dtype: str, rounding: str, ulps: int) -> np.ndarray:
    sign = 1 << bits_of(dtype) - 1
    ranks = []
    nans = []
    infinite = np.zeros(a.shape, bool)
    with np.errstate(over="ignore", invalid="ignore"):
        for values in (a, b):
            codes = _codes(values, dtype, rounding)
            rounded = codes.astype(f"u{np.dtype(DTYPES[dtype]).itemsize}").view(DTYPES[dtype])
            ranks.append(np.where(codes & sign, sign - 1 - codes, codes))  # -0 comes just before +0
            nans.append(np.isnan(rounded))
            infinite |= np.isinf(rounded)
    apart = np.abs(ranks[0] - ranks[1]) > np.where(infinite, 0, ulps)
    return np.where(nans[0] | nans[1], nans[0] != nans[1], apart)


def _hint(a: np.ndarray, b: np.ndarray, dtype: str, rounding: str, ulps: int) -> str | None:
    turned = b.swapaxes(1, 2)
    other = ROUNDINGS[rounding == "nearest"]
    if a.shape == turned.shape and not _differences(a, turned, dtype, rounding, ulps).any():
        return "They match if one is transposed."
    if not _differences(a, b, dtype, other, ulps).any():
        return f"They match with rounding {other!r}."
    return None


def compare(a: Capture, b: Capture, *, rounding: str = "nearest", ulps: int = 0, show: int = 8) -> Comparison:
    """Compares two captures cell by cell, in the type with fewer significant bits.

    For a capture of the transposed matrix, give it `layout.T`. Any NaN matches any other.

    Args:
        rounding: how the finer capture is narrowed: to the "nearest" even, or toward "zero".
        ulps: how many steps of that type two finite values may be apart. -0 is one step from +0.
        show: how many mismatches to list.
    """
    for name, capture in (("a", a), ("b", b)):
        if not isinstance(capture, Capture):
            raise TypeError(f"{name} is a {type(capture).__name__}; pass Capture(source, layout)")
    rules = one_of(rounding, "rounding", ROUNDINGS), whole(ulps, "ulps", least=0)
    if a.layout.shape != b.layout.shape:
        turned = a.layout.shape == b.layout.shape[::-1]
        raise ValueError(
            f"the layouts have shapes {a.layout.shape} and {b.layout.shape}, but must hold one matrix; "
            + ("transpose one" if turned else "give them the same shape")
        )
    if len(a.values) != len(b.values):
        raise ValueError(
            f"the captures have {len(a.values)} and {len(b.values)} slots, but need as many; check each "
            f"layout's dtype and shape, or pass slots={min(len(a.values), len(b.values))}"
        )
    dtype = min(a.layout.dtype, b.layout.dtype, key=lambda name: ml_dtypes.finfo(DTYPES[name]).nmant)
    mask = _differences(a.values, b.values, dtype, *rules)
    first = tuple(
        Mismatch(
            slot,
            row,
            column,
            (a.layout.locate(row, column), b.layout.locate(row, column)),
            (float(a.values[slot, row, column]), float(b.values[slot, row, column])),
        )
        for slot, row, column in np.argwhere(mask)[: whole(show, "show", least=0)].tolist()
    )
    hint = _hint(a.values, b.values, dtype, *rules) if mask.any() else None
    return Comparison(a, b, dtype, mask.size, int(mask.sum()), first, mask, hint)
