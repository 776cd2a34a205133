"""From a warp's float32 sums to results in memory, for any kernel that multiplies panels by tokens.

Work comes in *groups* of 8 tokens. For each of its strips a thread has a *quad* of sums: half 0 at two
neighbouring tokens, then half 1 at the same two. Its two strips are neighbouring columns.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.activation import plain_swiglu, swiglu
from nvfp4.cuda_kernels.ptx.arithmetic import add, multiply
from nvfp4.cuda_kernels.ptx.memory import load_float, store_results
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, i32, static_map, u32, u64
from nvfp4.cuda_kernels.specs import ITEM_BYTES, Epilogue, MatmulArguments

Quad = tuple[float, float, float, float]


class Column(NamedTuple):
    """What one thread needs to finish one weight row."""

    address: int  # of the result at the thread's first token
    tokens: int  # that exist from there on; 0 if the row is padding
    factor: float
    bias: float


Columns = tuple[tuple[Column, ...], tuple[Column, ...]]  # [half][strip]


def column_finder(spec: Epilogue, strips: int) -> DeviceFunction:
    """`f(args, first token, panel, first strip, lane)` gives the thread's Columns."""
    item_bytes, paired, plain = ITEM_BYTES[spec.dtype], spec.op != "gemm", spec.plain
    two_results = spec.op == "gate_up"

    @device
    def find_one(
        strip: int, half: int, args: MatmulArguments, token: int, first: int, factor: float
    ) -> Column:
        column = u32(first + strip + (0 if paired else 16 * half))
        exists = column < args.n
        bias = f32(-0.0)  # adding it changes no bit
        if not plain and exists and args.bias != 0:
            bias = load_float(args.bias + u64(4 * (column + (half * args.n if paired else 0))))
        out = args.out1 if two_results and half == 1 else args.out0
        address = u64(out + u64(item_bytes) * (u64(token) * args.n + column))
        return Column(address, i32(args.m - token) if exists else i32(0), factor, bias)

    find_half = static_map(strips, find_one)

    @device
    def find_columns(args: MatmulArguments, first_token: int, panel: int, strip: int, lane: int) -> Columns:
        token = u32(first_token + 2 * (lane & 3))
        first = u32(panel * (16 if paired else 32) + 2 * (lane >> 2) + strip)
        x_multiplier = load_float(args.x_multiplier) if args.x_multiplier != 0 else f32(1)
        return (
            find_half(0, args, token, first, multiply(x_multiplier, args.multiplier0)),
            find_half(1, args, token, first, multiply(x_multiplier, args.multiplier1)),
        )

    return find_columns


def _row_writer(spec: Epilogue, strips: int) -> DeviceFunction:
    """`f(args, columns, token, values)` stores one token's value for each strip."""
    together = spec.aligned and strips == 2
    store, item_bytes = store_results(spec.dtype, 2 if together else 1), ITEM_BYTES[spec.dtype]

    @device
    def write(
        strip: int, args: MatmulArguments, columns: tuple[Column, ...], token: int, values: tuple[float, ...]
    ) -> None:
        column = columns[strip]
        address = column.address + u64(args.n) * u64(u32(token * item_bytes))
        if together:
            store(address, values, token, column.tokens)
        else:
            store(address, values[strip], token, column.tokens)

    return static_map(1 if together else strips, write)


def group_finisher(spec: Epilogue, strips: int) -> DeviceFunction:
    """`f(args, columns, group, quads)` scales, activates, rounds and stores one group."""
    plain, fused, write_row = spec.plain, spec.op == "gate_up_swiglu", _row_writer(spec, strips)

    @device
    def project(strip: int, half: int, odd: int, columns: Columns, quads: tuple[Quad, ...]) -> float:
        column = columns[half][strip]
        scaled = multiply(quads[strip][2 * half + odd], column.factor)
        return scaled if plain else add(scaled, column.bias)

    @device
    def activate(
        strip: int, args: MatmulArguments, gates: tuple[float, ...], ups: tuple[float, ...]
    ) -> float:
        if plain:
            return plain_swiglu(gates[strip], ups[strip])
        return swiglu(gates[strip], ups[strip], args.limit, args.alpha, args.beta)

    project_strips, activate_strips = static_map(strips, project), static_map(strips, activate)

    @device
    def finish_token(
        odd: int, args: MatmulArguments, columns: Columns, group: int, quads: tuple[Quad, ...]
    ) -> None:
        first, second = project_strips(0, odd, columns, quads), project_strips(1, odd, columns, quads)
        token = 8 * group + odd
        if fused:
            write_row(args, columns[0], token, activate_strips(args, first, second))
        else:
            write_row(args, columns[0], token, first)
            write_row(args, columns[1], token, second)

    return static_map(2, finish_token)
