"""The sm_120 kernel. It is persistent: three warps bring the weights and x, and the rest consume.

Codes go from shared memory to a block-scaled `mma.sync` undecoded, and scales go in registers. A warp
takes one panel and all the tokens, so it ends with gate and up for the same outputs. The instructions
for FP8 and plain FP4 take a byte for each code, and weights are spread for them in registers.
"""

from nvfp4.cuda_kernels.common.tile_scheduler import make_find_work_range
from nvfp4.cuda_kernels.gemm.consumer import NextAccumulators, Place, make_consume
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_CODE_BYTES, PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import MATRIX_BYTES, ROW_CODE_BYTES, ROW_SCALE_BYTES
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm
from nvfp4.cuda_kernels.host.tiles.sm120 import Sm120Tile
from nvfp4.cuda_kernels.mainloop import load_tma, pipeline
from nvfp4.cuda_kernels.mainloop.load_in_place import LANDING_ARRIVALS, make_x_roles, swizzled
from nvfp4.cuda_kernels.mainloop.pipeline import Stage
from nvfp4.cuda_kernels.mainloop.synchronous import MultiplyStage, make_synchronous_loop
from nvfp4.cuda_kernels.numerics.minifloats import even_containers, odd_containers
from nvfp4.cuda_kernels.ptx import memory, mma, threads
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, static_map, u32

Fragments = tuple[tuple[int, ...], ...]  # the A registers of each strip


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm120Tile)
    load_weights, (load_x, check_x) = load_tma.make_load_weights(spec), make_x_roles(spec, tile)
    consume = make_consume(spec, _make_main_loop(spec, tile))
    is_producer_lane = load_tma.make_is_producer_lane(spec)
    find_work_range = make_find_work_range(spec)
    give_registers, take_registers = threads.register_exchange(*tile.register_split)
    stages, x_ring_bytes, ring_bytes = tile.stages, tile.stages * tile.x_bytes, tile.ring_bytes
    consumer_warps, panel_bytes = tile.panels, spec.panel_bytes

    def kernel(arguments: BlockScaledArguments) -> None:
        x = memory.shared_base()
        weights = u32(x + x_ring_bytes)
        ring = pipeline.open_ring(x + ring_bytes, stages, 2, consumer_warps)
        landed = pipeline.open_ring(pipeline.after(ring), stages, LANDING_ARRIVALS, 1)
        threads.cta_sync()
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        if warp < consumer_warps:
            take_registers()
            first_stage = Stage(x, u32(weights + warp * panel_bytes), u32(0))
            consume(
                arguments.gemm,
                find_work_range(arguments.gemm),
                ring,
                Place(u32(0), warp, u32(0)),
                first_stage,
            )
        else:
            give_registers()
            work_range = find_work_range(arguments.gemm)
            if warp == consumer_warps and is_producer_lane():
                load_weights(arguments, work_range, ring, weights)
            elif warp == consumer_warps + 1:
                memory.prefetch_tensor_map(arguments.x_map)
                threads.follow_previous_kernel()
                load_x(arguments, work_range, ring, landed, x)
            elif warp == consumer_warps + 2:
                check_x(arguments, work_range, ring, landed, x)

    return kernel


def _make_main_loop(spec: Gemm, tile: Sm120Tile) -> NextAccumulators:
    multiply_chunks = _make_multiply_chunks(spec, tile)

    @device
    def multiply_stage(acc: Accumulators, stage: Stage, lane: int) -> Accumulators:
        acc = multiply_chunks(acc, stage, lane)
        threads.proxy_fence()  # Without it, the stage may be released while reads are still under way.
        return acc

    return make_synchronous_loop(tile, multiply_stage)


def _make_multiply_chunks(spec: Gemm, tile: Sm120Tile) -> MultiplyStage:
    """Builds a stage's reads and MMAs. Each read is of 32 neighbouring words or rows, so none conflict."""
    code_bytes, scale_bytes, x_scales = tile.x_code_bytes, tile.x_scale_bytes, tile.chunks * tile.x_code_bytes
    chunk_bytes, row_bytes = spec.layout.chunk_bytes, spec.layout.scale_bytes
    in_place, token_bytes = spec.x_in_place, (tile.chunks if spec.x_in_place else 1) * ROW_CODE_BYTES
    multiply = _make_multiply_fragments(spec, tile, token_bytes)
    load_row_scales = memory.load_shared_word if row_bytes == 4 else memory.load_shared_half

    @device
    def load_scale_word(i: int, address: int) -> int:
        return memory.load_shared_word(address + i * PANEL_ROWS * ROW_SCALE_BYTES) if row_bytes else u32(0)

    load_x_scales = static_map(tile.x_scale_rows // PANEL_ROWS, load_scale_word)

    @device
    def load_strip(strip: int, slab: int, lane: int) -> tuple[int, ...]:
        # A fragment takes both halves of its first 32 k first, so the middle two matrices change places.
        matrix = 4 * strip + (lane >> 4) + 2 * ((lane >> 3) & 1)
        return mma.load_matrices(slab + matrix * MATRIX_BYTES + 16 * (lane & 7))

    load_strips = static_map(tile.strips, load_strip)

    @device
    def x_offset(chunk: int, lane: int) -> int:
        if not in_place:
            return u32(chunk * code_bytes + 16 * lane)
        token, piece = (lane & 7) + 8 * (lane >> 4), 2 * chunk + ((lane >> 3) & 1)
        return swizzled(token * token_bytes + 16 * piece, token_bytes)

    @device
    def multiply_chunk(i: int, acc: Accumulators, stage: Stage, lane: int) -> Accumulators:
        slab = stage.panel + i * chunk_bytes
        return multiply(
            acc,
            load_strips(slab, lane),
            stage.x + x_offset(i, lane),
            load_row_scales(slab + CHUNK_CODE_BYTES + row_bytes * lane) if row_bytes else u32(0),
            load_x_scales(stage.x + x_scales + i * scale_bytes + 4 * lane),
        )

    return static_fold(tile.chunks, multiply_chunk)


def _make_multiply_fragments(spec: Gemm, tile: Sm120Tile, token_bytes: int) -> DeviceFunction:
    """Builds a function that multiplies one chunk, and takes the arguments of `in_two_steps` below."""
    first, second = (
        mma.multiply_block_scaled(spec.mma_kind, spec.x_dtype, tile.tokens, token_bytes, step)
        for step in (0, 1)
    )
    spread = static_map(tile.strips, _spread)
    step_bytes = tile.tokens * ROW_CODE_BYTES

    @device
    def in_two_steps(
        acc: Accumulators, packed: Fragments, x: int, weight_scales: int, x_scales: tuple[int, ...]
    ) -> Accumulators:
        acc = first(acc, spread(packed, 0), x, weight_scales, x_scales)
        return second(acc, spread(packed, 1), x + step_bytes, weight_scales, x_scales)

    return in_two_steps if tile.wide else first


@device
def _spread(strip: int, packed: Fragments, step: int) -> tuple[int, ...]:
    """Gives each code of 32 k a byte of its own. The even k come first, as they do in x."""
    upper, lower = packed[strip][2 * step], packed[strip][2 * step + 1]
    return even_containers(upper), even_containers(lower), odd_containers(upper), odd_containers(lower)
