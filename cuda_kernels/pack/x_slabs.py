"""The kernel that arranges quantized x as slabs, where a Blackwell GEMM cannot read it in place.

A thread takes 64 k of one row. FP8 and plain FP4 take a byte for each code, so their chunk is two slabs of 32
k. An x with no block scales gets scales of one.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.common.elementwise import item_index, write_multipliers
from nvfp4.cuda_kernels.common.experts import find_group
from nvfp4.cuda_kernels.common.tile_scheduler import padded_chunks
from nvfp4.cuda_kernels.common.weight_offsets import code_offset, scale_index
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import MATRIX_BYTES, ROW_CODE_BYTES, ROW_SCALE_BYTES
from nvfp4.cuda_kernels.host.specs import Arrange, ArrangeArguments
from nvfp4.cuda_kernels.numerics.minifloats import E2M1_SIGNS, even_containers, odd_containers
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import pick_bytes
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32, u64
from nvfp4.reference.formats import BLOCK, E2M1, E4M3, E4M3_NAN, E8M0, E8M0_ONE, FORMATS, Format, look_up

Piece = tuple[int, int, int, int]  # 16 bytes, which are one row of an 8 x 16-byte matrix


class Block(NamedTuple):
    """The codes and the scale byte of 16 values. Padding is all zeros."""

    words: Piece  # The last two are zero for 4-bit codes.
    scale: int


def _make_load_block(form: Format) -> DeviceFunction:
    """Builds `f(i, args, token, end, chunk)`, which returns Block i of a token's chunk.

    Tokens from `end` on are padding.
    """
    in_bytes = form.per_byte == 1
    scaled = form.scale is not None
    signed = form.scale is E4M3
    per_scale = form.k_unit // BLOCK

    @device
    def load_block(i: int, args: ArrangeArguments, token: int, end: int, chunk: int) -> Block:
        k = u32(chunk * CHUNK_K + i * BLOCK)
        zero = u32(0)
        index = (u64(token) * u64(args.k) + u64(k)) // u64(BLOCK)
        if token >= end or k >= args.k:
            return Block((zero, zero, zero, zero), zero)
        if in_bytes:
            return Block(memory.load_4(args.codes + index * u64(16)), u32(E8M0_ONE))
        low, high = memory.load_2(args.codes + index * u64(8))
        scale = memory.load_byte(args.scales + index // u64(per_scale)) if scaled else u32(E8M0_ONE)
        if signed and scale > E4M3_NAN:  # The tensor core ignores a scale's sign, so the codes take it.
            low, high, scale = u32(low ^ E2M1_SIGNS), u32(high ^ E2M1_SIGNS), u32(scale & E4M3_NAN)
        return Block((low, high, zero, zero), scale)

    return load_block


@device
def _packed(i: int, blocks: tuple[Block, ...]) -> Piece:
    """Returns piece i of a row with two codes in each byte, which holds two blocks."""
    first, second = blocks[2 * i].words, blocks[2 * i + 1].words
    return first[0], first[1], second[0], second[1]


@device
def _in_order(i: int, blocks: tuple[Block, ...]) -> Piece:
    """Returns block i as a piece for tcgen05, which wants 4-bit codes packed in a piece's first half."""
    return blocks[i].words


@device
def _fp4_by_parity(i: int, blocks: tuple[Block, ...]) -> Piece:
    """Returns piece i of a row for `mma.sync`, with a byte for each code.

    The even k come before the odd, as that is how weights are cheapest to spread.
    """
    a, b, c, d = _packed(i // 2, blocks)
    if i % 2:
        return odd_containers(a), odd_containers(b), odd_containers(c), odd_containers(d)
    return even_containers(a), even_containers(b), even_containers(c), even_containers(d)


@device
def _fp8_by_parity(i: int, blocks: tuple[Block, ...]) -> Piece:
    """Returns piece i of a row of FP8, with its k in the order of `_fp4_by_parity`."""
    (a, b, c, d), (e, f, g, h) = blocks[i & 2].words, blocks[i | 1].words
    which = 0x7531 if i % 2 else 0x6420
    return pick_bytes(a, b, which), pick_bytes(c, d, which), pick_bytes(e, f, which), pick_bytes(g, h, which)


# For each `Format.encoding`: the slabs in a chunk, and what makes a piece for `mma.sync` and for tcgen05.
_ARRANGEMENTS = {
    (E2M1, "low_first", E4M3, 16): (1, _packed, _packed),
    (E2M1, "low_first", E8M0, 32): (1, _packed, _packed),
    (E2M1, "low_first", None, 0): (2, _fp4_by_parity, _in_order),
    (E4M3, None, None, 0): (2, _fp8_by_parity, _in_order),
}


def build(spec: Arrange, target: str) -> DeviceFunction:
    """Builds the kernel that arranges x of one format for one layout of weights."""
    form = FORMATS[spec.format]
    slabs, for_mma_sync, for_tcgen05 = look_up(_ARRANGEMENTS, form.encoding, "arrangement of x")
    piece_of = for_mma_sync if spec.layout.panels == 1 else for_tcgen05
    four_scales = form.block == BLOCK
    layout_rows = spec.layout.rows
    grouped = spec.grouped
    load_row = static_map(4, _make_load_block(form))

    @device
    def store_piece(i: int, address: int, slab_bytes: int, blocks: tuple[Block, ...]) -> None:
        memory.store_4(address + u64(i // 2 * slab_bytes + i % 2 * MATRIX_BYTES), piece_of(i, blocks))

    store_codes = static_map(2 * slabs, store_piece)

    @device
    def scale_word(blocks: tuple[Block, ...]) -> int:
        a, b, c, d = blocks
        return u32(
            a.scale | b.scale << 8 | c.scale << 16 | d.scale << 24 if four_scales else a.scale | c.scale << 8
        )

    def kernel(args: ArrangeArguments) -> None:
        threads.lead_next_kernel()
        index = item_index()
        chunks = u64(padded_chunks(args.k))
        write_multipliers(args)
        octet, chunk = divmod(index >> u64(3), chunks)
        tile, row = divmod(u32(8 * u32(octet) + u32(index) % 8), args.scale_rows)
        if tile >= args.token_tiles:
            return
        place = token = u32(tile * args.tokens + row)
        end = args.rows.m
        if grouped:  # Each expert starts a new tile.
            group = find_group(args.rows, args.tokens, tile)
            token, end = u32(group.begin + (tile - group.first_tile) * args.tokens + row), group.end
            if group.begin == group.end:
                return
        blocks = load_row(args, token, end if row < args.tokens else u32(0), u32(chunk))
        word = (u64(tile) * chunks + chunk) * u64(args.scale_rows) + scale_index(row, layout_rows)
        memory.store_word(args.scales_out + word * u64(ROW_SCALE_BYTES), scale_word(blocks))
        if row < args.tokens:
            cta, row_in_cta = divmod(place, args.block_tokens)
            slab_bytes = args.block_tokens * ROW_CODE_BYTES
            codes = (u64(cta) * chunks + chunk) * u64(slabs * slab_bytes)
            store_codes(args.codes_out + codes + u64(code_offset(row_in_cta)), slab_bytes, blocks)

    return kernel
