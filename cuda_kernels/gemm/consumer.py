"""The role of a warp with sums in a persistent kernel: it takes the block's tiles in turn."""

from typing import Any, NamedTuple

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, job_finder
from nvfp4.cuda_kernels.epilogue.store import column_finder, tail_filler
from nvfp4.cuda_kernels.epilogue.store_nvfp4 import scale_writer
from nvfp4.cuda_kernels.epilogue.tile import cluster_finisher
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring, Slot
from nvfp4.cuda_kernels.ptx import mma, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, u32


class Place(NamedTuple):
    """Where a warp's sums begin in a tile."""

    token: int
    panel: int
    strip: int


class Stage(NamedTuple):
    """Shared addresses in one stage: of x, and of this warp's panel."""

    x: int
    panel: int
    strip: int


def synchronous_loop(tile: Tile, multiply_stage: DeviceFunction) -> DeviceFunction:
    """The main loop, where `sums = multiply_stage(sums, stage, lane)` has finished with what it reads.

    A warp that is not `busy` only keeps the ring turning.
    """
    stage_k, x_bytes, weight_bytes = tile.stage_k, tile.x_bytes, tile.weight_bytes
    zeros = mma.zeros(tile.acc_registers)

    @device
    def multiply_tile(
        share: WorkRange, ring: Ring, slot: Slot, first: Stage, lane: int, busy: bool = True
    ) -> tuple[Accumulators, Slot]:
        sums, k = zeros(), share.k_begin
        while True:
            x, panel = u32(first.x + slot.stage * x_bytes), u32(first.panel + slot.stage * weight_bytes)
            pipeline.wait_full(ring, slot)
            if busy:
                sums = multiply_stage(sums, Stage(x, panel, first.strip), lane)
            threads.warp_sync()  # one lane arrives for all
            pipeline.release(pipeline.hold(ring, slot, lane == 0))
            slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            if k >= share.k_end:
                return sums, slot

    return multiply_tile


def _tile_taker(spec: Gemm, multiply_tile: DeviceFunction) -> DeviceFunction:
    """`slot = f(args, share, ring, slot, place, source, the tile's index)`."""
    find_job, finish, write_scales = job_finder(spec), cluster_finisher(spec), scale_writer(spec)
    find_columns = column_finder(spec.epilogue, spec.tile.strips, spec.grouped)
    warp_tokens = spec.tile.warp_tokens

    @device
    def take(
        args: GemmArguments, share: WorkRange, ring: Ring, slot: Slot, place: Place, source: Any, index: int
    ) -> Slot:
        lane = u32(threads.thread_index() & 31)
        sums, slot = multiply_tile(share, ring, slot, source, lane)
        job = find_job(args, index)  # only now, since the main loop has no register to spare
        token = u32(job.token + place.token)
        columns = find_columns(args, job, token, job.panel + place.panel, place.strip, lane)
        finish(args, columns, sums, min(i32(job.token_end - token), i32(warp_tokens)))
        write_scales(args, job)
        return slot

    @device
    def take_even(
        args: GemmArguments, share: WorkRange, ring: Ring, slot: Slot, place: Place, source: Any, index: int
    ) -> Slot:
        """A warp that gets no panel multiplies nothing, and finishes one beyond the last."""
        lane, job = u32(threads.thread_index() & 31), find_job(args, index)
        busy = place.panel < job.panels
        panel = u32(job.panel + place.panel if busy else args.expert_slabs)
        columns = find_columns(args, job, job.token, panel, place.strip, lane)
        sums, slot = multiply_tile(share, ring, slot, source, lane, busy)
        finish(args, columns, sums, i32(job.token_end - job.token))
        return slot

    return take_even if spec.tile.even_rows else take


def tile_walker(spec: Gemm, multiply_tile: DeviceFunction) -> DeviceFunction:
    """`f(args, share, ring, place, source)`.

    `sums, slot = multiply_tile(share, ring, slot, source, lane)` is the architecture's own part.
    """
    take_tile, fill_tail = _tile_taker(spec, multiply_tile), tail_filler(spec, spec.tile.consumer_threads)

    @device
    def walk(args: GemmArguments, share: WorkRange, ring: Ring, place: Place, source: Any) -> None:
        slot, index = pipeline.first_slot(), share.first
        threads.wait_for_previous_kernel()
        fill_tail(args)
        while index < share.end:
            slot, index = take_tile(args, share, ring, slot, place, source, index), u32(index + share.stride)

    return walk
