"""What the two tcgen05 kernels share: a CTA's set-up, and the warps that finish its accumulators.

Those warps take a whole accumulator into registers and hand it back at once, so they work beside the next
tile's products. Weight rows are the lanes of tensor memory and tokens its columns, so a warp's 32 lanes are
one panel. A warp can reach only the lanes of panel `warp % 4`.
"""

from collections.abc import Callable
from typing import NamedTuple

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange
from nvfp4.cuda_kernels.gemm.consumer import Place, make_consume
from nvfp4.cuda_kernels.host.layouts.panels import PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import TENSOR_SLABS
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments
from nvfp4.cuda_kernels.host.tiles.sm100 import TensorMemoryTile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring, Slot
from nvfp4.cuda_kernels.ptx import memory, tcgen05, threads
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, u32

SLAB_PANELS = TENSOR_SLABS.panels


class Cta(NamedTuple):
    """What a CTA has set up."""

    operands: Ring
    prepared: Ring  # the ring of whatever a kernel does to an operand between its copy and its product
    accumulators: Ring
    x: int  # the shared address of stage 0's x
    weights: int  # the shared address of stage 0's weights
    tensor: int  # the address of its tensor memory


def make_open_cta(tile: TensorMemoryTile, relays: bool, preparers: int) -> Callable[[int], Cta]:
    """Builds the set-up of the rings and of tensor memory, which every thread calls.

    Args:
        relays: whether a pair's second CTA arrives at the first one's full stages.
        preparers: the arrivals that fill a stage of the ring `prepared`.
    """
    paired = tile.ctas == 2
    stages, prepared_stages, acc_stages = tile.stages, tile.prepared_stages, tile.acc_stages
    consumer_warps = tile.ctas * tile.consumer_threads // 32
    x_ring_bytes, ring_bytes = stages * tile.x_bytes, tile.ring_bytes
    allocate = tcgen05.allocate(tile.columns, tile.ctas)

    @device
    def open_cta(warp: int) -> Cta:
        x = memory.shared_base()
        producers = 3 if paired and relays and threads.cta_index() % 2 == 0 else 2
        operands = pipeline.open_ring(x + ring_bytes, stages, producers, 1)
        prepared = pipeline.open_ring(pipeline.after(operands), prepared_stages, preparers, 1)
        accumulators = pipeline.open_ring(pipeline.after(prepared), acc_stages, 1, consumer_warps)
        if paired:
            threads.cluster_sync()  # After this, the other CTA is running and its barriers are ready.
        if warp == 0:
            allocate(pipeline.after(accumulators))
        tcgen05.fence_before_sync()
        threads.cta_sync()
        tcgen05.fence_after_sync()
        tensor = memory.load_shared_word(pipeline.after(accumulators))
        return Cta(operands, prepared, accumulators, x, u32(x + x_ring_bytes), tensor)

    return open_cta


def make_hand_over(ctas: int) -> DeviceFunction:
    """Builds `f(barrier)`, by which a whole warp tells the MMA issuer that it is done with tensor memory."""
    arrive = threads.mbarrier_arrive_at_leader_if if ctas == 2 else threads.mbarrier_arrive_if

    @device
    def hand_over(barrier: int) -> None:
        tcgen05.fence_before_sync()
        threads.warp_sync()  # One lane then arrives for the whole warp.
        arrive(barrier, threads.thread_index() & 31 == 0)

    return hand_over


def make_run_epilogue(
    spec: Gemm, tile: TensorMemoryTile
) -> Callable[[GemmArguments, WorkRange, Cta, int], None]:
    """Builds a consumer warp's role, which ends by freeing the tensor memory."""
    tokens, warp_tokens, ctas, consumer_threads = (
        tile.tokens,
        tile.warp_tokens,
        tile.ctas,
        tile.consumer_threads,
    )
    load_panel, hand_over = tcgen05.load_panel(warp_tokens), make_hand_over(ctas)
    free = tcgen05.free(tile.columns, ctas)

    @device
    def next_accumulators(
        work_range: WorkRange, ring: Ring, slot: Slot, source: int, lane: int
    ) -> tuple[Accumulators, Slot]:
        pipeline.wait_full(ring, slot)
        tcgen05.fence_after_sync()
        acc = load_panel(source + slot.stage * tokens)
        hand_over(pipeline.empty_barrier(ring, slot))
        return acc, pipeline.next_slot(ring, slot)

    consume = make_consume(spec, next_accumulators)

    @device
    def run_epilogue(args: GemmArguments, work_range: WorkRange, cta: Cta, warp: int) -> None:
        panel, token = u32(warp % SLAB_PANELS), u32(warp // SLAB_PANELS * warp_tokens)
        place = Place(token, u32(threads.cta_index() % ctas * SLAB_PANELS + panel), u32(0))
        address = u32(cta.tensor + panel * PANEL_ROWS * tcgen05.LANE + token)
        consume(args, work_range, cta.accumulators, place, address)
        threads.partial_sync(consumer_threads)
        if ctas == 2:
            threads.cluster_sync()  # A pair must free its tensor memory together.
        if warp == 0:
            tcgen05.fence_after_sync()
            free(cta.tensor)

    return run_epilogue
