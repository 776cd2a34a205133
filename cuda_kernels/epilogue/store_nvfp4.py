"""Makes NVFP4 results in the epilogue. A warp trades values until each thread has a whole block of 16.

A block's columns 2g and 2g + 1 are in lanes 4g + t, so eight lanes share each block, and have as many
blocks in a *batch* of tokens. Transposing among them gives each lane one, for the quantizer's own code.
"""

from collections.abc import Callable

from nvfp4.cuda_kernels.common.elementwise import Block
from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile
from nvfp4.cuda_kernels.epilogue.store import Columns, make_token_results
from nvfp4.cuda_kernels.host.specs import (
    EXCHANGE_BYTES,
    GATHERED_PANELS,
    QUARTER_BYTES,
    Gemm,
    GemmArguments,
)
from nvfp4.cuda_kernels.numerics.encoders import make_quantize_block
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import pick_bytes
from nvfp4.cuda_kernels.ptx.mma import Accumulators, Quad
from nvfp4.cuda_kernels.runtime.numba_glue import (
    DeviceFunction,
    device,
    f32,
    i32,
    static_fold,
    static_map,
    u32,
    u64,
)
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import BLOCK

Pair = tuple[float, float]  # the values of two neighbouring columns
Items = tuple[Pair, ...]  # eight pairs, each of another token

_PAIR_BARRIERS = 8  # Two warps that share a panel meet at a named barrier, numbered from this one.


def batch_octets(spec: Gemm) -> int:
    """Returns the octets in a batch. Two warps that share blocks each take one of a quad's two tokens."""
    return min(spec.tile.warp_tokens // 8, 8 if spec.shares_blocks else 4)


@device
def _swapped(i: int, items: Items, bit: int) -> Pair:
    return items[i ^ (1 << bit)] if threads.thread_index() & (4 << bit) != 0 else items[i]


_swap_all = static_map(8, _swapped)


@device
def _swap_by_bit(bit: int, items: Items) -> Items:
    return _swap_all(items, bit)


@device
def _received(i: int, items: Items) -> Pair:
    a, b = items[i]
    return (a, b) if i == 0 else (threads.from_opposite_lane(a, 4 * i), threads.from_opposite_lane(b, 4 * i))


@device
def _column(i: int, items: Items) -> float:
    return items[i // 2][i % 2]


_swap, _receive, _flatten = static_fold(3, _swap_by_bit), static_map(8, _received), static_map(BLOCK, _column)


@device
def _transposed(items: Items) -> tuple[float, ...]:
    """Gives lane g item g of all eight lanes, with pair i from lane g ^ i. `_in_order` sorts the bytes."""
    return _flatten(_receive(_swap(items)))


@device
def _in_order(low: int, high: int, g: int) -> tuple[int, int]:
    return pick_bytes(low, high, 0x3210 ^ 0x1111 * g), pick_bytes(low, high, 0x7654 ^ 0x1111 * g)


def _make_transpose_in_memory(scratch: int) -> DeviceFunction:
    """Builds a transposition in shared memory, which keeps the order. Blocks lie as [quarter][lane][4]."""

    @device
    def store_item(i: int, address: int, items: Items) -> None:
        memory.store_shared_2f(address + 4 * 16 * i, items[i])

    @device
    def load_quarter(i: int, address: int) -> Quad:
        return memory.load_shared_4f(address + i * QUARTER_BYTES)

    store_items, load_quarters = static_map(8, store_item), static_map(4, load_quarter)

    @device
    def transposed(items: Items) -> tuple[float, ...]:
        warp, lane = divmod(threads.thread_index(), u32(32))
        blocks = memory.shared_base() + scratch + 4 * QUARTER_BYTES * warp
        threads.warp_sync()  # Every lane must have read the last batch.
        store_items(blocks + QUARTER_BYTES * (lane >> 3) + 16 * (lane & 3) + 2 * (lane & 4), items)
        threads.warp_sync()
        a, b, c, d = load_quarters(blocks + 16 * lane)
        return a + b + c + d

    return transposed


def _make_collect_items(spec: Gemm) -> DeviceFunction:
    """Builds `f(results, span)`, which makes Items of results[octet][token of the quad][span][column]."""
    octets, scratch = batch_octets(spec), spec.exchange_offset

    @device
    def own_item(i: int, results: tuple, span: int) -> Pair:
        return results[i // 2][i % 2][span] if i // 2 < octets else (f32(0), f32(0))

    @device
    def swapped_two(i: int, results: tuple, span: int) -> tuple[Pair, Pair]:
        """The panel's other warp has the neighbouring columns. Strip 0 takes even tokens and strip 1 odd."""
        thread = threads.thread_index()
        odd, barrier = thread & 32 != 0, _PAIR_BARRIERS + (thread >> 6)
        first, second = results[2 * i], results[min(2 * i + 1, octets - 1)]
        kept = (first[1][span][0], second[1][span][0]) if odd else (first[0][span][0], second[0][span][0])
        given = (first[0][span][0], second[0][span][0]) if odd else (first[1][span][0], second[1][span][0])
        memory.store_shared_2f(memory.shared_base() + scratch + EXCHANGE_BYTES * thread, given)
        threads.team_sync(barrier, 64)
        got = memory.load_shared_2f(memory.shared_base() + scratch + EXCHANGE_BYTES * (thread ^ 32))
        threads.team_sync(barrier, 64)
        return ((got[0], kept[0]), (got[1], kept[1])) if odd else ((kept[0], got[0]), (kept[1], got[1]))

    @device
    def swapped_item(i: int, swapped: tuple) -> Pair:
        return swapped[i // 2][i % 2] if i < octets else (f32(0), f32(0))

    swap_all, swapped_items = static_map(ceil_div(octets, 2), swapped_two), static_map(8, swapped_item)

    @device
    def collect_from_two_warps(results: tuple, span: int) -> Items:
        return swapped_items(swap_all(results, span))

    return collect_from_two_warps if spec.shares_blocks else static_map(8, own_item)


def make_gather_blocks(spec: Gemm) -> DeviceFunction:
    """Builds `f(args, columns, batch)`, which whole warps call to give a thread a block of each span."""
    both_tokens = static_map(2, make_token_results(spec.epilogue, spec.quads))
    collect = _make_collect_items(spec)
    transposed = _make_transpose_in_memory(spec.exchange_offset) if spec.transposes_in_memory else _transposed

    @device
    def octet_results(
        octet: int, args: GemmArguments, columns: Columns, quads: tuple[Accumulators, ...]
    ) -> tuple:
        return both_tokens(args, columns, quads[octet])

    @device
    def gather_span(span: int, results: tuple) -> Block:
        return transposed(collect(results, span))

    batch_results = static_map(batch_octets(spec), octet_results)
    gather_spans = static_map(spec.epilogue.stored_spans(spec.tile.strips), gather_span)

    @device
    def gather(args: GemmArguments, columns: Columns, quads: tuple[Accumulators, ...]) -> tuple[Block, ...]:
        return gather_spans(batch_results(args, columns, quads))

    return gather


def make_write_blocks(spec: Gemm) -> DeviceFunction:
    """Builds `f(args, columns, the batch's first octet, blocks)`, which quantizes and stores the blocks."""
    epilogue, octets, shared = spec.epilogue, batch_octets(spec), spec.shares_blocks
    quantize_block = make_quantize_block(
        epilogue.recipe, "float32", epilogue.hardware_cvt, spec.tile.has_e4m3_cvt
    )
    two_results, shuffles = epilogue.op.results == 2, not spec.transposes_in_memory
    gathers, table, token_step = spec.gathers_scales, spec.scales_offset, spec.quads.token_step

    @device
    def write_span(
        span: int, args: GemmArguments, columns: Columns, first_octet: int, blocks: tuple[Block, ...]
    ) -> None:
        thread, column = threads.thread_index(), columns[span][0]
        g = u32((thread >> 2) & 7)
        octet, odd = (g + 0, (thread >> 5) & 1) if shared else (g >> 1, g & 1)
        token = u32(8 * (first_octet + octet) + token_step * odd)
        if octet < octets and token < column.tokens:
            low, high, scale = quantize_block(blocks[span], column.out_global)
            if shuffles:
                low, high = _in_order(low, high, g)
            index, second = column.address + u64(token) * u64(args.n // BLOCK), two_results and span == 1
            memory.store_2((args.out1 if second else args.out0) + index * u64(BLOCK // 2), low, high)
            if gathers:
                place = GATHERED_PANELS * (token + 2 * (thread & 3)) + (thread >> 5)
                memory.store_shared_byte(memory.shared_base() + table + place, scale)
            else:
                memory.store_byte((args.out_scales1 if second else args.out_scales0) + index, scale)

    return static_map(spec.epilogue.stored_spans(spec.tile.strips), write_span)


@device
def _written_already(args: GemmArguments, work: WorkTile) -> None:
    pass


def make_write_scales(spec: Gemm) -> Callable[[GemmArguments, WorkTile], None]:
    """Builds the store of a finished tile's gathered scales. Each consumer thread stores one token's."""
    table, consumer_threads, ctas = spec.scales_offset, spec.tile.consumer_threads, spec.tile.ctas

    @device
    def write_scales(args: GemmArguments, work: WorkTile) -> None:
        row = threads.thread_index()
        first = u32(work.panel + GATHERED_PANELS * (threads.cta_index() % ctas))
        count, exists = i32(args.n // BLOCK - first), work.token + row < work.token_end
        threads.partial_sync(consumer_threads)
        low, high = (
            memory.load_shared_2(memory.shared_base() + table + GATHERED_PANELS * row)
            if exists
            else (u32(0), u32(0))
        )
        threads.partial_sync(consumer_threads)  # The table must be read before the next tile's scales arrive.
        address = args.out_scales0 + u64(work.token + row) * u64(args.n // BLOCK) + u64(first)
        if exists and count >= GATHERED_PANELS and address % u64(GATHERED_PANELS) == 0:
            memory.store_2(address, low, high)
        elif exists:
            for i in range(min(count, GATHERED_PANELS)):
                memory.store_byte(address + u64(i), (low if i < 4 else high) >> 8 * (i & 3))

    return write_scales if spec.gathers_scales else _written_already
