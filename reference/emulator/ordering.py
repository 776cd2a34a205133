"""Finds races from what synchronisation lets each warp know, so no schedule can hide one.

An *agent* is something that accesses memory in an order of its own: a warp, an mbarrier's copies, or one
kind of a warp's tensor-core operations. A vector clock holds, for every agent, the latest time that
synchronisation has ordered before its owner. An access is legal if the clock covers all that conflict with
it. The lanes of a warp count as one agent.

A clock lists the agents twice. Its first half holds what the ISA promises, and its second half what cards do
in practice. An access that only the second half covers is a *breach*, which a lenient launch lets pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.targets import Target

NOBODY = -1
IN_FLIGHT = np.iinfo(np.int32).max  # a time that no clock reaches


def new_clock(agents: int) -> np.ndarray:
    return np.zeros(2 * agents, np.int32)


class Accessor(Protocol):
    """The part of a `Warp` that a memory needs in order to check that warp's accesses."""

    agent: int
    cta: Any
    target: Target
    clock: np.ndarray
    proxy_fences: list[int]

    @property
    def time(self) -> int: ...

    def in_practice(self) -> np.ndarray: ...

    def breach(self, problem: str) -> None: ...

    def owner_of(self, agent: int) -> Self | None: ...

    def trace(self, data: Data, describe: Callable[[int], str]) -> Data: ...


class Conflict(NamedTuple):
    """An earlier access that a clock does not cover."""

    agent: int
    time: int
    position: int  # the index of the first conflicting cell, among those that were checked
    wrote: bool


class AccessLog:
    """Records the last write to each cell of a memory, and each agent's last read of it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.writer, self.written_at = np.full(shape, NOBODY, np.int32), np.zeros(shape, np.int32)
        self._read_at: dict[int, np.ndarray] = {}
        self._last_read: dict[int, int] = {}  # This spares a search for most agents.

    def note_write(self, cells: Any, agent: int, time: int) -> None:
        self.writer[cells], self.written_at[cells] = agent, time

    def note_read(self, cells: Any, agent: int, time: int) -> None:
        if agent not in self._read_at:
            self._read_at[agent] = np.zeros(self.written_at.shape, np.int32)
        self._read_at[agent][cells] = self._last_read[agent] = time

    def forget(self, cells: Any) -> None:
        self.note_write(cells, NOBODY, 0)
        for times in self._read_at.values():
            times[cells] = 0

    def unordered_write(self, cells: Any, clock: np.ndarray, exempt: Any = None) -> Conflict | None:
        writers, times = self.writer[cells], self.written_at[cells]
        late = times > clock.take(writers)
        if exempt is not None:
            late &= ~exempt
        if not np.count_nonzero(late):
            return None
        first = int(late.argmax())
        return Conflict(int(writers.flat[first]), int(times.flat[first]), first, True)

    def unordered_read(self, cells: Any, clock: np.ndarray) -> Conflict | None:
        for agent, last in self._last_read.items():
            if last <= clock[agent]:
                continue
            times = self._read_at[agent][cells]
            if np.count_nonzero(late := times > clock[agent]):
                first = int(late.argmax())
                return Conflict(agent, int(times.flat[first]), first, False)
        return None
