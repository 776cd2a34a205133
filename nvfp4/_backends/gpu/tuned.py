"""Keeps the times that tuning measured, for each card and shape, and plans with them."""

import hashlib
import json
from functools import cache, lru_cache
from typing import NamedTuple

from nvfp4._backends import signatures
from nvfp4.cuda_kernels.host.families import FAMILIES, Family, choose_schedule
from nvfp4.cuda_kernels.host.planner.measured import Times, fastest_measured
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, Schedule, make_schedule, planned_size
from nvfp4.cuda_kernels.runtime import cache as files
from nvfp4.cuda_kernels.runtime import compiler


class Subject(NamedTuple):
    """What a table of times holds for. Its problem has M = 0."""

    card_name: str
    card: Card
    backend: str
    problem: Problem

    @property
    def file_name(self) -> str:
        identity = repr((self, compiler.KERNEL_SOURCES))
        return f"tuned-{self.backend}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"


@cache
def times_of(subject: Subject) -> Times:
    """Returns the stored times. A process reads them once, so another's tuning cannot change its bits."""
    tiles = {(t.family, str(t)): t for f in FAMILIES.values() for t in f.tiles_for(subject.problem.x_format)}
    try:
        stored = json.loads((files.directory() / subject.file_name).read_bytes())
        return {
            int(m): {(tiles[kernel, tile], int(split_k)): float(time) for kernel, tile, split_k, time in rows}
            for m, rows in stored.items()
            if rows
        }
    except (
        OSError,
        RuntimeError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
    ):  # It is absent or damaged.
        return {}


def remember(subject: Subject, measured: Times) -> None:
    times = times_of(subject)
    times.update(measured)
    rows = {
        m: [(tile.family, str(tile), split_k, time) for (tile, split_k), time in found.items()]
        for m, found in times.items()
    }
    files.write(subject.file_name, json.dumps(rows).encode(), "the tuning lasts only for this process")
    schedule_of.cache_clear()
    signatures.forget_all()


@lru_cache(maxsize=4096)
def schedule_of(
    subject: Subject, m: int, heavy_epilogue: bool, family: Family, split_k: int | None
) -> tuple[Schedule, bool]:
    """Returns a GEMM's schedule, and whether measured times chose it."""
    card, light = subject.card, subject.problem._replace(m=m)
    problem, times = light._replace(heavy_epilogue=heavy_epilogue), times_of(subject)
    if times and m:
        sized = light._replace(m=planned_size(m))
        planned = choose_schedule(sized, card, family, split_k)
        if best := fastest_measured(sized, card, planned, times, keep_split=split_k is not None):
            if heavy_epilogue and not best.tile.takes_any_epilogue:
                # The split-K stays the same, so that the bits do not depend on the type of result.
                return choose_schedule(problem, card, family, best.split_k), True
            return make_schedule(problem, card, best.tile, best.split_k), True
    return choose_schedule(problem, card, family, split_k), False
