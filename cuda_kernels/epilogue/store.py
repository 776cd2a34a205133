"""From a warp's float32 sums to results in memory, for any kernel that multiplies panels by tokens.

Work comes in *groups* of 8 tokens. For each of its strips a thread has a *quad* of sums: half 0 at two
neighbouring tokens, then half 1 at the same two. Its two strips are neighbouring columns.
"""

from functools import cache
from typing import NamedTuple

from nvfp4.cuda_kernels.common.elementwise import read_scalar
from nvfp4.cuda_kernels.common.experts import end_row
from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Epilogue, Gemm, GemmArguments
from nvfp4.cuda_kernels.numerics.activations import plain_swiglu, swiglu
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.ptx.arithmetic import add, divide, multiply
from nvfp4.cuda_kernels.ptx.memory import load_float, store_byte, store_half, store_results
from nvfp4.cuda_kernels.ptx.mma import Quad
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, i32, static_map, u32, u64
from nvfp4.reference.formats import BLOCK


class Column(NamedTuple):
    """What one thread needs to finish one weight row."""

    address: int  # of the result at the thread's first token; for NVFP4, the index of its block there
    tokens: int  # that exist from there on; 0 if the row is padding
    factor: float
    bias: float
    out_global: float  # for NVFP4, in the recipe's own kind


Columns = tuple[tuple[Column, ...], tuple[Column, ...]]  # [half][strip]


@cache
def _factor_finder(grouped: bool, quantizes: bool) -> DeviceFunction:
    """`f(args, expert)` gives the factors of half 0 and half 1, and the global scale of an NVFP4 result."""

    @device
    def find_factors(args: GemmArguments, expert: int) -> tuple[float, float, float]:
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

    return find_factors


@cache
def column_finder(epilogue: Epilogue, strips: int, grouped: bool) -> DeviceFunction:
    """`f(args, job, the warp's first token, panel, first strip, lane)` gives the thread's Columns."""
    quantizes = epilogue.dtype == "nvfp4"
    item_bytes, paired, plain = ITEM_BYTES.get(epilogue.dtype, 0), epilogue.op != "gemm", epilogue.plain
    two_results, find_factors = epilogue.op == "gate_up", _factor_finder(grouped, quantizes)

    @device
    def find_one(
        strip: int,
        half: int,
        args: GemmArguments,
        job: WorkTile,
        token: int,
        first: int,
        factors: tuple[float, ...],
    ) -> Column:
        column = u32(first + strip + (0 if paired else 16 * half))
        exists = column < args.n
        bias = f32(-0.0)  # adding it changes no bit
        if not plain and exists and args.bias != 0:
            row = u64(2 * job.expert + half if paired else job.expert)
            bias = load_float(args.bias + u64(4) * (row * args.n + column))
        out, index = args.out1 if two_results and half == 1 else args.out0, u64(token) * args.n + column
        address = index // u64(BLOCK) if quantizes else u64(out + u64(item_bytes) * index)
        return Column(
            address, i32(job.token_end - token) if exists else i32(0), factors[half], bias, factors[2]
        )

    find_half = static_map(strips, find_one)

    @device
    def find_columns(
        args: GemmArguments, job: WorkTile, first_token: int, panel: int, strip: int, lane: int
    ) -> Columns:
        token, factors = u32(first_token + 2 * (lane & 3)), find_factors(args, job.expert)
        first = u32(panel * (16 if paired else 32) + 2 * (lane >> 2) + strip)
        return find_half(0, args, job, token, first, factors), find_half(1, args, job, token, first, factors)

    return find_columns


@cache
def _row_writer(spec: Epilogue, strips: int) -> DeviceFunction:
    """`f(args, columns, token, values)` stores one token's value for each strip."""
    together = spec.aligned and strips == 2
    store, item_bytes = store_results(spec.dtype, 2 if together else 1), ITEM_BYTES[spec.dtype]

    @device
    def write(
        strip: int, args: GemmArguments, columns: tuple[Column, ...], token: int, values: tuple[float, ...]
    ) -> None:
        column = columns[strip]
        address = column.address + u64(args.n) * u64(u32(token * item_bytes))
        if together:
            store(address, values, token, column.tokens)
        else:
            store(address, values[strip], token, column.tokens)

    return static_map(1 if together else strips, write)


@cache
def token_results(spec: Epilogue, strips: int) -> DeviceFunction:
    """`f(odd, args, columns, quads)` gives a token's float32 results as [half][strip]; fused, in half 0."""
    plain, fused = spec.plain, spec.op == "gate_up_swiglu"

    @device
    def project(strip: int, half: int, odd: int, columns: Columns, quads: tuple[Quad, ...]) -> float:
        column = columns[half][strip]
        scaled = multiply(quads[strip][2 * half + odd], column.factor)
        return scaled if plain else add(scaled, column.bias)

    @device
    def activate(strip: int, args: GemmArguments, gates: tuple[float, ...], ups: tuple[float, ...]) -> float:
        if plain:
            return plain_swiglu(gates[strip], ups[strip])
        return swiglu(gates[strip], ups[strip], args.limit, args.alpha, args.beta)

    project_strips, activate_strips = static_map(strips, project), static_map(strips, activate)

    @device
    def results(odd: int, args: GemmArguments, columns: Columns, quads: tuple[Quad, ...]) -> tuple:
        first, second = project_strips(0, odd, columns, quads), project_strips(1, odd, columns, quads)
        return activate_strips(args, first, second) if fused else first, second

    return results


@cache
def group_finisher(spec: Epilogue, strips: int) -> DeviceFunction:
    """`f(args, columns, group, quads)` scales, activates, rounds and stores one group of floats."""
    fused = spec.op == "gate_up_swiglu"
    results = token_results(spec, strips)
    write_row = _row_writer(spec, strips)

    @device
    def finish_token(
        odd: int, args: GemmArguments, columns: Columns, group: int, quads: tuple[Quad, ...]
    ) -> None:
        first, second = results(odd, args, columns, quads)
        write_row(args, columns[0], 8 * group + odd, first)
        if not fused:
            write_row(args, columns[1], 8 * group + odd, second)

    return static_map(2, finish_token)


@device
def _no_tail(args: GemmArguments) -> None:
    pass


def tail_filler(spec: Gemm, cta_threads: int) -> DeviceFunction:
    """`f(args)`: the first `cta_threads` of every block share the zeroing of rows that no expert has."""
    quantizes, two_results = spec.epilogue.dtype == "nvfp4", spec.epilogue.op == "gate_up"
    bits = 4 if quantizes else 8 * ITEM_BYTES[spec.epilogue.dtype]

    @device
    def fill(args: GemmArguments, out: int, scales: int) -> None:
        row_halves, blocks = u64(args.n) * u64(bits) // u64(16), u64(threads.cta_count())
        mine = (u64(threads.split_rank()) * blocks + threads.cta_index()) * u64(cta_threads)
        half = u64(end_row(args, args.experts)) * row_halves + mine + threads.thread_index()
        while half < u64(args.zeroed_end) * row_halves:
            store_half(out + u64(2) * half, 0)
            if quantizes and half % u64(4) == 0:
                store_byte(scales + half // u64(4), args.zero_scale)
            half += blocks * threads.split_count() * u64(cta_threads)

    @device
    def fill_tail(args: GemmArguments) -> None:
        fill(args, args.out0, args.out_scales0)
        if two_results:
            fill(args, args.out1, args.out_scales1)

    return fill_tail if spec.grouped else _no_tail
