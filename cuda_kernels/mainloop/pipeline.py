"""A ring of buffers between producers and consumers.

Each stage has a `full` barrier, which its producers complete, and an `empty` barrier, at which every
consumer arrives when it has finished with the stage.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.host.tiles.base import STAGE_BARRIER_BYTES
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.runtime.numba_glue import device, u32


class Ring(NamedTuple):
    barriers: int  # the shared address of the first stage's barriers
    stages: int


class Slot(NamedTuple):
    """Where a role stands in the ring. The phase flips on each lap."""

    stage: int
    phase: int


class Stage(NamedTuple):
    """What one consumer warp reads of a stage."""

    x: int  # the shared address of the stage's x
    panel: int  # the shared address of the warp's panel
    strip: int  # the warp's first strip in that panel


class Held(NamedTuple):
    """A stage that asynchronous work may still be reading."""

    barrier: int
    arrives: bool  # One lane of a warp arrives for each CTA of the tile, and none if no stage is held yet.


@device
def full_barrier(ring: Ring, slot: Slot) -> int:
    return u32(ring.barriers + STAGE_BARRIER_BYTES * slot.stage)


@device
def empty_barrier(ring: Ring, slot: Slot) -> int:
    return u32(full_barrier(ring, slot) + 8)


@device
def open_ring(barriers: int, stages: int, producers: int, consumers: int) -> Ring:
    """Sets up the barriers. The whole CTA calls it, and must synchronise before it uses the ring."""
    ring, slot = Ring(u32(barriers), u32(stages)), Slot(threads.thread_index(), u32(0))
    if slot.stage < stages:
        threads.mbarrier_init(full_barrier(ring, slot), producers)
        threads.mbarrier_init(empty_barrier(ring, slot), consumers)
        threads.mbarrier_init_fence()
    return ring


@device
def after(ring: Ring) -> int:
    """Returns the shared address that follows a ring's barriers."""
    return u32(ring.barriers + ring.stages * STAGE_BARRIER_BYTES)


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
def wait_empty(ring: Ring, slot: Slot) -> None:
    """Waits until the lap before this slot's has been consumed."""
    threads.mbarrier_wait(empty_barrier(ring, slot), slot.phase ^ 1)


@device
def wait_released(ring: Ring, slot: Slot) -> None:
    """Waits until this slot's own lap has been consumed."""
    threads.mbarrier_wait(empty_barrier(ring, slot), slot.phase)


@device
def expect(ring: Ring, slot: Slot, nbytes: int) -> int:
    """Announces copies of `nbytes` into a free stage, and returns the barrier that they must complete."""
    threads.mbarrier_arrive_expect(full_barrier(ring, slot), nbytes)
    return full_barrier(ring, slot)


@device
def wait_full(ring: Ring, slot: Slot) -> None:
    threads.mbarrier_wait(full_barrier(ring, slot), slot.phase)


@device
def hold(ring: Ring, slot: Slot, arrives: bool) -> Held:
    return Held(empty_barrier(ring, slot), arrives)


@device
def release(held: Held) -> None:
    threads.mbarrier_arrive_if(held.barrier, held.arrives)


@device
def release_in_pair(held: Held) -> None:
    """Releases a stage in both CTAs of a pair, since the producers of both write to it."""
    threads.mbarrier_arrive_in_pair_if(held.barrier, held.arrives)
