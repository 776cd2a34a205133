"""The end of a tile: the parts of a split K are added up, and the epilogue runs on the totals.

Parts meet in shared memory and are added in ascending order, so the bits never vary, and nothing
passes through global memory. They overwrite the ring, so a block that splits has only one tile.
"""

from functools import cache
from typing import Any, NamedTuple

from nvfp4.cuda_kernels import pipeline
from nvfp4.cuda_kernels.epilogue import Columns, Quad, column_finder, group_finisher, tail_filler
from nvfp4.cuda_kernels.microblocks import batch_groups, batch_quantizer
from nvfp4.cuda_kernels.pipeline import Ring
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import add
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, static_map, u32
from nvfp4.cuda_kernels.scheduler import Share, job_finder
from nvfp4.cuda_kernels.specs import Matmul, MatmulArguments
from nvfp4.cuda_kernels.tiles import Tile

Sums = tuple[Quad, ...]


class Place(NamedTuple):
    """Where a warp's sums begin in a tile."""

    token: int
    panel: int
    strip: int


def _batch_finisher(spec: Matmul, float_groups: int) -> tuple[int, DeviceFunction]:
    """How many groups make a batch, and `f(args, columns, first group, quads[group][strip])`."""
    if spec.epilogue.dtype == "nvfp4":
        return batch_groups(spec), batch_quantizer(spec)
    batch = min(spec.tile.warp_tokens // 8, float_groups)
    finish_group = group_finisher(spec.epilogue, spec.tile.strips)

    @device
    def finish_one(i: int, args: MatmulArguments, columns: Columns, first_group: int, quads: tuple) -> None:
        finish_group(args, columns, first_group + i, quads[i])

    return batch, static_map(batch, finish_one)


def lone_finisher(spec: Matmul) -> DeviceFunction:
    """`f(args, columns, sums, tokens left in x)`, when K is whole."""
    groups, (batch, finish_batch) = spec.tile.warp_tokens // 8, _batch_finisher(spec, 2)

    @device
    def quad(strip: int, group: int, sums: Sums) -> Quad:
        return sums[strip * groups + group]

    quads = static_map(spec.tile.strips, quad)

    @device
    def group_quads(i: int, first_group: int, sums: Sums) -> tuple[Quad, ...]:
        return quads(first_group + i, sums)

    batch_quads = static_map(batch, group_quads)

    @device
    def finish_if_any(i: int, args: MatmulArguments, columns: Columns, sums: Sums, tokens_left: int) -> None:
        # Without the branch ptxas starts all the activations at once, and spills or stores in one burst.
        if 8 * batch * i < tokens_left:
            finish_batch(args, columns, batch * i, batch_quads(batch * i, sums))

    return static_map(groups // batch, finish_if_any)


@cache
def _publisher(tile: Tile) -> DeviceFunction:
    """`f(this thread's address, sums)`. They lie as [strip][group][thread][4]."""
    quad_bytes = 16 * tile.sum_threads

    @device
    def publish(i: int, address: int, sums: Sums) -> None:
        memory.store_shared_4f(address + i * quad_bytes, sums[i])

    return static_map(tile.sums // 4, publish)


def _total_finisher(spec: Matmul, load_part: DeviceFunction) -> DeviceFunction:
    """`f(args, columns, this thread's address, part, parts)`: the parts take turns at the batches."""
    tile = spec.tile
    groups, quad_bytes = tile.warp_tokens // 8, 16 * tile.sum_threads

    @device
    def total(strip: int, group: int, mine: int, parts: int) -> Quad:
        address = u32(mine + (strip * groups + group) * quad_bytes)
        a, b, c, d = load_part(address, 0)
        part = u32(1)
        while part < parts:
            more = load_part(address, part)
            a, b, c, d = add(a, more[0]), add(b, more[1]), add(c, more[2]), add(d, more[3])
            part = u32(part + 1)
        return a, b, c, d

    totals, (batch, finish_batch) = static_map(tile.strips, total), _batch_finisher(spec, 1)

    @device
    def group_totals(i: int, first_group: int, mine: int, parts: int) -> tuple[Quad, ...]:
        return totals(first_group + i, mine, parts)

    batch_totals = static_map(batch, group_totals)

    @device
    def finish_totals(args: MatmulArguments, columns: Columns, mine: int, part: int, parts: int) -> None:
        group = u32(part * batch)
        while group < groups:
            finish_batch(args, columns, group, batch_totals(group, mine, parts))
            group = u32(group + parts * batch)

    return finish_totals


def cluster_finisher(spec: Matmul) -> DeviceFunction:
    """As `lone_finisher`, for all the threads with sums in a cluster that may have split K."""
    finish_alone, sum_threads = lone_finisher(spec), spec.tile.sum_threads
    if spec.tile.max_split == 1:
        return finish_alone
    publish, finish_totals = _publisher(spec.tile), _total_finisher(spec, memory.load_cluster_4f)

    @device
    def finish(args: MatmulArguments, columns: Columns, sums: Sums, tokens_left: int) -> None:
        if threads.cluster_size() == 1:
            finish_alone(args, columns, sums, tokens_left)
            return
        mine = u32(memory.shared_base() + 16 * threads.thread_index())
        threads.partial_sync(sum_threads)  # other warps may still be reading the ring
        publish(mine, sums)
        threads.shared_release_fence()
        threads.cluster_sync()
        finish_totals(args, columns, mine, threads.cluster_rank(), threads.cluster_size())
        threads.cluster_sync()  # a block's shared memory must outlive its readers

    return finish


def team_finisher(spec: Matmul) -> DeviceFunction:
    """`f(args, columns, sums, team, teams that had a part of K)`, for a whole block."""
    ring_bytes, sum_threads = spec.tile.ring_bytes, spec.tile.sum_threads

    @device
    def load_part(address: int, team: int) -> Quad:
        return memory.load_shared_4f(address + team * ring_bytes)

    publish, finish_totals = _publisher(spec.tile), _total_finisher(spec, load_part)

    @device
    def finish(args: MatmulArguments, columns: Columns, sums: Sums, team: int, parts: int) -> None:
        mine = u32(memory.shared_base() + 16 * (threads.thread_index() % sum_threads))
        threads.block_sync()  # other warps may still be reading the ring
        publish(mine + team * ring_bytes, sums)
        threads.block_sync()
        if team < parts:
            finish_totals(args, columns, mine, team, parts)

    return finish


def tile_walker(spec: Matmul, multiply_tile: DeviceFunction) -> DeviceFunction:
    """`f(args, share, ring, place, source)`: a warp takes the block's tiles in turn, and finishes each.

    `sums, slot = multiply_tile(share, ring, slot, source, lane)` is the architecture's own part.
    """
    panels, find_job, fill_tail = spec.tile.panels, job_finder(spec), tail_filler(spec, spec.tile.sum_threads)
    find_columns = column_finder(spec.epilogue, spec.tile.strips, spec.grouped)
    finish = cluster_finisher(spec)

    @device
    def walk(args: MatmulArguments, share: Share, ring: Ring, place: Place, source: Any) -> None:
        lane, slot, index = u32(threads.thread_index() & 31), pipeline.first_slot(), share.first
        threads.wait_for_previous_kernel()
        fill_tail(args)
        while index < share.end:
            sums, slot = multiply_tile(share, ring, slot, source, lane)
            job = find_job(args, index)  # only now, since the main loop has no register to spare
            token = u32(job.token + place.token)
            columns = find_columns(args, job, token, job.row_tile * panels + place.panel, place.strip, lane)
            finish(args, columns, sums, i32(job.token_end - token))
            index = u32(index + share.stride)

    return walk
