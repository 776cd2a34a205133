"""A ring of shared-memory stages between loaders and multipliers.

Each stage has a `full` barrier, which its copies complete, and an `empty` barrier, at which every
multiplying warp arrives when it has finished with the stage.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.runtime.numba_glue import device, u32


class Ring(NamedTuple):
    barriers: int  # a shared address
    stages: int


class Slot(NamedTuple):
    """Where a role stands in the ring. The phase flips on each lap."""

    stage: int
    phase: int


class Held(NamedTuple):
    """A stage that asynchronous work may still be reading."""

    barrier: int
    arrives: bool  # in one lane of each warp; in none if there is no such stage yet


@device
def _full(ring: Ring, stage: int) -> int:
    return u32(ring.barriers + 16 * stage)


@device
def _empty(ring: Ring, stage: int) -> int:
    return u32(ring.barriers + 16 * stage + 8)


@device
def open_ring(barriers: int, stages: int, loaders: int, multiplier_warps: int) -> Ring:
    """Called by the whole block."""
    ring, stage = Ring(u32(barriers), u32(stages)), threads.thread_index()
    if stage < stages:
        threads.mbarrier_init(_full(ring, stage), loaders)
        threads.mbarrier_init(_empty(ring, stage), multiplier_warps)
        threads.mbarrier_init_fence()
    threads.block_sync()
    return ring


@device
def first_slot() -> Slot:
    return Slot(u32(0), u32(0))


@device
def next_slot(ring: Ring, slot: Slot) -> Slot:
    stage = u32(slot.stage + 1)
    if stage == ring.stages:
        return Slot(u32(0), u32(slot.phase ^ 1))
    return Slot(stage, slot.phase)


@device
def acquire(ring: Ring, slot: Slot, nbytes: int) -> int:
    """Waits until the stage is free, and returns the barrier that copies of `nbytes` must complete."""
    threads.mbarrier_wait(_empty(ring, slot.stage), slot.phase ^ 1)
    threads.mbarrier_arrive_expect(_full(ring, slot.stage), nbytes)
    return _full(ring, slot.stage)


@device
def wait_full(ring: Ring, slot: Slot) -> None:
    threads.mbarrier_wait(_full(ring, slot.stage), slot.phase)


@device
def hold(ring: Ring, slot: Slot, arrives: bool) -> Held:
    return Held(_empty(ring, slot.stage), arrives)


@device
def release(held: Held) -> None:
    threads.mbarrier_arrive_if(held.barrier, held.arrives)
