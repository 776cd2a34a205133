"""Turns a warp's float32 accumulators into results in memory, for any kernel family.

Work comes in *octets* of 8 tokens. In each octet a thread has a *quad* of accumulators for each of its
strips: half 0 at two tokens, then half 1 at the same two. `Quads` says which tokens those are.

A *span* is a thread's neighbouring columns of one projection, which leave in one store. With gate and up,
each half is a span, with a column for each strip. With one weight, each strip is a span of its two halves.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from nvfp4.cuda_kernels.common.elementwise import read_scalar
from nvfp4.cuda_kernels.common.experts import end_row
from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Epilogue, Gemm, GemmArguments
from nvfp4.cuda_kernels.host.tiles.base import Quads
from nvfp4.cuda_kernels.numerics.activations import make_activate
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.ptx.arithmetic import add, divide, multiply
from nvfp4.cuda_kernels.ptx.memory import load_float, store_byte, store_half, store_results
from nvfp4.cuda_kernels.ptx.mma import Quad
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, i32, static_map, u32, u64
from nvfp4.reference.formats import BLOCK


class Column(NamedTuple):
    """What one thread needs to finish one column of the result, which is one row of weights."""

    address: int  # the result's address at the thread's first token; for NVFP4, the index of its block there
    tokens: int  # how many tokens exist from that one on; 0 if the column is padding
    multiplier: float  # the product of the global scales
    bias: float
    out_global: float  # an NVFP4 result's global scale, of the kind that its recipe uses


Columns = tuple[tuple[Column, ...], ...]  # [span][column]
Values = tuple[float, ...]  # one token's value in each column of a span


class FindColumns(Protocol):
    """Returns a thread's columns in a tile, given its warp's first token, panel and first strip."""

    def __call__(
        self, args: GemmArguments, work: WorkTile, first_token: int, panel: int, strip: int, lane: int
    ) -> Columns: ...


def make_find_columns(
    epilogue: Epilogue, held: Quads, grouped: bool, x_in_place: bool = False
) -> FindColumns:
    strips, lane_step = held.strips, held.lane_step
    quantizes, plain = epilogue.quantizes, epilogue.plain
    paired, two_results = epilogue.op.weights == 2, epilogue.op.results == 2
    item_bytes = 0 if quantizes else ITEM_BYTES[epilogue.dtype]
    find_scales = _make_find_scales(grouped, quantizes, x_in_place)

    @device
    def find_one(
        i: int,
        span: int,
        args: GemmArguments,
        work: WorkTile,
        token: int,
        first: int,
        scales: tuple[float, ...],
    ) -> Column:
        column = u32(first + i + (0 if paired else 16 * span))
        exists = column < args.n
        bias = f32(-0.0)  # Adding -0 changes no bit.
        if not plain and exists and args.bias != 0:
            row = u64(2 * work.expert + span if paired else work.expert)
            bias = load_float(args.bias + u64(4) * (row * args.n + column))
        out, index = args.out1 if two_results and span == 1 else args.out0, u64(token) * args.n + column
        address = index // u64(BLOCK) if quantizes else u64(out + u64(item_bytes) * index)
        return Column(
            address, i32(work.token_end - token) if exists else i32(0), scales[span], bias, scales[2]
        )

    find_spans = static_map(2 if paired else strips, static_map(epilogue.span_columns(strips), find_one))

    @device
    def find_columns(
        args: GemmArguments, work: WorkTile, first_token: int, panel: int, strip: int, lane: int
    ) -> Columns:
        token, scales = u32(first_token + lane_step * (lane & 3)), find_scales(args, work.expert)
        first = u32(panel * (16 if paired else 32) + 2 * (lane >> 2) + (strip if paired else 16 * strip))
        return find_spans(args, work, token, first, scales)

    return find_columns


def _make_find_scales(grouped: bool, quantizes: bool, x_in_place: bool) -> DeviceFunction:
    @device
    def find_scales(args: GemmArguments, expert: int) -> tuple[float, float, float]:
        """Returns the multipliers of span 0 and span 1, and the global scale of an NVFP4 result."""
        by_value = args.x_global_value if x_in_place else f32(1)
        of_x = read_scalar(args.x_multiplier, by_value, args.x_multiplier_stride, expert)
        if x_in_place and args.x_divides:
            of_x = divide(1.0, of_x)
        first, second, out_global = args.multiplier0, args.multiplier1, f32(0)
        if grouped:
            own = args.multipliers + u64(8) * expert
            first, second = load_float(own), load_float(own + u64(4))
        if quantizes:
            given = read_scalar(
                args.out_global_pointer, args.out_global_value, args.out_global_stride, expert
            )
            out_global = divide(1.0, given) if args.out_reciprocal else given
        return multiply(of_x, first), multiply(of_x, second), out_global

    return find_scales


def make_finish_octet(epilogue: Epilogue, held: Quads) -> DeviceFunction:
    """Builds `f(args, columns, octet, quads)`, which scales, activates and stores an octet as floats."""
    strips, token_step, token_results = held.strips, held.token_step, make_token_results(epilogue, held)
    write_spans = static_map(epilogue.stored_spans(strips), _make_write_span(epilogue, strips))

    @device
    def finish_token(
        odd: int, args: GemmArguments, columns: Columns, octet: int, quads: tuple[Quad, ...]
    ) -> None:
        write_spans(args, columns, 8 * octet + token_step * odd, token_results(odd, args, columns, quads))

    return static_map(2, finish_token)


def make_token_results(epilogue: Epilogue, held: Quads) -> DeviceFunction:
    """Builds a function that returns the float32 results of one token of the quads, as [span][column].

    A gated activation makes one span of the two.
    """
    plain, paired, strips = epilogue.plain, epilogue.op.weights == 2, held.strips
    activate = make_activate(epilogue.op.activation, plain)

    @device
    def project(i: int, span: int, odd: int, columns: Columns, quads: tuple[Quad, ...]) -> float:
        strip, half = (i, span) if paired else (span, i)
        column = columns[span][i]
        scaled = multiply(quads[strip][2 * half + odd], column.multiplier)
        return scaled if plain else add(scaled, column.bias)

    @device
    def gated_result(
        i: int, span: int, odd: int, args: GemmArguments, columns: Columns, quads: tuple[Quad, ...]
    ) -> float:
        return activate(args, (project(i, 0, odd, columns, quads), project(i, 1, odd, columns, quads)))

    @device
    def packed_gated_result(
        i: int, span: int, odd: int, args: GemmArguments, columns: Columns, quads: tuple[Quad, ...]
    ) -> float:
        """Activates both tokens at once. The compiler merges this with the call for the other token."""
        gates = project(i, 0, 0, columns, quads), project(i, 0, 1, columns, quads)
        ups = project(i, 1, 0, columns, quads), project(i, 1, 1, columns, quads)
        return activate(args, (gates, ups))[odd]

    @device
    def ungated_result(
        i: int, span: int, odd: int, args: GemmArguments, columns: Columns, quads: tuple[Quad, ...]
    ) -> float:
        return activate(args, (project(i, span, odd, columns, quads),))

    result = ungated_result if not epilogue.op.gated else packed_gated_result if held.packed else gated_result
    return static_map(epilogue.stored_spans(strips), static_map(epilogue.span_columns(strips), result))


def _make_write_span(epilogue: Epilogue, strips: int) -> DeviceFunction:
    """Builds `f(span, args, columns, token, results)`, which rounds and stores one span of one token."""
    together = epilogue.aligned and epilogue.span_columns(strips) == 2
    store = store_results(epilogue.dtype, 2 if together else 1)
    item_bytes = ITEM_BYTES[epilogue.dtype]

    @device
    def write(
        i: int, span: int, args: GemmArguments, columns: Columns, token: int, results: tuple[Values, ...]
    ) -> None:
        column = columns[span][i]
        address = column.address + u64(args.n) * u64(u32(token * item_bytes))
        if together:
            store(address, results[span], token, column.tokens)
        else:
            store(address, results[span][i], token, column.tokens)

    return static_map(1 if together else epilogue.span_columns(strips), write)


@device
def _no_tail(args: GemmArguments) -> None:
    pass


def make_fill_tail(spec: Gemm, cta_threads: int) -> Callable[[GemmArguments], None]:
    """Builds the zeroing of the rows that no expert has. The first `cta_threads` of every CTA share it."""
    quantizes, two_results = spec.epilogue.quantizes, spec.epilogue.op.results == 2
    bits = 4 if quantizes else 8 * ITEM_BYTES[spec.epilogue.dtype]

    @device
    def fill(args: GemmArguments, out: int, scales: int) -> None:
        # Every type of result fills whole 16-bit words, so those are what is counted.
        row_words, ctas = u64(args.n) * u64(bits) // u64(16), u64(threads.cta_count())
        mine = (u64(threads.split_rank()) * ctas + threads.cta_index()) * u64(cta_threads)
        word = u64(end_row(args, args.experts)) * row_words + mine + threads.thread_index()
        while word < u64(args.zeroed_end) * row_words:
            store_half(out + u64(2) * word, 0)
            if quantizes and word % u64(4) == 0:
                store_byte(scales + word // u64(4), args.zero_scale)
            word += ctas * threads.split_count() * u64(cta_threads)

    @device
    def fill_tail(args: GemmArguments) -> None:
        fill(args, args.out0, args.out_scales0)
        if two_results:
            fill(args, args.out1, args.out_scales1)

    return fill_tail if spec.grouped else _no_tail
