"""The sums of a split K meet in shared memory, and are added in ascending order.

So the bits never vary, and nothing passes through global memory.
"""

from functools import cache

from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.ptx.arithmetic import add, advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators, Quad
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, static_map, u32

Batch = tuple[Accumulators, ...]  # [group][strip]

_LOADS_IN_FLIGHT = 8  # another block's memory is slow to answer; half as many with half the registers


@cache
def publisher(tile: Tile) -> DeviceFunction:
    """`f(this thread's address, sums)`. They lie as [strip][group][thread][4]."""
    quad_bytes = 16 * tile.consumer_threads

    @device
    def publish(i: int, address: int, sums: Accumulators) -> None:
        memory.store_shared_4f(address + i * quad_bytes, sums[i])

    return static_map(tile.acc_registers // 4, publish)


@device
def _add_quads(strip: int, totals: Accumulators, more: Accumulators) -> Quad:
    (a, b, c, d), (e, f, g, h) = totals[strip], more[strip]
    return add(a, e), add(b, f), add(c, g), add(d, h)


def batch_adder(tile: Tile, batch: int, load_part: DeviceFunction) -> DeviceFunction:
    """`f(first group, this thread's address, parts)` gives the totals as [group][strip].

    `load_part(address, part, exists)` gives -0 where there is none, since adding that changes no bit.
    """
    groups, quad_bytes = tile.warp_tokens // 8, 16 * tile.consumer_threads
    ragged = groups % batch != 0
    together = max(min(_LOADS_IN_FLIGHT // tile.ctas_per_sm // (batch * tile.strips), tile.max_split - 1), 1)

    @device
    def load_quad(strip: int, group: int, mine: int, part: int, parts: int) -> Quad:
        exists = (part < parts) & (group < groups) if ragged else part < parts
        return load_part(mine + (strip * groups + group) * quad_bytes, part, exists)

    load_strips, add_strips = static_map(tile.strips, load_quad), static_map(tile.strips, _add_quads)

    @device
    def load_group(i: int, first_group: int, mine: int, part: int, parts: int) -> Accumulators:
        return load_strips(u32(first_group + i), mine, part, parts)

    @device
    def add_group(i: int, totals: Batch, more: Batch) -> Accumulators:
        return add_strips(totals[i], more[i])

    load_groups, add_groups = static_map(batch, load_group), static_map(batch, add_group)

    @device
    def add_part(i: int, totals: Batch, first_group: int, mine: int, part: int, parts: int) -> Batch:
        return add_groups(totals, load_groups(first_group, mine, u32(part + i), parts))

    add_parts = static_fold(together, add_part)

    @device
    def add_up(first_group: int, mine: int, parts: int) -> Batch:
        totals, part = load_groups(first_group, mine, u32(0), parts), u32(1)
        while True:
            totals, part = add_parts(totals, first_group, mine, part, parts), advance(part, together)
            if part >= parts:
                return totals

    return add_up
