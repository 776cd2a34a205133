"""A CTA's tensor memory, and the order of the tcgen05 operations on it (PTX ISA 9.7.16.6).

An operation takes effect as it is issued. That cannot be observed, since touching what it reads or writes
before it is known to be complete is an error.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from nvfp4.reference.emulator.data import GARBAGE, UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.ordering import AccessLog, Accessor, Conflict, new_clock

LANE_COUNT, COLUMN_COUNT = 128, 512
TENSOR_AGENTS = 4  # the agents of one warp's `TensorQueue`
COPY = -1  # This is the `kind` of a tcgen05.cp. An mma's is positive, and encodes its accumulator and shape.
_SCALE_REUSE = "; the ISA does not order a cp after an mma, but allow_scale_reuse=True assumes that order"


class Region(NamedTuple):
    lanes: slice
    columns: slice

    @classmethod
    def at(cls, address: int, lanes: int, columns: int) -> "Region":
        lane, column = address >> 16, address & 0xFFFF
        return cls(slice(lane, lane + lanes), slice(column, column + columns))

    def describe(self, position: int) -> str:
        lane, column = divmod(position, self.columns.stop - self.columns.start)
        return f"tensor memory at lane {self.lanes.start + lane}, column {self.columns.start + column}"


class TensorAccessor(Accessor, Protocol):
    """The further parts of a `Warp` that tensor memory needs."""

    observed: np.ndarray
    tensor: "TensorQueue"


class Access(NamedTuple):
    """One tcgen05 operation, with the agent and the time under which its accesses are logged."""

    warp: TensorAccessor
    agent: int
    time: int
    kind: int = 0  # 0 for ld and st; otherwise see `COPY`


class TensorQueue:
    """One warp's tcgen05 operations.

    It has four agents. `pipe` counts mma and cp operations as they complete, and `issue` counts them as they
    are issued. `loads` and `stores` count tcgen05.ld and tcgen05.st.
    """

    def __init__(self, warp: int, everyone: slice, agents: int) -> None:
        """`everyone` is the place of all the warps' queues among the `agents` of a clock."""
        first_agent = everyone.start + TENSOR_AGENTS * warp
        self.all_pipes, self.all_issues = (
            slice(everyone.start + i, everyone.stop, TENSOR_AGENTS) for i in (0, 1)
        )
        self.pipe, self.issue, self.loads, self.stores = range(first_agent, first_agent + TENSOR_AGENTS)
        self.clock = new_clock(agents)  # what its next operation is ordered after
        self.next_commit = new_clock(agents)  # what a commit would prove complete
        self.counts = dict.fromkeys((self.pipe, self.loads, self.stores), 0)
        self.lane: int | None = None  # the thread whose operations await a commit

    def begin(self, warp: TensorAccessor, agent: int, kind: int = 0) -> Access:
        time = self.counts[agent] = self.counts[agent] + 1
        if agent == self.pipe:
            self.next_commit[agent] = self.clock[self.issue] = time
        return Access(warp, agent, time, kind)


def _describe(warp: TensorAccessor, region: Region, verb: str, conflict: Conflict) -> str:
    agent, time = conflict.agent, conflict.time
    owner = warp.owner_of(agent)
    assert owner is not None
    name = {owner.tensor.loads: "ld", owner.tensor.stores: "st"}.get(agent)
    if max(warp.clock[agent], warp.observed[agent]) >= time:
        cause = "with no tcgen05.fence::after_thread_sync since the wait"
    elif name is None:
        earlier = "writes" if conflict.wrote else "reads"
        cause = f"before the tcgen05.mma or cp of {owner} that {earlier} it was awaited"
    elif owner.tensor.clock[agent] < time:
        cause = f"before the tcgen05.{name} of {owner} was awaited by tcgen05.wait::{name}"
    else:
        cause = f"with no tcgen05.fence::before_thread_sync and barrier since the tcgen05.{name} of {owner}"
    return f"{region.describe(conflict.position)} is {verb} {cause}"


def _with_queue(queue: TensorQueue, clock: np.ndarray) -> np.ndarray:
    """Returns the clock of an mma or cp on a card, which runs them all in the order of their issue."""
    ordered = clock.copy()
    ordered[queue.all_pipes] = np.maximum(clock[queue.all_pipes], clock[queue.all_issues])
    return ordered


def _report(
    access: Access, region: Region, verb: str, conflict: Conflict, find: Callable[..., Conflict | None]
) -> None:
    """Raises if `find` has a conflict even on a card, and otherwise reports `conflict` as a breach."""
    warp = access.warp
    clock = warp.in_practice()
    if race := find(region, _with_queue(warp.tensor, clock) if access.kind else clock):
        raise EmulationError(_describe(warp, region, verb, race))
    scale_reuse = access.kind == COPY and conflict.agent == access.agent
    warp.breach(_describe(warp, region, verb, conflict) + _SCALE_REUSE * scale_reuse)


class TensorMemory:
    """Each cell holds 4 bytes, so its data has the shape [lanes, columns, 4]."""

    def __init__(self, allow_scale_reuse: bool) -> None:
        self._allow_scale_reuse = allow_scale_reuse
        shape = (LANE_COUNT, COLUMN_COUNT)
        self._data = np.full((*shape, 4), GARBAGE, np.uint8)
        self._marks = np.full((*shape, 4), UNWRITTEN, np.int32)
        self._log = AccessLog(shape)
        self._kind = np.zeros(shape, np.int32)
        self.allocations: dict[int, int] = {}  # the number of columns, by first column
        self.last_request = COLUMN_COUNT
        self.relinquished = False

    def free_places(self, count: int) -> list[int]:
        """Returns the columns at which an allocation of `count` columns could start.

        They are multiples of `count`, so fragmentation cannot starve requests that never grow.
        """
        return [
            start
            for start in range(0, COLUMN_COUNT, count)
            if all(
                start + count <= first or first + size <= start for first, size in self.allocations.items()
            )
        ]

    def check_unused(self, warp: TensorAccessor, first: int, count: int) -> None:
        """Checks that columns can be freed. A dealloc is synchronous, so needs no fence after a barrier."""
        region = Region.at(first, LANE_COUNT, count)
        clock = np.maximum.reduce([warp.clock, warp.observed, warp.tensor.clock])
        for find in (self._log.unordered_write, self._log.unordered_read):
            if conflict := find(region, clock):
                _report(Access(warp, warp.agent, warp.time), region, "freed", conflict, find)

    def free(self, first: int) -> None:
        region = Region.at(first, LANE_COUNT, self.allocations.pop(first))
        self._data[region], self._marks[region], self._kind[region] = GARBAGE, UNWRITTEN, 0
        self._log.forget(region)

    def _check_allocated(self, region: Region) -> None:
        start, stop = region.columns.start, region.columns.stop
        if not any(first <= start and stop <= first + size for first, size in self.allocations.items()):
            held = ", ".join(f"{first} to {first + size - 1}" for first, size in self.allocations.items())
            raise EmulationError(
                f"out of bounds: columns {start} to {stop - 1} of tensor memory are outside an allocation"
                f" (the CTA holds {held or 'none'})"
            )

    def _check_written(self, access: Access, region: Region, verb: str) -> None:
        """Checks that earlier writes to the region are ordered before this access.

        An mma needs no wait after a cp, or after an mma with the same accumulator and shape: it queues.
        """
        self._check_allocated(region)
        warp = access.warp
        queue = warp.tensor
        queued = None
        if self._log.unordered_write(region, queue.clock) is None:
            return
        kinds, writers, times = self._kind[region], self._log.writer[region], self._log.written_at[region]
        if access.kind > 0:
            issued = times <= queue.clock.take(writers + (queue.issue - queue.pipe))
            queued = ((kinds == COPY) | (kinds == access.kind)) & issued
            others = queued & (writers != queue.pipe)
            np.maximum.at(queue.next_commit, writers[others], times[others])
        elif access.kind == COPY and self._allow_scale_reuse:
            queued = (kinds == COPY) & (writers == queue.pipe)
        if conflict := self._log.unordered_write(region, queue.clock, queued):
            _report(access, region, verb, conflict, self._log.unordered_write)

    def read(self, access: Access, region: Region, *, note: bool = True) -> Data:
        """Reads a region. An mma passes `note=False` for its accumulator, since it goes on to write it."""
        self._check_written(access, region, "read")
        if note:
            self._log.note_read(region, access.agent, access.time)
        data = Data.marked(self._data[region].copy(), self._marks[region].copy())
        return access.warp.trace(data, lambda first: region.describe(first // 4))

    def write(self, access: Access, region: Region, data: Data) -> None:
        warp = access.warp
        self._check_allocated(region)
        clock = warp.tensor.clock
        if access.kind == COPY and self._allow_scale_reuse:
            clock = np.where(np.arange(len(clock)) == access.agent, access.time, clock)
        if conflict := self._log.unordered_read(region, clock):
            _report(access, region, "overwritten", conflict, self._log.unordered_read)
        self._check_written(access, region, "overwritten")
        self._data[region], self._marks[region] = data.bytes, 0 if data.marks is None else data.marks
        self._kind[region] = access.kind
        self._log.note_write(region, access.agent, access.time)
