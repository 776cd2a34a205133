"""CTA and cluster barriers, and fences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import Wait, Warp
from nvfp4.reference.emulator.targets import since

_SCOPE = "(cta|cluster|gpu|sys)"
_TALLIES: dict[str, Callable[[list[bool]], int]] = {"popc": sum, "and": all, "or": any}


class Round:
    """One use of a barrier. It ends when `threads` threads have arrived or, if None, all living warps."""

    def __init__(self, warps: list[Warp], threads: int | None) -> None:
        self._warps, self.threads = warps, threads
        self._arrived: list[Warp] = []  # As on a card, a warp that arrives twice counts twice.
        self.votes: list[bool] = []
        self.clock = np.zeros_like(warps[0].clock)

    def arrive(self, warp: Warp, clock: np.ndarray) -> None:
        self._arrived.append(warp)
        np.maximum(self.clock, clock, out=self.clock)

    def is_over(self) -> bool:
        if self.threads is not None:
            return 32 * len(self._arrived) >= self.threads
        return all(warp in self._arrived or not warp.paths for warp in self._warps)


def _arrive(warp: Warp, number: Any, count: Any) -> tuple[Round, Wait]:
    cta = warp.cta
    index = warp.uniform(number, "u32")
    threads = None if count is None else warp.uniform(count, "u32")
    if index not in cta.barriers or cta.barriers[index].is_over():
        cta.barriers[index] = Round(cta.warps, threads)
    if index > 15 or (threads or 0) % 32 or cta.barriers[index].threads != threads:
        raise EmulationError(
            f"barrier {index} needs a number below 16, and one count that is a multiple of 32"
        )
    current = cta.barriers[index]
    current.arrive(warp, warp.release())
    return current, Wait(lambda: f"barrier {index}", current.is_over, lambda: warp.acquire(current.clock))


@instruction("bar(rier)?(.cta)?.<op=sync|arrive>(.aligned)?", convergent=True, flow=Flow.OWN)
def cta_barrier(warp: Warp, number: Any, count: Any = None, *, op: str) -> Wait | None:
    _, wait = _arrive(warp, number, count)
    return wait if op == "sync" else None


@instruction("bar(rier)?(.cta)?.red.<op=popc|and|or>(.aligned)?.(u32|pred)", convergent=True, flow=Flow.OWN)
def voting_barrier(warp: Warp, d: Any, number: Any, *operands: Any, op: str) -> Wait:
    """`operands` is the predicate, after the number of threads if that is given."""
    warp.require_defined(operands[-1], "is counted by a barrier")
    current, wait = _arrive(warp, number, operands[0] if len(operands) == 2 else None)
    current.votes += warp.bits(operands[-1], 1)[warp.active].tolist()
    lanes = warp.active

    def then() -> None:
        wait.then()
        warp.active, warp.whole = lanes, False
        warp.set(d, np.full(32, _TALLIES[op](current.votes)))

    return wait._replace(then=then)


@instruction(
    "barrier.cluster.arrive<order=(?:.release|.relaxed)?>(.aligned)?", convergent=True, needs=since(90)
)
def cluster_arrive(warp: Warp, order: str) -> None:
    cluster = warp.cta.cluster
    if warp.cluster_round is not None:
        raise EmulationError("the warp arrives at the cluster barrier twice without waiting")
    if cluster.barrier is None or cluster.barrier.is_over():
        cluster.barrier = Round(cluster.warps, None)
    cluster.barrier.arrive(warp, warp.release(order == ".relaxed"))
    warp.cluster_round = cluster.barrier
    warp.cluster_arrivals += 1


@instruction("barrier.cluster.wait(.acquire)?(.aligned)?", convergent=True, needs=since(90))
def cluster_wait(warp: Warp) -> Wait:
    arrived_at, warp.cluster_round = warp.cluster_round, None
    if arrived_at is None:
        raise EmulationError("the warp waits at the cluster barrier without having arrived")

    def then() -> None:
        warp.acquire(arrived_at.clock)
        warp.cluster_waits += 1

    return Wait(lambda: "the cluster barrier", arrived_at.is_over, then)


@instruction("fence.(release.sync_restrict::shared::cta|mbarrier_init.release).cluster", needs=since(90))
@instruction(f"fence.release.{_SCOPE}", needs=since(90))
def release_fence(warp: Warp) -> None:
    warp.fenced_clock = warp.release()


@instruction(f"fence.acquire.({_SCOPE}|sync_restrict::shared::cluster.cluster)", needs=since(90))
def acquire_fence(warp: Warp) -> None:
    warp.acquire(warp.observed)


@instruction(f"fence(.acq_rel|.sc)?.{_SCOPE}|membar.(cta|gl|sys)")
def full_fence(warp: Warp) -> None:
    acquire_fence(warp)
    release_fence(warp)


@instruction("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster", needs=since(90))
def acquire_proxy_fence(warp: Warp) -> None:
    """Does nothing. The copies that it would order are checked by their mbarrier."""


@instruction("fence.proxy.async<space=(?:.shared::cta|.shared::cluster|.global)?>", needs=since(90))
def proxy_fence(warp: Warp, space: str) -> None:
    if space != ".global":
        warp.proxy_fences.append(int(warp.release()[warp.agent]))
