"""Shared memory that finds races by what each warp can know, and not by the luck of one schedule.

An *agent* is a warp or an mbarrier. Each warp has a vector clock: for every agent, the latest time that
synchronisation has ordered before it. An access is legal if the clock covers all that conflict with it.
The lanes of a warp count as one agent.
"""

from typing import TYPE_CHECKING

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError

if TYPE_CHECKING:
    from nvfp4.reference.emulator.machine import Warp

_NOBODY = -1
_IN_FLIGHT = np.iinfo(np.int32).max


class SharedMemory:
    def __init__(self, nbytes: int) -> None:
        self.data = np.zeros(nbytes, np.uint8)
        self._writer = np.full(nbytes, _NOBODY, np.int32)
        self._written_at = np.zeros(nbytes, np.int32)
        self._read_at: dict[Warp, np.ndarray] = {}
        self._reads_in_flight = np.zeros(nbytes, np.int32)

    def _check_written(self, warp: "Warp", offsets: np.ndarray, verb: str) -> np.ndarray:
        """Requires the last writes to be ordered before this warp, and returns their agents."""
        if offsets.min() < 0 or offsets.max() >= len(self.data):
            span = f"{offsets.min()} to {offsets.max()}"
            raise EmulationError(f"out of bounds: bytes {span} of {len(self.data)} in shared memory")
        writers = self._writer[offsets]
        unordered = self._written_at[offsets] > warp.clock[writers]
        if unordered.any():
            writer, warps = writers[unordered][0], warp.block.cluster.warps
            cause = (
                f"with no barrier since {warps[writer]} wrote it"
                if writer < len(warps)
                else "before its copy was awaited"
            )
            raise EmulationError(f"shared byte {offsets[unordered][0]} is {verb} {cause}")
        return writers

    def _check_readable(self, warp: "Warp", offsets: np.ndarray) -> np.ndarray:
        writers = self._check_written(warp, offsets, "read")
        if (writers == _NOBODY).any():
            raise EmulationError(f"shared byte {offsets[writers == _NOBODY][0]} is uninitialised")
        return writers

    def _check_writable(self, warp: "Warp", offsets: np.ndarray) -> None:
        self._check_written(warp, offsets, "overwritten")
        if (busy := self._reads_in_flight[offsets] > 0).any():
            raise EmulationError(
                f"shared byte {offsets[busy][0]} is overwritten before its wgmma was awaited"
            )
        for reader, times in self._read_at.items():
            if (late := times[offsets] > warp.clock[reader.agent]).any():
                raise EmulationError(
                    f"shared byte {offsets[late][0]} is overwritten with no barrier since {reader} read it"
                )

    def _note_read(self, warp: "Warp", offsets: np.ndarray) -> None:
        if warp not in self._read_at:
            self._read_at[warp] = np.zeros(len(self.data), np.int32)
        self._read_at[warp][offsets] = warp.time

    def read(self, warp: "Warp", offsets: np.ndarray) -> np.ndarray:
        self._check_readable(warp, offsets)
        self._note_read(warp, offsets)
        return self.data[offsets]

    def write(self, warp: "Warp", offsets: np.ndarray, values: np.ndarray) -> None:
        self._check_writable(warp, offsets)
        self.data[offsets], self._writer[offsets], self._written_at[offsets] = values, warp.agent, warp.time

    def begin_async_read(self, warp: "Warp", offsets: np.ndarray) -> np.ndarray:
        """Through the async proxy, which sees an ordinary store only after its writer's proxy fence."""
        writers, warps = self._check_readable(warp, offsets), warp.block.cluster.warps
        for agent in np.unique(writers[writers < len(warps)]):
            latest = self._written_at[offsets][writers == agent].max()
            if not any(latest <= fence <= warp.clock[agent] for fence in warps[agent].proxy_fences):
                raise EmulationError(
                    f"{warps[agent]} wrote this shared memory with no fence.proxy.async after"
                )
        self._reads_in_flight[offsets] += 1
        return self.data[offsets]

    def end_async_read(self, warp: "Warp", offsets: np.ndarray) -> None:
        self._reads_in_flight[offsets] -= 1
        self._note_read(warp, offsets)

    def begin_async_write(self, warp: "Warp", offsets: np.ndarray, agent: int) -> None:
        self._check_writable(warp, offsets)
        self._writer[offsets], self._written_at[offsets] = agent, _IN_FLIGHT

    def end_async_write(self, offsets: np.ndarray, values: np.ndarray, time: int) -> None:
        """It becomes visible to those who see the agent reach `time`."""
        self.data[offsets], self._written_at[offsets] = values, time
