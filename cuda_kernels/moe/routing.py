"""The kernels around the grouped GEMMs of `moe`: sort the slots by expert, gather x, and combine.

A *slot* is one of a token's top-k choices. The order of an expert's rows varies from run to run, but a
row's bits do not depend on its place, and combining goes by slot.
"""

from nvfp4.cuda_kernels.common.elementwise import item_index, make_load_floats
from nvfp4.cuda_kernels.common.experts import running_total
from nvfp4.cuda_kernels.common.tile_scheduler import even_share
from nvfp4.cuda_kernels.host.specs import (
    ITEM_BYTES,
    LINE_BYTES,
    Combine,
    CombineArguments,
    Gather,
    GatherArguments,
    Sort,
    SortArguments,
)
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import add, advance, multiply
from nvfp4.cuda_kernels.runtime.numba_glue import (
    DeviceFunction,
    device,
    f32,
    static_fold,
    static_map,
    u32,
    u64,
)

Values = tuple[float, ...]

_TOGETHER = 4  # A thread loads this many rows before it adds any, to keep enough bytes in flight.
_IDS_TOGETHER = 8  # It loads this many ids before it counts any.


def build_sort(spec: Sort, target: str) -> DeviceFunction:
    """Builds a counting sort of the slots by expert. Slots with no expert go last.

    Each CTA places a share of the slots. It counts them all, so that it need not wait for the other CTAs.
    An expert has two counters: one for its slots before the share, and one for the rest.
    """
    follow = threads.make_follow_previous_kernel(target)
    wide, cta_threads, rest = spec.id_bytes == 8, spec.threads, spec.shared_bytes // 2

    @device
    def find_counter(i: int, args: SortArguments, first: int) -> int:
        """Returns the shared address of the first counter of the expert of a thread's slot i."""
        slot = u32(first + i * cta_threads)
        address = args.ids + u64(8 if wide else 4) * u64(min(slot, u32(args.slots - 1)))
        low, high = memory.load_2(address) if wide else (memory.load_word(address), u32(0))
        exists = (high == 0) & (slot < args.slots)
        return u32(memory.shared_base() + 4 * (min(low, args.experts) if exists else args.experts))

    @device
    def count(i: int, counters: tuple[int, ...], first: int, begin: int) -> None:
        memory.shared_increment(counters[i] + (0 if first + i * cta_threads < begin else rest))

    find_counters, count_together = static_map(_IDS_TOGETHER, find_counter), static_map(_IDS_TOGETHER, count)

    @device
    def find_first_rows(args: SortArguments, lane: int) -> None:
        """Turns each expert's first counter into the row of its first slot in the share."""
        done = u32(0)
        for first in range(0, args.experts + 1, 32):
            counter = memory.shared_base() + 4 * (first + lane)
            before, others = memory.load_shared_word(counter), memory.load_shared_word(counter + rest)
            end = u32(done + running_total(before + others))
            memory.store_shared_word(counter, end - others)
            if first + lane < args.experts and threads.cta_index() == 0:
                memory.store_word(args.offsets + u64(4 * (first + lane)), end)
            done = threads.from_lane(end, 31)

    def kernel(args: SortArguments) -> None:
        thread = threads.thread_index()
        begin, size = even_share(args.slots, threads.cta_index(), threads.cta_count())
        for expert in range(thread, args.experts + 32, cta_threads):
            memory.store_shared_word(memory.shared_base() + 4 * expert, 0)
            memory.store_shared_word(memory.shared_base() + 4 * expert + rest, 0)
        follow()
        threads.cta_sync()
        for first in range(thread, args.slots, _IDS_TOGETHER * cta_threads):
            count_together(find_counters(args, u32(first)), first, begin)
        threads.cta_sync()
        if thread < 32:
            find_first_rows(args, thread)
        threads.cta_sync()
        for slot in range(begin + thread, begin + size, cta_threads):
            row = memory.shared_increment(find_counter(0, args, u32(slot)))
            memory.store_word(args.rows + u64(4 * slot), row)
            memory.store_word(args.sources + u64(4) * u64(row), u32(slot) // args.top_k)

    return kernel


def build_gather(spec: Gather, target: str) -> DeviceFunction:
    """Builds the kernel in which a thread reads one piece of a token, and writes it to each of its rows."""
    follow = threads.make_follow_previous_kernel(target)
    piece_bytes = spec.piece_bytes
    load, store = {
        16: (memory.load_4, memory.store_4),
        8: (memory.load_2, memory.store_2),
        1: (memory.load_byte, memory.store_byte),
    }[piece_bytes]

    def kernel(args: GatherArguments) -> None:
        follow()
        token, piece = divmod(item_index(), u64(args.pieces))
        if token >= args.tokens:
            return
        value = load(args.x + item_index() * u64(piece_bytes))
        end = memory.load_word(args.end) if args.end != 0 else u32(args.tokens * args.top_k)
        for choice in range(args.top_k):
            row = memory.load_word(args.rows + u64(4) * (token * u64(args.top_k) + u64(choice)))
            if row < end:
                store(args.out + (u64(row) * u64(args.pieces) + piece) * u64(piece_bytes), value)

    return kernel


@device
def _zero(i: int) -> float:
    return f32(0)


@device
def _add_weighted(i: int, totals: Values, values: Values, weight: float) -> float:
    return add(totals[i], multiply(values[i], weight))


def build_combine(spec: Combine, target: str) -> DeviceFunction:
    """Builds the kernel in which a thread adds up one piece of a token's result from its weighted rows.

    Nothing reads a row again, so what is still in L2 is discarded there, and never written to memory.
    """
    follow = threads.make_follow_previous_kernel(target)
    count = spec.piece_values
    weight_bytes = ITEM_BYTES[spec.weights_dtype]
    load, load_weight = make_load_floats(spec.dtype, count), make_load_floats(spec.weights_dtype, 1)
    store = memory.store_results(spec.dtype, count)
    piece_bytes = count * ITEM_BYTES[spec.dtype]
    line_pieces = LINE_BYTES // piece_bytes
    zeros = static_map(count, _zero)
    add_weighted = static_map(count, _add_weighted)

    @device
    def find_row(i: int, args: CombineArguments, token: int, first: int, end: int) -> tuple[int, float]:
        """Returns the row and weight of choice `first + i`. A skipped or missing choice has row `end`."""
        slot = token * u64(args.top_k) + u64(min(u32(first + i), u32(args.top_k - 1)))
        row = memory.load_word(args.rows + u64(4) * slot)
        weight = args.weights + slot * u64(weight_bytes)
        return min(row, end) if first + i < args.top_k else end, load_weight(weight)[0]

    @device
    def fetch(i: int, args: CombineArguments, rows: tuple, piece: int, end: int) -> Values:
        row = u64(rows[i][0] if rows[i][0] < end else u32(0))
        return load(args.results + (row * u64(args.pieces) + piece) * u64(piece_bytes))

    @device
    def add_row(i: int, totals: Values, rows: tuple, fetched: tuple[Values, ...], end: int) -> Values:
        return add_weighted(totals, fetched[i], rows[i][1]) if rows[i][0] < end else totals

    @device
    def discard_row(i: int, args: CombineArguments, rows: tuple, piece: int, end: int) -> None:
        """Thread i of those that have read a line of row i discards it."""
        if rows[i][0] < end and piece % u64(line_pieces) == i:
            first_piece = u64(rows[i][0]) * u64(args.pieces) + piece - u64(i)
            memory.discard_line(args.results + first_piece * u64(piece_bytes))

    find_rows, fetch_rows = static_map(_TOGETHER, find_row), static_map(_TOGETHER, fetch)
    add_rows, discard_rows = static_fold(_TOGETHER, add_row), static_map(_TOGETHER, discard_row)

    def kernel(args: CombineArguments) -> None:
        follow()
        token, piece = divmod(item_index(), u64(args.pieces))
        if token >= args.tokens:
            return
        end = memory.load_word(args.end)
        first = u32(0)
        totals = zeros()
        while first < args.top_k:
            rows = find_rows(args, token, first, end)
            totals = add_rows(totals, rows, fetch_rows(args, rows, piece, end), end)
            if count > 1 and args.discards:
                threads.warp_sync()
                discard_rows(args, rows, piece, end)
            first = advance(first, _TOGETHER)
        store(args.out + item_index() * u64(piece_bytes), totals, 0, 1)

    return kernel
