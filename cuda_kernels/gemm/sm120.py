"""The sm_120 kernel: persistent, with one warp loading weights, one loading x, and the rest multiplying.

Codes go from shared memory to a block-scaled `mma.sync` undecoded, and scales go in registers. A warp
takes one panel and all the tokens, so it ends with gate and up for the same outputs. The instructions
for FP8 and plain FP4 take a byte for each code, and weights are spread for them in registers.
"""

from nvfp4.cuda_kernels.common.tile_scheduler import share_finder
from nvfp4.cuda_kernels.gemm.consumer import Place, Stage, synchronous_loop, tile_walker
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_CODE_BYTES, PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import MATRIX_BYTES, ROW_CODE_BYTES, ROW_SCALE_BYTES
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles.sm120 import Sm120Tile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.load_tma import loading_lanes, slab_token_loader, weight_loader
from nvfp4.cuda_kernels.numerics.minifloats import even_containers, odd_containers
from nvfp4.cuda_kernels.ptx import memory, mma, threads
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, static_map, u32

Fragments = tuple[tuple[int, ...], ...]  # for each strip


@device
def _spread(strip: int, packed: Fragments, step: int) -> tuple[int, ...]:
    """32 k, the even ones first, as x has them."""
    upper, lower = packed[strip][2 * step], packed[strip][2 * step + 1]
    return even_containers(upper), even_containers(lower), odd_containers(upper), odd_containers(lower)


def chunk_multiplier(spec: Gemm, tile: Sm120Tile) -> DeviceFunction:
    """`sums = f(sums, packed fragments, this lane's address in x, weight scales, x scales)`."""
    first, second = (
        mma.multiply_block_scaled(spec.kind, spec.x_dtype, tile.tokens, ROW_CODE_BYTES, step)
        for step in (0, 1)
    )
    spread, step_bytes = static_map(tile.strips, _spread), tile.tokens * ROW_CODE_BYTES

    @device
    def in_two_steps(
        sums: Accumulators, packed: Fragments, x: int, of_weights: int, of_x: tuple[int, ...]
    ) -> Accumulators:
        sums = first(sums, spread(packed, 0), x, of_weights, of_x)
        return second(sums, spread(packed, 1), x + step_bytes, of_weights, of_x)

    return in_two_steps if tile.wide else first


def stage_multiplier(spec: Gemm, tile: Sm120Tile) -> DeviceFunction:
    """`sums = f(sums, stage, lane)`. Every read is of 32 neighbouring words or rows, so no banks conflict."""
    code_bytes, scale_bytes, x_scales = tile.x_code_bytes, tile.x_scale_bytes, tile.chunks * tile.x_code_bytes
    multiply = chunk_multiplier(spec, tile)
    chunk_bytes = spec.layout.chunk_bytes
    row_bytes = spec.layout.scale_bytes
    load_row_scales = memory.load_shared_word if row_bytes == 4 else memory.load_shared_half

    @device
    def load_scale_word(i: int, address: int) -> int:
        return memory.load_shared_word(address + i * PANEL_ROWS * ROW_SCALE_BYTES) if row_bytes else u32(0)

    load_x_scales = static_map(tile.x_scale_rows // PANEL_ROWS, load_scale_word)

    @device
    def load_strip(strip: int, slab: int, lane: int) -> tuple[int, ...]:
        """A fragment takes both halves of its first 32 k first, so the middle two matrices change places."""
        matrix = 4 * strip + (lane >> 4) + 2 * ((lane >> 3) & 1)
        return mma.load_matrices(slab + matrix * MATRIX_BYTES + 16 * (lane & 7))

    load_strips = static_map(tile.strips, load_strip)

    @device
    def multiply_chunk(i: int, sums: Accumulators, stage: Stage, lane: int) -> Accumulators:
        slab = stage.panel + i * chunk_bytes
        return multiply(
            sums,
            load_strips(slab, lane),
            stage.x + i * code_bytes + 16 * lane,
            load_row_scales(slab + CHUNK_CODE_BYTES + row_bytes * lane) if row_bytes else u32(0),
            load_x_scales(stage.x + x_scales + i * scale_bytes + 4 * lane),
        )

    return static_fold(tile.chunks, multiply_chunk)


@same_for_any_epilogue
def tile_multiplier(spec: Gemm, tile: Sm120Tile) -> DeviceFunction:
    multiply = stage_multiplier(spec, tile)

    @device
    def multiply_stage(sums: Accumulators, stage: Stage, lane: int) -> Accumulators:
        sums = multiply(sums, stage, lane)
        threads.proxy_fence()  # or the stage may be released while reads are still under way
        return sums

    return synchronous_loop(tile, multiply_stage)


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm120Tile)
    load_weights, load_tokens = weight_loader(spec), slab_token_loader(spec, tile)
    multiply = tile_walker(spec, tile_multiplier(spec, tile))
    find_share, loads = share_finder(spec), loading_lanes(spec)
    give_registers, take_registers = threads.register_exchange(*tile.register_split)
    stages, x_ring_bytes, ring_bytes = tile.stages, tile.stages * tile.x_bytes, tile.ring_bytes
    loaders, multipliers, panel_bytes = tile.producer_warps, tile.panels, spec.panel_bytes

    def kernel(arguments: BlockScaledArguments) -> None:
        x = memory.shared_base()
        weights = u32(x + x_ring_bytes)
        ring = pipeline.open_ring(x + ring_bytes, stages, loaders, multipliers)
        threads.cta_sync()
        share = find_share(arguments.gemm)
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        if warp < multipliers:
            take_registers()
            first = Stage(x, u32(weights + warp * panel_bytes), u32(0))
            multiply(arguments.gemm, share, ring, Place(u32(0), warp, u32(0)), first)
        else:
            give_registers()
            if warp == multipliers and loads():
                load_weights(arguments, share, ring, weights)
            elif warp == multipliers + 1 and loads():
                threads.follow_previous_kernel()
                load_tokens(arguments, share, ring, x)

    return kernel
