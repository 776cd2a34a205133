"""The kernels around the grouped GEMMs of `moe`: sort the slots by expert, gather x, and combine.

A *slot* is one of a token's top-k choices. The order of an expert's rows varies from run to run, but a
row's bits do not depend on its place, and combining goes by slot.
"""

from nvfp4.cuda_kernels.common.elementwise import item_index, make_load_floats
from nvfp4.cuda_kernels.common.experts import running_total
from nvfp4.cuda_kernels.host.specs import (
    ITEM_BYTES,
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


def build_sort(spec: Sort, target: str) -> DeviceFunction:
    """Builds a counting sort of the slots by expert, in one CTA. Slots with no expert go last."""
    follow = threads.make_follow_previous_kernel(target)
    wide = spec.id_bytes == 8
    cta_threads = spec.threads

    @device
    def counter(args: SortArguments, slot: int) -> int:
        """Returns the shared address of the counter of a slot's expert."""
        low, high = (
            memory.load_2(args.ids + u64(8) * slot)
            if wide
            else (memory.load_word(args.ids + u64(4) * slot), u32(0))
        )
        return memory.shared_base() + 4 * (min(low, args.experts) if high == 0 else args.experts)

    def kernel(args: SortArguments) -> None:
        thread = threads.thread_index()
        counters = memory.shared_base()
        for expert in range(thread, args.experts + 32, cta_threads):
            memory.store_shared_word(counters + 4 * expert, 0)
        follow()
        threads.cta_sync()
        for slot in range(thread, args.slots, cta_threads):
            memory.shared_increment(counter(args, u64(slot)))
        threads.cta_sync()
        if thread < 32:  # One warp turns each expert's count into its first row.
            before = u32(0)
            for first in range(0, args.experts + 1, 32):
                count = memory.load_shared_word(counters + 4 * (first + thread))
                end = u32(before + running_total(count))
                memory.store_shared_word(counters + 4 * (first + thread), end - count)
                if first + thread < args.experts:
                    memory.store_word(args.offsets + u64(4 * (first + thread)), end)
                before = threads.from_lane(end, 31)
        threads.cta_sync()
        for slot in range(thread, args.slots, cta_threads):
            memory.store_word(args.rows + u64(4 * slot), memory.shared_increment(counter(args, u64(slot))))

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
    """Builds the kernel in which a thread adds up one piece of a token's result from its weighted rows."""
    follow = threads.make_follow_previous_kernel(target)
    count = spec.piece_values
    weight_bytes = ITEM_BYTES[spec.weights_dtype]
    load, load_weight = make_load_floats(spec.dtype, count), make_load_floats(spec.weights_dtype, 1)
    store = memory.store_results(spec.dtype, count)
    piece_bytes = count * ITEM_BYTES[spec.dtype]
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

    find_rows, fetch_rows = static_map(_TOGETHER, find_row), static_map(_TOGETHER, fetch)
    add_rows = static_fold(_TOGETHER, add_row)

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
            first = advance(first, _TOGETHER)
        store(args.out + item_index() * u64(piece_bytes), totals, 0, 1)

    return kernel
