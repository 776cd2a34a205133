"""Row-major codes and scales to the layouts of `reference.slabs`: weights both ways, and x before each call.

A thread takes 64 k of one row. Eight neighbouring threads take neighbouring rows, and so fill whole matrices.
"""

from nvfp4.cuda_kernels.elementwise import item_index, write_multipliers
from nvfp4.cuda_kernels.groups import find_group
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.repack import source_addresses
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32, u64
from nvfp4.cuda_kernels.scheduler import padded_chunks
from nvfp4.cuda_kernels.specs import Arrange, ArrangeArguments, Repack, RepackArguments
from nvfp4.reference.formats import BLOCK, E4M3_NAN
from nvfp4.reference.panels import CHUNK_K, PANEL_ROWS
from nvfp4.reference.slabs import MATRIX_BYTES, ROW_CODE_BYTES, ROW_SCALE_BYTES

Block = tuple[int, int, int]  # two words of codes, and the scale

_CODE_SIGNS = 0x8888_8888


@device
def code_offset(row: int) -> int:
    """In a slab, of a row's first 32 codes. The others are one matrix further."""
    return u32(2 * MATRIX_BYTES * (row >> 3) + 16 * (row & 7))


@device
def scale_offset(row: int, layout_rows: int) -> int:
    """Of a row's word, among scales that are tiled by `layout_rows`."""
    within, quarter = row % layout_rows, layout_rows // 4
    return u32(ROW_SCALE_BYTES * (row - within + 4 * (within % quarter) + within // quarter))


@device
def _load_block(codes: int, scale: int) -> Block:
    """Padding, whose addresses are 0, is zeros."""
    if codes == 0:
        return u32(0), u32(0), u32(0)
    low, high = memory.load_2(codes)
    return low, high, memory.load_byte(scale)


@device
def _store_codes(address: int, blocks: tuple[Block, ...]) -> None:
    a, b, c, d = blocks
    memory.store_4(address, a[:2], b[:2])
    memory.store_4(address + u64(MATRIX_BYTES), c[:2], d[:2])


@device
def _scale_word(blocks: tuple[Block, ...]) -> int:
    return u32(blocks[0][2] | blocks[1][2] << 8 | blocks[2][2] << 16 | blocks[3][2] << 24)


@device
def _load_weights(i: int, args: RepackArguments, panel: int, k: int) -> Block:
    row = threads.thread_index()
    codes, scale = source_addresses(args, panel, row >> 4, (row >> 3) & 1, row & 7, k + i * BLOCK)
    block = _load_block(codes, scale)
    if block[2] > E4M3_NAN:
        memory.atomic_max(args.largest_scale, block[2])
    return block


@device
def _unpack_block(i: int, args: RepackArguments, panel: int, k: int, codes: int, scales: int) -> None:
    row = threads.thread_index()
    codes_out, scale_out = source_addresses(args, panel, row >> 4, (row >> 3) & 1, row & 7, k + i * BLOCK)
    if codes_out != 0:
        memory.store_2(codes_out, memory.load_2(codes + u64(i // 2 * MATRIX_BYTES + i % 2 * 8)))
        memory.store_byte(scale_out, memory.load_byte(scales + u64(i)))


def build_repack(spec: Repack, target: str) -> DeviceFunction:
    rows, panels, slab_bytes, packs = (
        spec.layout.rows,
        spec.layout.panels,
        spec.layout.slab_bytes,
        spec.direction == "pack",
    )
    load_row, unpack_row = static_map(4, _load_weights), static_map(4, _unpack_block)

    def kernel(args: RepackArguments) -> None:
        chunks = u32((args.k + CHUNK_K - 1) // CHUNK_K)
        panel, chunk = u32(threads.block_index() // chunks), u32(threads.block_index() % chunks)
        slab = args.packed + (u64(panel // panels) * u64(chunks) + u64(chunk)) * u64(slab_bytes)
        row = u32(panel % panels * PANEL_ROWS + threads.thread_index())
        codes, scales = (
            slab + u64(code_offset(row)),
            slab + u64(rows * ROW_CODE_BYTES + scale_offset(row, rows)),
        )
        if packs:
            blocks = load_row(args, panel, chunk * CHUNK_K)
            _store_codes(codes, blocks)
            memory.store_word(scales, _scale_word(blocks))
        else:
            unpack_row(args, panel, chunk * CHUNK_K, codes, scales)

    return kernel


@device
def _load_token(i: int, args: ArrangeArguments, token: int, end: int, chunk: int) -> Block:
    k = u32(chunk * CHUNK_K + i * BLOCK)
    block = (u64(token) * u64(args.k) + u64(k)) // u64(BLOCK)
    exists = token < end and k < args.k
    low, high, scale = _load_block(args.codes + block * u64(8) if exists else u64(0), args.scales + block)
    flip = _CODE_SIGNS if scale > E4M3_NAN else 0  # the tensor core ignores a scale's sign
    return u32(low ^ flip), u32(high ^ flip), u32(scale & E4M3_NAN)


def build_arrange(spec: Arrange, target: str) -> DeviceFunction:
    layout_rows, grouped, load_row = spec.layout.rows, spec.grouped, static_map(4, _load_token)

    def kernel(args: ArrangeArguments) -> None:
        threads.follow_previous_kernel()
        index, chunks = item_index(), u64(padded_chunks(args.k))
        write_multipliers(args)
        octet, chunk = divmod(index >> u64(3), chunks)
        tile, row = divmod(u32(8 * u32(octet) + u32(index) % 8), args.scale_rows)
        if tile >= args.token_tiles:
            return
        place = token = u32(tile * args.tokens + row)
        end = args.rows.m
        if grouped:  # each expert starts a tile
            group = find_group(args.rows, args.tokens, tile)
            token, end = u32(group.begin + (tile - group.first_tile) * args.tokens + row), group.end
            if group.begin == group.end:
                return
        blocks = load_row(args, token, end if row < args.tokens else u32(0), u32(chunk))
        scales = (u64(tile) * chunks + chunk) * u64(args.scale_rows * ROW_SCALE_BYTES)
        memory.store_word(args.scales_out + scales + u64(scale_offset(row, layout_rows)), _scale_word(blocks))
        if row < args.tokens:
            part, row_in_part = divmod(place, args.block_tokens)
            codes = (u64(part) * chunks + chunk) * u64(args.block_tokens * ROW_CODE_BYTES)
            _store_codes(args.codes_out + codes + u64(code_offset(row_in_part)), blocks)

    return kernel
