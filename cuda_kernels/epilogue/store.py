"""Turns a warp's float32 accumulators into results in memory, for any kernel family.

Work comes in *octets* of 8 tokens. In each octet a thread has a *quad* of accumulators for each of its
strips: half 0 at two neighbouring tokens, then half 1 at the same two. Its two strips are neighbouring
columns of the result. The halves are gate and up, or with one weight, columns that lie 16 apart.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

from nvfp4.cuda_kernels.common.elementwise import read_scalar
from nvfp4.cuda_kernels.common.experts import end_row
from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Epilogue, Gemm, GemmArguments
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


Columns = tuple[tuple[Column, ...], tuple[Column, ...]]  # [half][strip]
Values = tuple[float, ...]  # one token's value in each strip


class FindColumns(Protocol):
    """Returns a thread's columns in a tile, given its warp's first token, panel and first strip."""

    def __call__(
        self, args: GemmArguments, work: WorkTile, first_token: int, panel: int, strip: int, lane: int
    ) -> Columns: ...


@cache
def make_find_columns(epilogue: Epilogue, strips: int, grouped: bool) -> FindColumns:
    quantizes, plain = epilogue.quantizes, epilogue.plain
    paired, two_results = epilogue.op.weights == 2, epilogue.op.results == 2
    item_bytes = 0 if quantizes else ITEM_BYTES[epilogue.dtype]
    find_scales = _make_find_scales(grouped, quantizes)

    @device
    def find_one(
        strip: int,
        half: int,
        args: GemmArguments,
        work: WorkTile,
        token: int,
        first: int,
        scales: tuple[float, ...],
    ) -> Column:
        column = u32(first + strip + (0 if paired else 16 * half))
        exists = column < args.n
        bias = f32(-0.0)  # Adding -0 changes no bit.
        if not plain and exists and args.bias != 0:
            row = u64(2 * work.expert + half if paired else work.expert)
            bias = load_float(args.bias + u64(4) * (row * args.n + column))
        out, index = args.out1 if two_results and half == 1 else args.out0, u64(token) * args.n + column
        address = index // u64(BLOCK) if quantizes else u64(out + u64(item_bytes) * index)
        return Column(
            address, i32(work.token_end - token) if exists else i32(0), scales[half], bias, scales[2]
        )

    find_half = static_map(strips, find_one)

    @device
    def find_columns(
        args: GemmArguments, work: WorkTile, first_token: int, panel: int, strip: int, lane: int
    ) -> Columns:
        token, scales = u32(first_token + 2 * (lane & 3)), find_scales(args, work.expert)
        first = u32(panel * (16 if paired else 32) + 2 * (lane >> 2) + strip)
        return find_half(0, args, work, token, first, scales), find_half(1, args, work, token, first, scales)

    return find_columns


@cache
def _make_find_scales(grouped: bool, quantizes: bool) -> DeviceFunction:
    @device
    def find_scales(args: GemmArguments, expert: int) -> tuple[float, float, float]:
        """Returns the multipliers of half 0 and half 1, and the global scale of an NVFP4 result."""
        of_x = read_scalar(args.x_multiplier, f32(1), args.x_multiplier_stride, expert)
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


@cache
def make_finish_octet(epilogue: Epilogue, strips: int) -> DeviceFunction:
    """Builds `f(args, columns, octet, quads)`, which scales, activates and stores an octet as floats."""
    gated = epilogue.op.gated
    token_results = make_token_results(epilogue, strips)
    write_row = _make_write_row(epilogue, strips)

    @device
    def finish_token(
        odd: int, args: GemmArguments, columns: Columns, octet: int, quads: tuple[Quad, ...]
    ) -> None:
        first, second = token_results(odd, args, columns, quads)
        write_row(args, columns[0], 8 * octet + odd, first)
        if not gated:
            write_row(args, columns[1], 8 * octet + odd, second)

    return static_map(2, finish_token)


@cache
def make_token_results(epilogue: Epilogue, strips: int) -> DeviceFunction:
    """Builds a function that returns the float32 results of one token of the quads, as [half][strip].

    A gated activation makes one value of both halves, and leaves it in half 0.
    """
    plain = epilogue.plain
    activate = make_activate(epilogue.op.activation, plain)

    @device
    def project(strip: int, half: int, odd: int, columns: Columns, quads: tuple[Quad, ...]) -> float:
        column = columns[half][strip]
        scaled = multiply(quads[strip][2 * half + odd], column.multiplier)
        return scaled if plain else add(scaled, column.bias)

    @device
    def activate_pair(strip: int, args: GemmArguments, gates: Values, ups: Values) -> float:
        return activate(args, (gates[strip], ups[strip]))

    @device
    def activate_one(strip: int, args: GemmArguments, values: Values) -> float:
        return activate(args, (values[strip],))

    project_half = static_map(strips, project)
    activate_pairs, activate_half = static_map(strips, activate_pair), static_map(strips, activate_one)

    @device
    def gated_results(odd: int, args: GemmArguments, columns: Columns, quads: tuple[Quad, ...]) -> tuple:
        gates, ups = project_half(0, odd, columns, quads), project_half(1, odd, columns, quads)
        return activate_pairs(args, gates, ups), ups

    @device
    def ungated_results(odd: int, args: GemmArguments, columns: Columns, quads: tuple[Quad, ...]) -> tuple:
        first, second = project_half(0, odd, columns, quads), project_half(1, odd, columns, quads)
        return activate_half(args, first), activate_half(args, second)

    return gated_results if epilogue.op.gated else ungated_results


@cache
def _make_write_row(epilogue: Epilogue, strips: int) -> DeviceFunction:
    """Builds `f(args, one half's columns, token, values)`, which rounds and stores one token's values."""
    together = epilogue.aligned and strips == 2
    store = store_results(epilogue.dtype, 2 if together else 1)
    item_bytes = ITEM_BYTES[epilogue.dtype]

    @device
    def write(
        strip: int, args: GemmArguments, columns: tuple[Column, ...], token: int, values: Values
    ) -> None:
        column = columns[strip]
        address = column.address + u64(args.n) * u64(u32(token * item_bytes))
        if together:
            store(address, values, token, column.tokens)
        else:
            store(address, values[strip], token, column.tokens)

    return static_map(1 if together else strips, write)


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
