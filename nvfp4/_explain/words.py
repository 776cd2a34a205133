"""Says where a result is wrong, and how."""

from collections.abc import Iterator

import numpy as np

from nvfp4._explain.faults import UNKNOWN
from nvfp4._explain.layer import Layer
from nvfp4._explain.result import Result, Verdict
from nvfp4._explain.search import Fit

_RUNS = 4
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)
_VALUES = 1 << 16  # that a common ratio is looked for in


def _runs(mask: np.ndarray) -> list[str]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [f"{begin}" if end == begin + 1 else f"{begin} to {end - 1}" for begin, end in edges]


def _listed(mask: np.ndarray, noun: str) -> str:
    if mask.all() and len(mask) > 1:
        return f"every {noun}"
    runs = _runs(mask)
    for period in _PERIODS if len(runs) > 2 else ():
        repeats = 2 * period <= len(mask) and np.array_equal(mask[period:], mask[:-period])
        if repeats and len(within := _runs(mask[:period])) <= _RUNS:
            return f"{noun}s that are {', '.join(within)} modulo {period}"
    if len(runs) > _RUNS:
        first, last = np.flatnonzero(mask)[[0, -1]]
        return f"{mask.sum():,} of the {noun}s from {first} to {last}"
    return f"{noun}{'s' if mask.sum() > 1 else ''} {', '.join(runs)}"


def _places(layer: Layer, wrong: np.ndarray) -> Iterator[str]:
    rows, cols = (np.asarray(wrong.any(axis)) for axis in (1, 0))
    yield f"They lie in {_listed(rows, 'row')}, and in {_listed(cols, 'column')}."
    if layer.offsets is None:
        return
    owners = np.isin(np.arange(len(layer.offsets) + 1), layer.owners(np.flatnonzero(rows)))
    if owners[:-1].any():
        yield f"They belong to {_listed(owners[:-1], 'expert')}."
    if owners[-1]:
        yield f"Rows from {layer.live_rows} on belong to no expert, and must be zero."


def _likeness(got: np.ndarray, expected: np.ndarray) -> Iterator[str]:
    """Says what the wrong values have in common."""
    if not got.any():
        yield "They are all zero, as if never written."
    elif spoiled := (~np.isfinite(got)).sum():
        count = "All" if spoiled == got.size > 1 else f"{spoiled:,}"
        yield f"{count} of them {'is' if spoiled == 1 else 'are'} NaN or infinite."
    elif got.size >= 4 and expected.all():
        ratios = (got / expected.astype(np.float64))[:: -(-got.size // _VALUES)]
        low, middle, high = np.quantile(ratios, [0.1, 0.5, 0.9])
        if high - low < 0.1 * min(abs(middle), abs(middle - 1)):
            yield f"They are about {middle:.4g} times the expected values."


def _headline(fit: Fit | None) -> str:
    if fit is None:
        return f"{UNKNOWN}: no known fault fits."
    if not fit.everywhere:
        named = f" ({fit.fault.cause})" * (fit.fault.cause != UNKNOWN)
        return f"{UNKNOWN}: no fault fits everywhere, but the wrong values are as if {fit.fault.form}{named}."
    return f"{fit.fault.cause}: the result is as if {fit.fault.form}."


def summarize(result: Result, layer: Layer, verdict: Verdict, fit: Fit | None) -> str:
    wrong, judged = verdict.wrong, int(verdict.judged.sum())
    if not wrong.any():
        lines = [f"ok: all {judged:,} values are within the bound."]
    else:
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        index = [int(i) for i in np.unravel_index(wrong.argmax(), layer.out_shape)]
        lines = [
            _headline(fit),
            f"{wrong.sum():,} of {judged:,} values are outside the bound. "
            f"The first is {index}: {float(result.values[at]):.6g}, not {verdict.expected[at]:.6g}.",
            *_places(layer, wrong),
            *_likeness(result.values[wrong].astype(np.float64), verdict.expected[wrong]),
        ]
    if verdict.operand_type:
        lines.append(f"That is for operands converted to {verdict.operand_type}, global scales included.")
    if judged < wrong.size:
        lines.append(f"{wrong.size - judged:,} more are not judged, since NaN or Inf enters their sums.")
    return "\n".join(lines)
