"""Puts numbers into words for reports."""

from collections.abc import Iterable
from itertools import groupby, pairwise


def listed(noun: str, numbers: Iterable[int]) -> str:
    """Lists numbers briefly, as in "rows 0-7, 16-23" or "lanes 0, 4, ..., 28"."""
    values = sorted(set(map(int, numbers)))
    runs = [[v for _, v in run] for _, run in groupby(enumerate(values), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    regular = len({(len(a), len(b), b[0] - a[0]) for a, b in pairwise(runs)}) == 1
    shown = [*parts[:2], "...", parts[-1]] if regular and len(parts) > 4 else parts
    return f"{noun}{'s' * (len(values) > 1)} {', '.join(shown)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
