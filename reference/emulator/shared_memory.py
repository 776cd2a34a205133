"""A CTA's shared memory, which checks bounds, ordering and proxies on every access."""

import numpy as np

from nvfp4.reference.emulator.data import GARBAGE, UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.ordering import IN_FLIGHT, NOBODY, AccessLog, Accessor, Conflict
from nvfp4.reference.emulator.targets import WGMMA


class SharedMemory:
    """Callers address it by byte offsets, which must not be negative."""

    def __init__(self, nbytes: int) -> None:
        self._data, self._marks = np.full(nbytes, GARBAGE, np.uint8), np.full(nbytes, UNWRITTEN, np.int32)
        self._log = AccessLog((nbytes,))
        self._storing: np.ndarray | None = None  # how many bulk stores are reading each byte

    def _describe(self, warp: Accessor, offsets: np.ndarray, verb: str, conflict: Conflict) -> str:
        owner, byte = warp.owner_of(conflict.agent), offsets.flat[conflict.position]
        if owner is None or conflict.time == IN_FLIGHT:
            cause = "before its copy was awaited"
        elif conflict.agent != owner.agent and WGMMA(warp.target):
            cause = "before its wgmma was awaited"
        elif conflict.agent != owner.agent:
            cause = f"before the tcgen05 operation of {owner} that reads it was awaited"
        elif conflict.wrote:
            cause = f"with no barrier since {owner} wrote it"
        else:
            state = " uninitialised" if self._marks[byte] == UNWRITTEN else ""
            cause = f"with no barrier since {owner} read it{state}"
        return f"shared byte {byte} is {verb} {cause}"

    def _unordered_write(self, offsets: np.ndarray, clock: np.ndarray) -> Conflict | None:
        try:
            return self._log.unordered_write(offsets, clock)
        except IndexError:
            span = f"{offsets.min()} to {offsets.max()}"
            raise EmulationError(
                f"out of bounds: bytes {span} of {len(self._data)} in shared memory"
            ) from None

    def _check_writable(self, warp: Accessor, offsets: np.ndarray, stored: Data | None = None) -> None:
        """Checks a write. `stored` is given for an ordinary store, which may repeat another warp's."""
        if conflict := self._unordered_write(offsets, warp.clock):
            problem = self._describe(warp, offsets, "overwritten", conflict)
            if stored is None or conflict.time == IN_FLIGHT or warp.owner_of(conflict.agent) is None:
                raise EmulationError(problem)
            if self._log.unordered_write(offsets[self._data[offsets] != stored.bytes], warp.clock):
                raise EmulationError(problem)
            warp.breach(f"{problem}, though with the same value")
        if self._storing is not None and np.count_nonzero(busy := self._storing[offsets]):
            byte = offsets[busy > 0][0]
            raise EmulationError(f"shared byte {byte} is overwritten before its bulk store was awaited")
        if conflict := self._log.unordered_read(offsets, warp.clock):
            raise EmulationError(self._describe(warp, offsets, "overwritten", conflict))

    def _check_proxy(self, warp: Accessor, offsets: np.ndarray) -> None:
        """Requires a proxy fence by the writer between an ordinary store and this async-proxy access."""
        writers = self._log.writer[offsets]
        for agent in np.flatnonzero(np.bincount(writers.ravel() - NOBODY)[1:]).tolist():
            if (writer := warp.owner_of(agent)) is None:  # A bulk copy uses the async proxy itself.
                continue
            latest = self._log.written_at[offsets][writers == agent].max()
            if not any(latest <= fence <= warp.clock[agent] for fence in writer.proxy_fences):
                warp.breach(f"{writer} wrote this shared memory with no fence.proxy.async after")

    def _fetch(self, warp: Accessor, offsets: np.ndarray) -> Data:
        if conflict := self._unordered_write(offsets, warp.clock):
            problem, owner = self._describe(warp, offsets, "read", conflict), warp.owner_of(conflict.agent)
            # A card keeps the accesses of one SM to its own shared memory in order, even with no fence.
            local = owner is not None and owner.cta is warp.cta and warp.cta.shared is self
            if not local or self._unordered_write(offsets, warp.in_practice()):
                raise EmulationError(problem)
            warp.breach(f"{problem}, but for a relaxed one with no fence")
        data = Data.marked(self._data[offsets], self._marks[offsets])
        return warp.trace(data, lambda first: f"shared byte {offsets.flat[first]}")

    def _put(self, offsets: np.ndarray, data: Data) -> None:
        self._data[offsets], self._marks[offsets] = data.bytes, 0 if data.marks is None else data.marks

    def read(self, warp: Accessor, offsets: np.ndarray) -> Data:
        data = self._fetch(warp, offsets)
        self._log.note_read(offsets, warp.agent, warp.time)
        return data

    def use_mbarrier(self, warp: Accessor, offset: int) -> None:
        """Checks that an mbarrier was initialised earlier. On a card, a relaxed barrier ensures that."""
        offsets = np.arange(offset, offset + 8)
        if conflict := self._unordered_write(offsets, warp.clock):
            problem = self._describe(warp, offsets, "read", conflict)
            if self._log.unordered_write(offsets, warp.in_practice()):
                raise EmulationError(problem)
            warp.breach(
                f"{problem}, but for a relaxed one with no fence after this mbarrier's initialisation"
            )
        self._log.note_read(offsets, warp.agent, warp.time)

    def write(self, warp: Accessor, offsets: np.ndarray, data: Data) -> None:
        self._check_writable(warp, offsets, data)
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

    def begin_async_read(self, warp: Accessor, offsets: np.ndarray) -> Data:
        """Starts the read of a bulk store, which the warp itself will await."""
        data = self._fetch(warp, offsets)
        self._check_proxy(warp, offsets)
        if self._storing is None:
            self._storing = np.zeros(len(self._data), np.int32)
        self._storing[offsets] += 1
        return data

    def end_async_read(self, warp: Accessor, offsets: np.ndarray) -> None:
        assert self._storing is not None
        self._storing[offsets] -= 1
        self._log.note_read(offsets, warp.agent, warp.time)

    def begin_async_write(self, warp: Accessor, offsets: np.ndarray, data: Data, agent: int) -> None:
        """Starts a copy into this memory. `agent` is a bulk copy's mbarrier, or a `cp.async`'s warp."""
        self._check_writable(warp, offsets)
        if agent != warp.agent:
            self._check_proxy(warp, offsets)
        self._put(offsets, data)
        self._log.note_write(offsets, agent, IN_FLIGHT)

    def hand_over(self, offsets: np.ndarray, agent: int, time: int) -> None:
        """Ends a `cp.async`, whose bytes become visible to the warps that see an mbarrier reach `time`."""
        self._log.note_write(offsets, agent, time)

    def end_async_write(self, offsets: np.ndarray, time: int) -> None:
        """Ends a copy. Its bytes become visible to the warps that see its agent reach `time`."""
        self._log.written_at[offsets] = time
