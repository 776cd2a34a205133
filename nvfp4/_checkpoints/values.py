"""Finds the numbers in a layer that no exporter should have written."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nvfp4.reference.formats import E4M3_NAN, E8M0_NAN
from nvfp4.reference.tensor import QuantizedTensor


class Flaw(NamedTuple):
    """A bad value that was found in an array. It becomes a `Fault` once its layer and file are added."""

    kind: str
    detail: str
    expert: int | None


def _flaws(kind: str, wrong: np.ndarray, stacked: bool, noun: str) -> Iterator[Flaw]:
    """Yields one flaw for the array, or for each expert of a stack, in which `wrong` marks any value."""
    word = "NaN" if kind == "nan" else kind
    for expert, part in enumerate(wrong if stacked else [wrong]):
        if count := np.count_nonzero(part):
            first = [int(index) for index in np.unravel_index(part.argmax(), part.shape)]
            many = f"{count:,} of {part.size:,} {noun} are {word}, the first at {first}"
            detail = f"1 of {part.size:,} {noun} is {word}, at {first}" if count == 1 else many
            yield Flaw(kind, detail, expert if stacked else None)


def float_flaws(values: np.ndarray, stacked: bool, noun: str) -> Iterator[Flaw]:
    with np.errstate(invalid="ignore"):
        yield from _flaws("nan", np.isnan(values), stacked, noun)
        yield from _flaws("infinite", np.isinf(values), stacked, noun)


def global_flaws(values: np.ndarray, name: str) -> Iterator[Flaw]:
    """Yields a flaw for each global scale that is not positive and finite. `values` is a scalar or [E]."""
    for expert, value in enumerate(values.reshape(-1)):
        if not 0 < value < np.inf:
            kind = "nan" if np.isnan(value) else "zero" if value == 0 else "negative"
            detail = f"{name} is {value}, but must be positive and finite"
            yield Flaw("infinite" if value > 0 else kind, detail, expert if values.ndim else None)


def unusable_scales(q: QuantizedTensor) -> Iterator[Flaw]:
    """Yields flaws for the block scales that the reader refuses."""
    scales = q.scales
    stacked = q.scales.ndim == 3
    if q.format == "nf4":
        yield from float_flaws(scales, stacked, "block scales")
    elif q.format == "mxfp4":
        yield from _flaws("nan", scales == E8M0_NAN, stacked, "block scales")
    elif scales.max(initial=0) >= E4M3_NAN:
        yield from _flaws("nan", (scales & 0x7F) == E4M3_NAN, stacked, "block scales")
        yield from _flaws("negative", (scales >= 0x80) & (scales != 0xFF), stacked, "block scales")


def fp8_scale_flaws(scales: np.ndarray, steps: np.ndarray, codes: np.ndarray) -> Iterator[Flaw]:
    """Yields flaws for the scales of an FP8 layer. `steps` is the same scales, spread over the codes."""
    stacked = codes.ndim == 3 and scales.shape[:1] == codes.shape[:1]
    yield from float_flaws(scales, stacked, "scales")
    yield from _flaws("negative", scales < 0, stacked, "scales")
    if not scales.all():
        yield from _flaws("zero", (steps == 0) & (codes != 0), codes.ndim == 3, "weights' scales")


def _holds_values(q: QuantizedTensor, blocks: np.ndarray) -> np.ndarray:
    """Narrows the mask `blocks` to the blocks that have a code that does not mean zero."""
    if not blocks.any():
        return blocks
    if q.format == "nf4":
        nonzero, block_bytes = q.codes.reshape(-1) != 0x77, 32
    else:
        nonzero, block_bytes = (q.codes.reshape(-1) & 0x77) != 0, 8
    held = np.logical_or.reduceat(nonzero, np.arange(0, nonzero.size, block_bytes))
    return blocks & held.reshape(blocks.shape)


def erasing_scales(q: QuantizedTensor) -> Iterator[Flaw]:
    """Yields flaws for the block scales that decode, but wipe out their values or flip their signs.

    Over a block of zeros they are harmless, and some quantizers write them there.
    """
    stacked = q.scales.ndim == 3
    noun = "block scales"
    if q.format != "mxfp4":  # MXFP4's scales are all powers of two, so none is zero.
        yield from _flaws("zero", _holds_values(q, q.scales == 0), stacked, noun)
    if q.format == "nf4":
        yield from _flaws("negative", _holds_values(q, q.scales < 0), stacked, noun)
