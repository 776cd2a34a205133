"""The timeline of a consumer warp in a persistent kernel: each tile's main loop, then its epilogue."""

from typing import Any, NamedTuple, Protocol

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, WorkTile, make_find_work_tile, until
from nvfp4.cuda_kernels.epilogue.store import Columns, make_fill_tail, make_find_columns
from nvfp4.cuda_kernels.epilogue.store_nvfp4 import make_write_scales
from nvfp4.cuda_kernels.epilogue.tile import make_finish_in_cluster
from nvfp4.cuda_kernels.epilogue.token_scales import make_scale_tokens
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring, Slot, Stage
from nvfp4.cuda_kernels.mainloop.synchronous import SynchronousLoop
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import device, i32, u32


class Place(NamedTuple):
    """Where a warp's accumulators begin in a tile."""

    token: int
    panel: int
    strip: int


class NextAccumulators(Protocol):
    """The one hook that a family supplies. It returns the next tile's accumulators and the ring's next slot.

    With `wgmma` and `mma.sync` it is the main loop, and `source` is the warp's `Stage` 0. With tcgen05 it
    waits for the tensor core, and `source` is the warp's address in tensor memory.
    """

    def __call__(
        self, work_range: WorkRange, ring: Ring, slot: Slot, source: Any, lane: int
    ) -> tuple[Accumulators, Slot]: ...


class Consume(Protocol):
    """A consumer warp's whole role, which the kernel calls once."""

    def __call__(
        self, args: GemmArguments, work_range: WorkRange, ring: Ring, place: Place, source: Any
    ) -> None: ...


def make_consume(spec: Gemm, next_accumulators: NextAccumulators) -> Consume:
    fill_tail = make_fill_tail(spec, spec.tile.consumer_threads)
    find_work_tile = make_find_work_tile(spec)
    find_columns = make_find_columns(spec.epilogue, spec.quads, spec.grouped, spec.x_in_place)
    finish = make_finish_in_cluster(spec)
    write_scales = make_write_scales(spec)
    scale_tokens, scaled_by_token = make_scale_tokens(spec.tile), spec.tile.compute == "fp8"
    warp_tokens = spec.tile.warp_tokens
    ragged = warp_tokens < spec.tile.tokens and warp_tokens.bit_count() > 1
    # Finding the columns first hides the loads of their scales, but Hopper has no register to spare.
    columns_first = spec.layout.block_scaled

    @device
    def locate(args: GemmArguments, index: int, place: Place, lane: int) -> tuple[WorkTile, Columns]:
        work = find_work_tile(args, index)
        token = u32(work.token + place.token)
        if ragged:  # A warp's last batch would run past its tokens, into those of the next warp.
            work = until(work, u32(token + warp_tokens))
        return work, find_columns(args, work, token, work.panel + place.panel, place.strip, lane)

    @device
    def consume(args: GemmArguments, work_range: WorkRange, ring: Ring, place: Place, source: Any) -> None:
        slot, index = pipeline.first_slot(), work_range.first
        threads.wait_for_previous_kernel()
        fill_tail(args)
        while index < work_range.end:
            lane = u32(threads.thread_index() & 31)
            if columns_first:
                work, columns = locate(args, index, place, lane)
                acc, slot = next_accumulators(work_range, ring, slot, source, lane)
            else:
                acc, slot = next_accumulators(work_range, ring, slot, source, lane)
                work, columns = locate(args, index, place, lane)
            if scaled_by_token:
                acc = scale_tokens(args, acc, work.token, work.token_end, lane)
            finish(
                args, columns, acc, min(i32(work.token_end - u32(work.token + place.token)), i32(warp_tokens))
            )
            write_scales(args, work)
            index = u32(index + work_range.stride)

    return consume


def make_consume_evenly(spec: Gemm, next_accumulators: SynchronousLoop) -> Consume:
    """Builds the role for tiles that divide the panels evenly, in which some warps may get no panel."""
    find_work_tile = make_find_work_tile(spec)
    find_columns = make_find_columns(spec.epilogue, spec.quads, spec.grouped, spec.x_in_place)
    finish = make_finish_in_cluster(spec)

    @device
    def consume(args: GemmArguments, work_range: WorkRange, ring: Ring, place: Place, source: Stage) -> None:
        slot, index = pipeline.first_slot(), work_range.first
        threads.wait_for_previous_kernel()
        while index < work_range.end:
            lane = u32(threads.thread_index() & 31)
            work = find_work_tile(args, index)
            # An idle warp gets a panel past N, so its stores are masked.
            busy = place.panel < work.panels
            panel = u32(work.panel + place.panel if busy else args.expert_slabs)
            columns = find_columns(args, work, work.token, panel, place.strip, lane)
            acc, slot = next_accumulators(work_range, ring, slot, source, lane, busy)
            finish(args, columns, acc, i32(work.token_end - work.token))
            index = u32(index + work_range.stride)

    return consume
