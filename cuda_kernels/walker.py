"""The role of a warp with sums in a persistent kernel: it takes the block's tiles in turn."""

from typing import Any, NamedTuple

from nvfp4.cuda_kernels import pipeline
from nvfp4.cuda_kernels.epilogue import column_finder, tail_filler
from nvfp4.cuda_kernels.finish import cluster_finisher
from nvfp4.cuda_kernels.microblocks import scale_writer
from nvfp4.cuda_kernels.pipeline import Ring, Slot
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, u32
from nvfp4.cuda_kernels.scheduler import Share, job_finder
from nvfp4.cuda_kernels.specs import Matmul, MatmulArguments


class Place(NamedTuple):
    """Where a warp's sums begin in a tile."""

    token: int
    panel: int
    strip: int


def _tile_taker(spec: Matmul, multiply_tile: DeviceFunction) -> DeviceFunction:
    """`slot = f(args, share, ring, slot, place, source, the tile's index)`."""
    find_job, finish, write_scales = job_finder(spec), cluster_finisher(spec), scale_writer(spec)
    find_columns = column_finder(spec.epilogue, spec.tile.strips, spec.grouped)
    warp_tokens = spec.tile.warp_tokens

    @device
    def take(
        args: MatmulArguments, share: Share, ring: Ring, slot: Slot, place: Place, source: Any, index: int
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
        args: MatmulArguments, share: Share, ring: Ring, slot: Slot, place: Place, source: Any, index: int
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


def tile_walker(spec: Matmul, multiply_tile: DeviceFunction) -> DeviceFunction:
    """`f(args, share, ring, place, source)`.

    `sums, slot = multiply_tile(share, ring, slot, source, lane)` is the architecture's own part.
    """
    take_tile, fill_tail = _tile_taker(spec, multiply_tile), tail_filler(spec, spec.tile.sum_threads)

    @device
    def walk(args: MatmulArguments, share: Share, ring: Ring, place: Place, source: Any) -> None:
        slot, index = pipeline.first_slot(), share.first
        threads.wait_for_previous_kernel()
        fill_tail(args)
        while index < share.end:
            slot, index = take_tile(args, share, ring, slot, place, source, index), u32(index + share.stride)

    return walk
