"""Finds the fault that fits a wrong result, on a sample of it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nvfp4._explain.bound import ANY_OPERAND_TYPE, OPERAND_TYPES, interval_of
from nvfp4._explain.faults import RESULT_NIBBLES, Fault, Plant, faults_of
from nvfp4._explain.layer import Layer
from nvfp4._explain.result import Result, Verdict, judge, known

_ROWS, _COLUMNS, _PROBE_COLUMNS = 6, 32, 12
_PARTIAL_EVIDENCE = 8  # wrong values that a fault must give, if it does not give the right ones as well


class Fit(NamedTuple):
    fault: Fault
    everywhere: bool  # If not, it fits only where the result is wrong.


def _spread(indices: np.ndarray, count: int) -> np.ndarray:
    """Picks both ends and a seeded choice between, which cannot fall into step with a tile."""
    if len(indices) <= count:
        return indices
    between = np.random.default_rng(0).choice(indices[1:-1], count - 2, replace=False)
    return np.sort([indices[0], *between, indices[-1]])


class _Sample:
    """Some rows and columns of a result. Its arrays are flat, one expert after another."""

    def __init__(
        self, result: Result, layer: Layer, verdict: Verdict, rows: np.ndarray, cols: np.ndarray
    ) -> None:
        unit, groups = result.unit, list(layer.groups(rows))
        cols = (np.unique(cols // unit)[:, None] * unit + np.arange(unit)).ravel()
        self._result, self._pieces = result, [layer.piece(expert, some, cols) for expert, some in groups]
        grid = np.ix_(np.concatenate([some for _, some in groups]), cols)
        self.wrong, self.judged, self._expected = (
            array[grid].ravel() for array in (verdict.wrong, verdict.judged, verdict.expected)
        )

    def under(self, plant: Plant, operand_type: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Marks where the result is outside the fault's intervals, where they are known, and where wrong."""
        intervals = [interval_of(plant(piece), operand_type) for piece in self._pieces]
        outside = [
            self._result.outside(p.rows, p.cols, i) for p, i in zip(self._pieces, intervals, strict=True)
        ]
        low, _, high = (np.concatenate(parts).ravel() for parts in zip(*intervals, strict=True))
        return (
            np.concatenate(outside).ravel() & self.judged,
            np.concatenate(list(map(known, intervals))).ravel(),
            (self._expected < low) | (self._expected > high),
        )


def _sample(result: Result, layer: Layer, verdict: Verdict) -> _Sample:
    """Picks a sample, half of it for holding wrong values and half without looking."""
    wrong = verdict.wrong[: layer.live_rows]
    rows = _spread(np.flatnonzero(wrong.any(1)), _ROWS)
    cols = _spread(np.flatnonzero(wrong[rows].any(0)), _COLUMNS // min(result.unit, 4))
    rows = np.union1d(rows, _spread(np.arange(len(wrong)), _ROWS))
    cols = np.union1d(cols, _spread(np.arange(wrong.shape[1]), _COLUMNS // min(result.unit, 4)))
    return _Sample(result, layer, verdict, rows, cols)


def _probe(result: Result, layer: Layer, verdict: Verdict) -> _Sample:
    """Picks a few wrong values of one row, which rule most faults out."""
    row = verdict.wrong[: layer.live_rows].sum(1).argmax()
    cols = _spread(np.flatnonzero(verdict.wrong[row]), _PROBE_COLUMNS if result.unit == 1 else 2)
    return _Sample(result, layer, verdict, np.array([row]), cols)


def _searchable(result: Result, layer: Layer, verdict: Verdict) -> bool:
    """Says whether a fault can be sought. Underflow can zero any fault's result, so zeros show nothing."""
    live = slice(layer.live_rows)
    return bool(verdict.wrong[live].any() and (result.values[live] != 0).any())


def fairest_verdict(result: Result, layer: Layer) -> Verdict:
    """Judges the result under the type of operands that suits it best."""
    best = ours = judge(result, layer, None)
    if not _searchable(result, layer, ours):
        return ours
    sample = _sample(result, layer, ours)
    for operand_type in OPERAND_TYPES[1:]:
        outside, is_known, _ = sample.under(lambda piece: piece, operand_type)
        if 2 * (outside | (sample.judged & ~is_known)).sum() < sample.wrong.sum() and best.wrong.any():
            other = judge(result, layer, operand_type)
            wrong = ours.judged & (other.wrong | ~other.judged)  # overflow in converting excuses nothing
            if wrong.sum() < best.wrong.sum():
                best = other._replace(wrong=wrong, judged=ours.judged)
    return best


def _has_exchanged_nibbles(result: Result, layer: Layer) -> bool:
    """Says whether an NVFP4 result would be right with the two values of each byte exchanged."""
    if result.scales is None:
        return False
    exchanged = replace(result, values=result.values[:, np.arange(result.values.shape[1]) ^ 1])
    return not fairest_verdict(exchanged, layer).wrong.any()


def find_fault(result: Result, layer: Layer, verdict: Verdict) -> Fit | None:
    if not _searchable(result, layer, verdict):
        return None
    probe, sample, partial = _probe(result, layer, verdict), _sample(result, layer, verdict), None
    for fault in faults_of(layer):
        if (probe.under(fault.plant, ANY_OPERAND_TYPE)[0] & probe.wrong).any():
            continue
        for operand_type in OPERAND_TYPES:
            if (probe.under(fault.plant, operand_type)[0] & probe.wrong).any():
                continue
            outside, is_known, news = sample.under(fault.plant, operand_type)
            # A fault that leaves values open, or allows the right ones too, fits without explaining.
            evidence = (sample.wrong & news).sum()
            needed = 1 if is_known[sample.judged].all() else _PARTIAL_EVIDENCE
            if evidence >= needed and not outside.any():
                return Fit(fault, True)
            if partial is None and evidence >= _PARTIAL_EVIDENCE and not (outside & sample.wrong).any():
                partial = Fit(fault, False)
    return Fit(RESULT_NIBBLES, True) if _has_exchanged_nibbles(result, layer) else partial
