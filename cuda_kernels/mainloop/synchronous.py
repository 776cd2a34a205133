"""The main loop of a consumer warp whose instructions have finished with a stage when they return."""

from typing import Protocol

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring, Slot, Stage
from nvfp4.cuda_kernels.ptx import mma, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import device, u32


class MultiplyStage(Protocol):
    """Adds one stage's products to the accumulators, and has read all of the stage when it returns."""

    def __call__(self, acc: Accumulators, stage: Stage, lane: int) -> Accumulators: ...


class SynchronousLoop(Protocol):
    """A `NextAccumulators` hook with one more argument. A warp that is not `busy` only turns the ring."""

    def __call__(
        self, work_range: WorkRange, ring: Ring, slot: Slot, source: Stage, lane: int, busy: bool = True
    ) -> tuple[Accumulators, Slot]: ...


def make_synchronous_loop(tile: Tile, multiply_stage: MultiplyStage) -> SynchronousLoop:
    stage_k, x_bytes, weight_bytes = tile.stage_k, tile.x_bytes, tile.weight_bytes
    zeros = mma.zeros(tile.acc_registers)

    @device
    def next_accumulators(
        work_range: WorkRange, ring: Ring, slot: Slot, source: Stage, lane: int, busy: bool = True
    ) -> tuple[Accumulators, Slot]:
        acc, k = zeros(), work_range.k_begin
        while True:
            x, panel = u32(source.x + slot.stage * x_bytes), u32(source.panel + slot.stage * weight_bytes)
            pipeline.wait_full(ring, slot)
            if busy:
                acc = multiply_stage(acc, Stage(x, panel, source.strip), lane)
            threads.warp_sync()  # One lane then arrives for the whole warp.
            pipeline.release(pipeline.hold(ring, slot, lane == 0))
            slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            if k >= work_range.k_end:
                return acc, slot

    return next_accumulators
