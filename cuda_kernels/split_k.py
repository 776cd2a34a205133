"""Adds up the partial sums of a cluster that split K, through distributed shared memory.

Ranks are added in ascending order, so the bits never vary, and nothing passes through global memory.
"""

from nvfp4.cuda_kernels.epilogue import Columns, Quad
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import add
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32
from nvfp4.cuda_kernels.specs import MatmulArguments
from nvfp4.cuda_kernels.tiles import Tile


def cluster_finisher(tile: Tile, finish_group: DeviceFunction) -> DeviceFunction:
    """`f(args, columns, sums)`, for all multiplying threads. It overwrites the ring: a block has one tile."""
    groups, thread_count = tile.tokens // 8, tile.multiplier_threads
    quad_bytes = 16 * thread_count  # sums lie as [strip][group][thread][4]

    @device
    def publish(i: int, address: int, sums: tuple[Quad, ...]) -> None:
        memory.store_shared_4f(address + i * quad_bytes, sums[i])

    @device
    def total(strip: int, group: int, mine: int) -> Quad:
        address = u32(mine + (strip * groups + group) * quad_bytes)
        a, b, c, d = memory.load_cluster_4f(address, 0)
        rank = u32(1)
        while rank < threads.cluster_size():
            more = memory.load_cluster_4f(address, rank)
            a, b, c, d = add(a, more[0]), add(b, more[1]), add(c, more[2]), add(d, more[3])
            rank = u32(rank + 1)
        return a, b, c, d

    publish_all, totals = static_map(tile.sums // 4, publish), static_map(tile.strips, total)

    @device
    def finish_together(args: MatmulArguments, columns: Columns, sums: tuple[Quad, ...]) -> None:
        mine = u32(memory.shared_base() + 16 * threads.thread_index())
        threads.partial_sync(thread_count)  # other warps may still be reading the ring
        publish_all(mine, sums)
        threads.shared_release_fence()
        threads.cluster_sync()
        group = threads.cluster_rank()
        while group < groups:
            finish_group(args, columns, group, totals(group, mine))
            group = u32(group + threads.cluster_size())
        threads.cluster_sync()  # a block's shared memory must outlive its readers

    return finish_together
