"""Block and cluster barriers, and fences."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import Wait, Warp


class Round:
    """One use of a barrier: by `threads` threads, or else by all of `warps` that have not exited."""

    def __init__(self, warps: list[Warp], threads: int | None) -> None:
        self._warps, self.threads = warps, threads
        self._arrived: set[Warp] = set()
        self._clock = np.zeros_like(warps[0].clock)

    def arrive(self, warp: Warp, clock: np.ndarray) -> None:
        self._arrived.add(warp)
        np.maximum(self._clock, clock, out=self._clock)

    def is_over(self) -> bool:
        if self.threads is not None:
            return 32 * len(self._arrived) >= self.threads
        return all(warp in self._arrived or not warp.paths for warp in self._warps)

    def wait(self, warp: Warp, name: str) -> Wait:
        return Wait(name, self.is_over, lambda: warp.acquire(self._clock))


@instruction("bar(rier)?.<op=sync|arrive>", convergent=True)
def block_barrier(warp: Warp, number: Any, count: Any = None, *, op: str) -> Wait | None:
    block, index = warp.block, warp.uniform(number, "u32")
    threads = None if count is None else warp.uniform(count, "u32")
    if index not in block.barriers or block.barriers[index].is_over():
        block.barriers[index] = Round(block.warps, threads)
    if index > 15 or (threads or 0) % 32 or block.barriers[index].threads != threads:
        raise EmulationError(
            f"barrier {index} needs a number below 16, and one count that is a multiple of 32"
        )
    block.barriers[index].arrive(warp, warp.release())
    return block.barriers[index].wait(warp, f"barrier {index}") if op == "sync" else None


@instruction("barrier.cluster.arrive<order=(?:.release|.relaxed)?>(.aligned)?", convergent=True)
def cluster_arrive(warp: Warp, order: str) -> None:
    cluster = warp.block.cluster
    if cluster.barrier is None or cluster.barrier.is_over():
        cluster.barrier = Round(cluster.warps, None)
    cluster.barrier.arrive(warp, warp.fenced_clock if order == ".relaxed" else warp.release())
    warp.cluster_round = cluster.barrier


@instruction("barrier.cluster.wait(.acquire)?(.aligned)?", convergent=True)
def cluster_wait(warp: Warp) -> Wait:
    arrived_at, warp.cluster_round = warp.cluster_round, None
    if arrived_at is None:
        raise EmulationError("the warp waits at the cluster barrier without having arrived")
    return arrived_at.wait(warp, "the cluster barrier")


@instruction("fence.(release.sync_restrict::shared::cta|mbarrier_init.release|acq_rel).cluster")
def release_fence(warp: Warp) -> None:
    warp.fenced_clock = warp.release()


@instruction("fence.proxy.async(.shared::cta)?")
def proxy_fence(warp: Warp) -> None:
    warp.proxy_fences.append(int(warp.release()[warp.agent]))
