"""A CTA's shared memory, which checks bounds, ordering and proxies on every access."""

from typing import NoReturn

import numpy as np

from nvfp4.reference.emulator.data import GARBAGE, UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.ordering import IN_FLIGHT, NOBODY, AccessLog, Accessor, Conflict


def _report(warp: Accessor, offsets: np.ndarray, verb: str, conflict: Conflict, earlier: str) -> NoReturn:
    owner = warp.owner_of(conflict.agent)
    if owner is None or conflict.time == IN_FLIGHT:
        cause = "before its copy was awaited"
    elif conflict.agent == owner.agent:
        cause = f"with no barrier since {owner} {earlier}"
    else:
        cause = f"before the tcgen05 operation of {owner} that reads it was awaited"
    raise EmulationError(f"shared byte {offsets.flat[conflict.position]} is {verb} {cause}")


class SharedMemory:
    """Callers address it by byte offsets, which must not be negative."""

    def __init__(self, nbytes: int) -> None:
        self._data, self._marks = np.full(nbytes, GARBAGE, np.uint8), np.full(nbytes, UNWRITTEN, np.int32)
        self._log = AccessLog((nbytes,))
        self._reads_in_flight: dict[str, np.ndarray] = {}  # for each kind of reader, a count per byte

    def _check_written(self, warp: Accessor, offsets: np.ndarray, verb: str) -> None:
        try:
            conflict = self._log.unordered_write(offsets, warp.clock)
        except IndexError:
            span = f"{offsets.min()} to {offsets.max()}"
            raise EmulationError(
                f"out of bounds: bytes {span} of {len(self._data)} in shared memory"
            ) from None
        if conflict:
            _report(warp, offsets, verb, conflict, "wrote it")

    def _check_writable(self, warp: Accessor, offsets: np.ndarray) -> None:
        self._check_written(warp, offsets, "overwritten")
        for reader, counts in self._reads_in_flight.items():
            if np.count_nonzero(busy := counts[offsets]):
                byte = offsets[busy > 0][0]
                raise EmulationError(f"shared byte {byte} is overwritten before its {reader} was awaited")
        for conflict in self._log.unordered_reads(offsets, warp.clock):
            unwritten = self._marks[offsets.flat[conflict.position]] == UNWRITTEN
            _report(
                warp, offsets, "overwritten", conflict, "read it uninitialised" if unwritten else "read it"
            )

    def _check_proxy(self, warp: Accessor, offsets: np.ndarray) -> None:
        """Requires a proxy fence by the writer between an ordinary store and this async-proxy access."""
        writers = self._log.writer[offsets]
        for agent in np.flatnonzero(np.bincount(writers.ravel() - NOBODY)[1:]).tolist():
            if (writer := warp.owner_of(agent)) is None:  # A bulk copy uses the async proxy itself.
                continue
            latest = self._log.written_at[offsets][writers == agent].max()
            if not any(latest <= fence <= warp.clock[agent] for fence in writer.proxy_fences):
                raise EmulationError(f"{writer} wrote this shared memory with no fence.proxy.async after")

    def _fetch(self, warp: Accessor, offsets: np.ndarray) -> Data:
        self._check_written(warp, offsets, "read")
        data = Data.marked(self._data[offsets], self._marks[offsets])
        return warp.trace(data, lambda first: f"shared byte {offsets.flat[first]}")

    def _put(self, offsets: np.ndarray, data: Data) -> None:
        self._data[offsets], self._marks[offsets] = data.bytes, 0 if data.marks is None else data.marks

    def read(self, warp: Accessor, offsets: np.ndarray) -> Data:
        data = self._fetch(warp, offsets)
        self._log.note_read(offsets, warp.agent, warp.time)
        return data

    def write(self, warp: Accessor, offsets: np.ndarray, data: Data) -> None:
        self._check_writable(warp, offsets)
        self._put(offsets, data)
        self._log.note_write(offsets, warp.agent, warp.time)

    def update(self, offsets: np.ndarray, data: Data) -> None:
        """Writes the result of an atomic, after its `read`. The write does not race with other atomics."""
        self._put(offsets, data)

    def read_as(self, warp: Accessor, offsets: np.ndarray, agent: int, time: int) -> Data:
        """Reads through the async proxy. A warp may overwrite the bytes once it sees `agent` reach `time`."""
        data = self._fetch(warp, offsets)
        self._check_proxy(warp, offsets)
        self._log.note_read(offsets, agent, time)
        return data

    def begin_async_read(self, warp: Accessor, offsets: np.ndarray, reader: str) -> Data:
        """Starts a read through the async proxy, for an operation that the warp itself will await."""
        data = self._fetch(warp, offsets)
        self._check_proxy(warp, offsets)
        if reader not in self._reads_in_flight:
            self._reads_in_flight[reader] = np.zeros(len(self._data), np.int32)
        self._reads_in_flight[reader][offsets] += 1
        return data

    def end_async_read(self, warp: Accessor, offsets: np.ndarray, reader: str) -> None:
        self._reads_in_flight[reader][offsets] -= 1
        self._log.note_read(offsets, warp.agent, warp.time)

    def begin_async_write(self, warp: Accessor, offsets: np.ndarray, data: Data, agent: int) -> None:
        """Starts a copy into this memory. `agent` is a bulk copy's mbarrier, or a `cp.async`'s warp."""
        self._check_writable(warp, offsets)
        if agent != warp.agent:
            self._check_proxy(warp, offsets)
        self._put(offsets, data)
        self._log.note_write(offsets, agent, IN_FLIGHT)

    def end_async_write(self, offsets: np.ndarray, time: int) -> None:
        """Ends a copy. Its bytes become visible to the warps that see its agent reach `time`."""
        self._log.written_at[offsets] = time
