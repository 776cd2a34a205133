"""The tcgen05 kernel for 16-bit x. It is persistent, and has warps that decode weights into tensor memory.

Three rings join its roles: packed weights and x in shared memory, decoded weights in tensor memory, and
accumulators. The tensor core takes the decoded weights as its A operand, and x straight from the first ring.
"""

from collections.abc import Callable

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, make_find_work_range
from nvfp4.cuda_kernels.common.weight_offsets import make_find_offsets
from nvfp4.cuda_kernels.gemm.tensor_memory import (
    SLAB_PANELS,
    Cta,
    make_hand_over,
    make_open_cta,
    make_run_epilogue,
)
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K, PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import LONG_ROW_BYTES
from nvfp4.cuda_kernels.host.specs import Gemm, Sm100F16Arguments
from nvfp4.cuda_kernels.host.tiles.sm100 import DECODED_CHUNK_COLUMNS, Sm100F16Tile
from nvfp4.cuda_kernels.mainloop import decode_cvt, load_tma, pipeline
from nvfp4.cuda_kernels.mainloop.load_in_place import swizzled
from nvfp4.cuda_kernels.ptx import memory, tcgen05, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance, both_high, both_low
from nvfp4.cuda_kernels.ptx.tcgen05 import DESCRIPTOR_ADDRESS, DESCRIPTOR_UNIT
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32

_STEP_K = 16  # what one instruction multiplies
_STEPS = CHUNK_K // _STEP_K
_PIECE_K = 32  # what one load of 16 bytes holds


def build(spec: Gemm, target: str) -> DeviceFunction:
    spec, tile = decode_cvt.with_decoder(spec, target), spec.tile
    assert isinstance(tile, Sm100F16Tile)
    open_cta = make_open_cta(tile, relays=False, preparers=tile.ctas * tile.decoder_warps)
    load_weights, load_x = load_tma.make_load_weights(spec), load_tma.make_load_float_x(spec)
    decode_weights, issue_products = _make_decode_weights(spec, tile), _make_issue_products(spec, tile)
    run_epilogue = make_run_epilogue(spec, tile)
    is_producer_lane = load_tma.make_is_producer_lane(spec)
    find_work_range = make_find_work_range(spec)
    give_registers, take_registers = threads.register_exchange(*tile.register_split)
    first_decoder, ctas = tile.consumer_threads // 32, tile.ctas
    first_producer = first_decoder + tile.decoder_warps

    def kernel(arguments: Sm100F16Arguments) -> None:
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        cta = open_cta(warp)
        if warp < first_decoder:
            take_registers()
            run_epilogue(arguments.gemm, find_work_range(arguments.gemm), cta, warp)
        else:
            give_registers()
            work_range = find_work_range(arguments.gemm)
            if warp < first_producer:
                decode_weights(work_range, cta, u32(warp - first_decoder))
            elif warp == first_producer and is_producer_lane():
                load_weights(arguments, work_range, cta.operands, cta.weights)
            elif warp == first_producer + 1 and is_producer_lane():
                memory.prefetch_tensor_map(arguments.x_map)
                threads.follow_previous_kernel()
                load_x(arguments, work_range, cta.operands, cta.x)
            elif warp == first_producer + 2 and threads.cta_index() % ctas == 0 and threads.elect_one():
                issue_products(work_range, cta)

    return kernel


def _make_decode_weights(spec: Gemm, tile: Sm100F16Tile) -> Callable[[WorkRange, Cta, int], None]:
    """Builds a decoder warp's role. Each thread has one weight row, and each warpgroup its own chunks.

    A decoder waits for x too, so its arrival also tells a pair's first CTA that the second has its x.
    """
    stage_k, weight_bytes = tile.stage_k, tile.weight_bytes
    first_column, stage_columns = tile.acc_stages * tile.tokens, tile.chunks * DECODED_CHUNK_COLUMNS
    own_chunks = tile.chunks * SLAB_PANELS // tile.decoder_warps
    decode_chunks = static_map(own_chunks, _make_decode_chunk(spec))
    hand_over = make_hand_over(tile.ctas)

    @device
    def decode_weights(work_range: WorkRange, cta: Cta, decoder: int) -> None:
        first_row, first_chunk = decoder % SLAB_PANELS * PANEL_ROWS, u32(decoder // SLAB_PANELS * own_chunks)
        row, tensor = u32(first_row + (threads.thread_index() & 31)), cta.tensor + first_row * tcgen05.LANE
        slot, decoded, index = pipeline.first_slot(), pipeline.first_slot(), work_range.first
        while index < work_range.end:
            k = work_range.k_begin
            while k < work_range.k_end:
                pipeline.wait_full(cta.operands, slot)
                pipeline.wait_empty(cta.prepared, decoded)
                tcgen05.fence_after_sync()
                to = u32(tensor + first_column + decoded.stage * stage_columns)
                decode_chunks(first_chunk, row, u32(cta.weights + slot.stage * weight_bytes), to)
                tcgen05.wait_for_stores()
                hand_over(pipeline.full_barrier(cta.prepared, decoded))
                slot, decoded = (
                    pipeline.next_slot(cta.operands, slot),
                    pipeline.next_slot(cta.prepared, decoded),
                )
                k = advance(k, stage_k)
            index = u32(index + work_range.stride)

    return decode_weights


def _make_decode_chunk(spec: Gemm) -> DeviceFunction:
    """Builds `f(i, first chunk, row, stage, to)`, which writes 64 k of a row to tensor memory."""
    form, chunks, long_rows = spec.layout.form, spec.tile.chunks, spec.layout.long_rows
    code_offset, scale_offset = make_find_offsets(spec.layout)
    convert_codes = decode_cvt.make_convert_codes(form, spec.x_dtype, spec.decoder, 4)
    convert_scales = decode_cvt.make_convert_scales(form, spec.x_dtype, spec.decoder)
    apply_scales = decode_cvt.make_apply_scales(form, spec.x_dtype)
    scaled, block = form.scale is not None, form.k_unit
    store_step = tcgen05.store_row(_STEP_K // 2)  # Wider stores would need more registers than a decoder has.

    @device
    def decode_word(i: int, piece: int, words: tuple[int, ...], scales: int) -> tuple[int, ...]:
        which = (_PIECE_K * piece + 8 * i) // block
        pair = convert_scales(scales >> which // 2 * 16)
        own = both_high(pair) if which % 2 else both_low(pair)
        a, b, c, d = convert_codes(words[i])
        return apply_scales(a, own), apply_scales(b, own), apply_scales(c, own), apply_scales(d, own)

    @device
    def load_piece(piece: int, chunk: int, row: int, stage: int) -> tuple[int, ...]:
        offset = u32(code_offset(chunk, row, piece))
        return memory.load_shared_4(stage + (swizzled(offset, LONG_ROW_BYTES) if long_rows else offset))

    @device
    def decode_piece(piece: int, pieces: tuple[tuple[int, ...], ...], scales: int, to: int) -> None:
        words, first = pieces[piece], to + piece * _PIECE_K // 2
        store_step(first, decode_word(0, piece, words, scales), decode_word(1, piece, words, scales))
        store_step(
            first + _STEP_K // 2, decode_word(2, piece, words, scales), decode_word(3, piece, words, scales)
        )

    load_pieces, decode_pieces = (static_map(CHUNK_K // _PIECE_K, f) for f in (load_piece, decode_piece))

    @device
    def decode_chunk(i: int, first_chunk: int, row: int, stage: int, to: int) -> None:
        chunk = u32(first_chunk + i)
        scales = memory.load_shared_word(stage + u32(scale_offset(chunks, chunk, row))) if scaled else u32(0)
        decode_pieces(load_pieces(chunk, row, stage), scales, u32(to + chunk * DECODED_CHUNK_COLUMNS))

    return decode_chunk


def _make_issue_products(spec: Gemm, tile: Sm100F16Tile) -> Callable[[WorkRange, Cta], None]:
    """Builds the role of the one thread that feeds the tensor core. The core itself signals the barriers."""
    tokens, stage_k, x_bytes, x_chunk_bytes = tile.tokens, tile.stage_k, tile.x_bytes, tile.x_chunk_bytes
    first_column, stage_columns = tile.acc_stages * tokens, tile.chunks * DECODED_CHUNK_COLUMNS
    multiply = tcgen05.multiply_16_bit(spec.x_dtype, tile.rows, tokens, tile.ctas)
    commit = tcgen05.commit(tile.ctas)

    @device
    def start_step(i: int, acc: int, weights: int, x: int, accumulates: bool) -> None:
        x_offset = (i // _STEPS * x_chunk_bytes + i % _STEPS * 2 * _STEP_K) // DESCRIPTOR_UNIT
        multiply(acc, weights + i * _STEP_K // 2, x + x_offset, accumulates or i > 0)

    start_steps = static_map(tile.chunks * _STEPS, start_step)

    @device
    def issue_products(work_range: WorkRange, cta: Cta) -> None:
        slot, decoded, acc_slot = pipeline.first_slot(), pipeline.first_slot(), pipeline.first_slot()
        index = work_range.first
        while index < work_range.end:
            pipeline.wait_empty(cta.accumulators, acc_slot)
            k, acc = work_range.k_begin, u32(cta.tensor + acc_slot.stage * tokens)
            while k < work_range.k_end:
                pipeline.wait_full(cta.prepared, decoded)
                tcgen05.fence_after_sync()
                weights = u32(cta.tensor + first_column + decoded.stage * stage_columns)
                x = u32(((cta.x & DESCRIPTOR_ADDRESS) + slot.stage * x_bytes) // DESCRIPTOR_UNIT)
                start_steps(acc, weights, x, k != work_range.k_begin)
                commit(pipeline.empty_barrier(cta.prepared, decoded))
                commit(pipeline.empty_barrier(cta.operands, slot))
                slot, decoded = (
                    pipeline.next_slot(cta.operands, slot),
                    pipeline.next_slot(cta.prepared, decoded),
                )
                k = advance(k, stage_k)
            commit(pipeline.full_barrier(cta.accumulators, acc_slot))
            newest, acc_slot = acc_slot, pipeline.next_slot(cta.accumulators, acc_slot)
            index = u32(index + work_range.stride)
            if index >= work_range.end:
                pipeline.wait_released(cta.accumulators, newest)  # Nothing may be in flight at the exit.

    return issue_products
