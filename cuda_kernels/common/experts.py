"""Finds an expert's rows from `expert_offsets`, on the GPU.

`args` is any record with `offsets`, `experts` and `m`. The offsets were never checked, so they are clamped:
bad ones give overlapping groups, but never a row outside x.
"""

from typing import Any, NamedTuple

from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.runtime.numba_glue import device, i32, static_fold, u32, u64


class Group(NamedTuple):
    """One expert's rows of x, and the token tiles that cover them."""

    expert: int
    begin: int  # the first row
    end: int  # the row after the last
    first_tile: int  # the number of token tiles that the experts before it have
    tiles: int


@device
def end_row(args: Any, expert: int) -> int:
    """Returns the row after an expert's last. It is 0 for expert -1, and the last expert's for any beyond."""
    given = memory.load_word(args.offsets + u64(4) * u64(min(u32(expert), u32(args.experts - 1))))
    return u32(0) if i32(expert) < 0 else min(u32(max(i32(given), i32(0))), args.m)


@device
def expert_of(args: Any, row: int) -> int:
    """Returns a row's expert, found by bisection, or `args.experts` for a row after the last group."""
    low, high = u32(0), args.experts
    while low < high:
        middle = u32((low + high) >> 1)
        if end_row(args, middle) <= row:
            low = u32(middle + 1)
        else:
            high = middle
    return low


@device
def _own_group(args: Any, first_expert: int, tokens: int) -> Group:
    """Returns the group of expert `first_expert + lane`, so that a warp looks at 32 experts at a time."""
    expert = u32(first_expert + (threads.thread_index() & 31))
    begin = end_row(args, u32(expert - 1))
    end = max(begin, end_row(args, expert))
    return Group(expert, begin, end, u32(0), u32(u32(end - begin + tokens - 1) // u32(tokens)))


@device
def _add_lower_lanes(i: int, total: int) -> int:
    lower = threads.from_lower_lane(total, 1 << i)
    return u32(total + lower) if threads.thread_index() & 31 >= 1 << i else total


_scan = static_fold(5, _add_lower_lanes)


@device
def running_total(count: int) -> int:
    """Returns the sum of `count` over this lane and the lanes below it."""
    return _scan(u32(count))


@device
def _add_tiles(i: int, count: int, args: Any, first_expert: int, tokens: int, most: int) -> int:
    return min(u32(count + _own_group(args, u32(first_expert + 32 * i), tokens).tiles), u32(most))


_add_128_experts = static_fold(4, _add_tiles)  # The four loads overlap, and leave the offsets in L1.


@device
def count_token_tiles(args: Any, tokens: int, most: int) -> int:
    """Returns the number of token tiles of all experts. A whole warp must call it.

    The count is clamped to `most`, which only overlapping groups could exceed.
    """
    count, first_expert = u32(0), u32(0)
    while first_expert < args.experts:
        count = _add_128_experts(count, args, first_expert, tokens, most)
        first_expert = advance(first_expert, 128)
    return min(threads.warp_sum(count), u32(most))


@device
def find_group(args: Any, tokens: int, token_tile: int) -> Group:
    """Returns the group that has this token tile. A whole warp must call it.

    The group is empty if the experts have too few tiles.
    """
    first_expert, before = u32(0), u32(0)
    while first_expert < args.experts:
        own = _own_group(args, first_expert, tokens)
        here = threads.warp_sum(own.tiles)
        if token_tile - before < here:
            first_tile = u32(before + running_total(own.tiles) - own.tiles)
            lane = u32(threads.count_lanes(first_tile <= token_tile) - 1)
            return Group(
                u32(first_expert + lane),
                threads.from_lane(own.begin, lane),
                threads.from_lane(own.end, lane),
                threads.from_lane(first_tile, lane),
                threads.from_lane(own.tiles, lane),
            )
        first_expert, before = u32(first_expert + 32), u32(before + here)
    return Group(u32(0), u32(0), u32(0), u32(token_tile), u32(1))
