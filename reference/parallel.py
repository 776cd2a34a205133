"""Runs array work in cache-sized pieces, on every core. NumPy releases the GIL inside each step."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_MAX_THREADS = 8  # More threads would mostly queue for the GIL.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def slices(count: int, step: int) -> list[slice]:
    """Cuts range(count) into consecutive slices of `step` items, of which the last may be shorter."""
    step = max(step, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def map_chunks(work: Callable[[slice], T], count: int, step: int) -> list[T]:
    """Returns `work(piece)` for consecutive slices of range(count). Overflow and NaN raise no warnings."""

    def quietly(piece: slice) -> T:
        with np.errstate(all="ignore"):
            return work(piece)

    pieces = slices(count, step)
    threads = min(usable_cores(), len(pieces), _MAX_THREADS)
    if threads <= 1:
        return [quietly(piece) for piece in pieces]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(quietly, pieces))
