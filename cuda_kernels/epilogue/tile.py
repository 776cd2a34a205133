"""The end of a tile: the epilogue runs on its sums, or on the totals of a split K.

The parts of a split overwrite the ring, so a block that splits has only one tile.
"""

from nvfp4.cuda_kernels.epilogue.split_k import Batch, batch_adder, publisher
from nvfp4.cuda_kernels.epilogue.store import Columns, group_finisher
from nvfp4.cuda_kernels.epilogue.store_nvfp4 import batch_groups, block_gatherer, block_writer
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.mma import Accumulators, Quad
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, static_fold, static_map, u32


def _batch_finisher(spec: Gemm, float_groups: int) -> tuple[int, DeviceFunction]:
    """How many groups make a batch, and `f(args, columns, first group, batch)`."""
    if spec.epilogue.dtype == "nvfp4":
        gather, write = block_gatherer(spec), block_writer(spec)

        @device
        def quantize(args: GemmArguments, columns: Columns, first_group: int, quads: Batch) -> None:
            write(args, columns, first_group, gather(args, columns, quads))

        return batch_groups(spec), quantize
    batch = min(spec.tile.warp_tokens // 8, float_groups)
    finish_group = group_finisher(spec.epilogue, spec.tile.strips)

    @device
    def finish_one(i: int, args: GemmArguments, columns: Columns, first_group: int, quads: Batch) -> None:
        finish_group(args, columns, first_group + i, quads[i])

    return batch, static_map(batch, finish_one)


def _batch_picker(tile: Tile, batch: int) -> DeviceFunction:
    """`f(first group, sums)` gives a Batch. Past the tile's end it repeats the last group."""
    groups = tile.warp_tokens // 8

    @device
    def quad(strip: int, group: int, sums: Accumulators) -> Quad:
        return sums[strip * groups + min(group, groups - 1)]

    quads = static_map(tile.strips, quad)

    @device
    def group_quads(i: int, first_group: int, sums: Accumulators) -> Accumulators:
        return quads(first_group + i, sums)

    return static_map(batch, group_quads)


def _overlapping_quantizer(spec: Gemm) -> DeviceFunction:
    """A `lone_finisher` that quantizes each batch while the next one's blocks cross shared memory."""
    batch, gather, write = batch_groups(spec), block_gatherer(spec), block_writer(spec)
    pick, last = _batch_picker(spec.tile, batch), (spec.tile.warp_tokens // 8 - 1) // batch

    @device
    def step(i: int, blocks: tuple, args: GemmArguments, columns: Columns, sums: Accumulators) -> tuple:
        following = gather(args, columns, pick(batch * (i + 1), sums))
        write(args, columns, batch * i, blocks)
        return following

    steps = static_fold(last, step)

    @device
    def finish(args: GemmArguments, columns: Columns, sums: Accumulators, tokens: int) -> None:
        write(args, columns, batch * last, steps(gather(args, columns, pick(0, sums)), args, columns, sums))

    return finish


def lone_finisher(spec: Gemm) -> DeviceFunction:
    """`f(args, columns, sums, how many of the warp's tokens exist)`, when K is whole."""
    if spec.gathers_scales:
        return _overlapping_quantizer(spec)
    batch, finish_batch = _batch_finisher(spec, 2)
    pick = _batch_picker(spec.tile, batch)

    @device
    def finish_if_any(i: int, args: GemmArguments, columns: Columns, sums: Accumulators, tokens: int) -> None:
        # Without the branch ptxas starts all the activations at once, and spills or stores in one burst.
        if 8 * batch * i < tokens:
            finish_batch(args, columns, batch * i, pick(batch * i, sums))

    return static_map(-(-spec.tile.warp_tokens // (8 * batch)), finish_if_any)


def _total_finisher(spec: Gemm, load_part: DeviceFunction) -> DeviceFunction:
    """`f(args, columns, this thread's address, part, parts, tokens)`: the parts take turns at the batches."""
    batch, finish_batch = _batch_finisher(spec, 2 if spec.tile.strips == 1 and spec.tile.tokens > 64 else 1)
    add_up = batch_adder(spec.tile, batch, load_part)

    @device
    def finish_totals(
        args: GemmArguments, columns: Columns, mine: int, part: int, parts: int, tokens: int
    ) -> None:
        group = u32(part * batch)
        while i32(8 * group) < tokens:
            finish_batch(args, columns, group, add_up(group, mine, parts))
            group = u32(group + parts * batch)

    return finish_totals


def cluster_finisher(spec: Gemm) -> DeviceFunction:
    """As `lone_finisher`, for all the threads with sums in a cluster that may have split K."""
    finish_alone, consumer_threads = lone_finisher(spec), spec.tile.consumer_threads
    if spec.tile.max_split == 1:
        return finish_alone
    publish, finish_totals = publisher(spec.tile), _total_finisher(spec, memory.load_cluster_4f_if)

    @device
    def finish(args: GemmArguments, columns: Columns, sums: Accumulators, tokens: int) -> None:
        if threads.split_count() == 1:
            finish_alone(args, columns, sums, tokens)
            return
        mine = u32(memory.shared_base() + 16 * threads.thread_index())
        threads.partial_sync(consumer_threads)  # other warps may still be reading the ring
        publish(mine, sums)
        threads.shared_release_fence()
        threads.cluster_sync()
        finish_totals(args, columns, mine, threads.split_rank(), threads.split_count(), tokens)
        threads.cluster_sync()  # a block's shared memory must outlive its readers

    return finish


def team_finisher(spec: Gemm) -> DeviceFunction:
    """`f(args, columns, sums, tokens, team, teams that had a part of K)`, for a whole block."""
    ring_bytes, consumer_threads = spec.tile.ring_bytes, spec.tile.consumer_threads

    @device
    def load_part(address: int, team: int, exists: bool) -> Quad:
        return memory.load_shared_4f_if(address + team * ring_bytes, exists)

    publish, finish_totals = publisher(spec.tile), _total_finisher(spec, load_part)

    @device
    def finish(
        args: GemmArguments, columns: Columns, sums: Accumulators, tokens: int, team: int, parts: int
    ) -> None:
        mine = u32(memory.shared_base() + 16 * (threads.thread_index() % consumer_threads))
        threads.cta_sync()  # other warps may still be reading the ring
        publish(mine + team * ring_bytes, sums)
        threads.cta_sync()
        if team < parts:
            finish_totals(args, columns, mine, team, parts, tokens)

    return finish
