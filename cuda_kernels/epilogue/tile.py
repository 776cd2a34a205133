"""The end of a tile: the epilogue runs on its accumulators, or on their totals over the splits of K.

Split-K overwrites the ring with accumulators, so a CTA that splits has only one tile.
"""

from typing import Protocol

from nvfp4.cuda_kernels.epilogue.split_k import Batch, LoadSplit, make_add_up, make_publish
from nvfp4.cuda_kernels.epilogue.store import Columns, make_finish_octet
from nvfp4.cuda_kernels.epilogue.store_nvfp4 import batch_octets, make_gather_blocks, make_write_blocks
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.mma import Accumulators, Quad
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, static_fold, static_map, u32
from nvfp4.reference.arrays import ceil_div


class FinishTile(Protocol):
    """Turns a warp's accumulators into stored results. `tokens` is how many of the warp's tokens exist."""

    def __call__(self, args: GemmArguments, columns: Columns, acc: Accumulators, tokens: int) -> None: ...


def make_finish_in_cluster(spec: Gemm) -> FinishTile:
    """Builds the epilogue of a kernel that may split K across a cluster. All its consumer threads call it."""
    finish_alone = make_finish_alone(spec)
    if spec.tile.max_split == 1:
        return finish_alone
    consumer_threads = spec.tile.consumer_threads
    publish = make_publish(spec.tile)
    finish_totals = _make_finish_totals(spec, memory.load_cluster_4f_if)

    @device
    def finish(args: GemmArguments, columns: Columns, acc: Accumulators, tokens: int) -> None:
        if threads.split_count() == 1:
            finish_alone(args, columns, acc, tokens)
            return
        mine = u32(memory.shared_base() + 16 * threads.thread_index())
        threads.partial_sync(consumer_threads)  # Other warps may still be reading the ring.
        publish(mine, acc)
        threads.shared_release_fence()
        threads.cluster_sync()
        finish_totals(args, columns, mine, threads.split_rank(), threads.split_count(), tokens)
        threads.cluster_sync()  # A CTA's shared memory must outlive its readers.

    return finish


def make_finish_in_teams(spec: Gemm) -> DeviceFunction:
    """Builds the epilogue of a CTA whose teams of warps split K. The whole CTA calls it."""
    ring_bytes, consumer_threads = spec.tile.ring_bytes, spec.tile.consumer_threads

    @device
    def load_split(address: int, split: int, exists: bool) -> Quad:
        return memory.load_shared_4f_if(address + split * ring_bytes, exists)

    publish = make_publish(spec.tile)
    finish_totals = _make_finish_totals(spec, load_split)

    @device
    def finish(
        args: GemmArguments, columns: Columns, acc: Accumulators, tokens: int, team: int, splits: int
    ) -> None:
        mine = u32(memory.shared_base() + 16 * (threads.thread_index() % consumer_threads))
        threads.cta_sync()  # Other warps may still be reading the ring.
        publish(mine + team * ring_bytes, acc)
        threads.cta_sync()
        if team < splits:
            finish_totals(args, columns, mine, team, splits, tokens)

    return finish


def make_finish_alone(spec: Gemm) -> FinishTile:
    """Builds the epilogue of a warp that has summed all of K."""
    if spec.gathers_scales:
        return _make_quantize_overlapped(spec)
    batch, finish_batch = _make_finish_batch(spec, 2)
    pick_batch = _make_pick_batch(spec.tile, batch)

    @device
    def finish_if_any(i: int, args: GemmArguments, columns: Columns, acc: Accumulators, tokens: int) -> None:
        # Without the branch ptxas starts all the activations at once, and spills or stores in one burst.
        if 8 * batch * i < tokens:
            finish_batch(args, columns, batch * i, pick_batch(batch * i, acc))

    return static_map(ceil_div(spec.tile.warp_tokens, 8 * batch), finish_if_any)


def _make_quantize_overlapped(spec: Gemm) -> FinishTile:
    """Builds an NVFP4 epilogue that quantizes each batch while the next one's blocks cross shared memory."""
    batch = batch_octets(spec)
    last = (spec.tile.warp_tokens // 8 - 1) // batch
    gather, write = make_gather_blocks(spec), make_write_blocks(spec)
    pick_batch = _make_pick_batch(spec.tile, batch)

    @device
    def step(i: int, blocks: tuple, args: GemmArguments, columns: Columns, acc: Accumulators) -> tuple:
        following = gather(args, columns, pick_batch(batch * (i + 1), acc))
        write(args, columns, batch * i, blocks)
        return following

    steps = static_fold(last, step)

    @device
    def finish(args: GemmArguments, columns: Columns, acc: Accumulators, tokens: int) -> None:
        first = gather(args, columns, pick_batch(0, acc))
        write(args, columns, batch * last, steps(first, args, columns, acc))

    return finish


def _make_finish_totals(spec: Gemm, load_split: LoadSplit) -> DeviceFunction:
    """Builds the epilogue on published accumulators. The splits take turns at the batches."""
    float_octets = 2 if spec.tile.strips == 1 and spec.tile.tokens > 64 else 1
    batch, finish_batch = _make_finish_batch(spec, float_octets)
    add_up = make_add_up(spec.tile, batch, load_split)

    @device
    def finish_totals(
        args: GemmArguments, columns: Columns, mine: int, split: int, splits: int, tokens: int
    ) -> None:
        octet = u32(split * batch)
        while i32(8 * octet) < tokens:
            finish_batch(args, columns, octet, add_up(octet, mine, splits))
            octet = u32(octet + splits * batch)

    return finish_totals


def _make_finish_batch(spec: Gemm, float_octets: int) -> tuple[int, DeviceFunction]:
    """Returns how many octets make a batch, and `f(args, columns, first octet, batch)`, which stores one."""
    if spec.epilogue.quantizes:
        gather, write = make_gather_blocks(spec), make_write_blocks(spec)

        @device
        def quantize(args: GemmArguments, columns: Columns, first_octet: int, quads: Batch) -> None:
            write(args, columns, first_octet, gather(args, columns, quads))

        return batch_octets(spec), quantize
    batch = min(spec.tile.warp_tokens // 8, float_octets)
    finish_octet = make_finish_octet(spec.epilogue, spec.quads)

    @device
    def finish_one(i: int, args: GemmArguments, columns: Columns, first_octet: int, quads: Batch) -> None:
        finish_octet(args, columns, first_octet + i, quads[i])

    return batch, static_map(batch, finish_one)


def _make_pick_batch(tile: Tile, batch: int) -> DeviceFunction:
    """Builds `f(first octet, acc)`, which returns a Batch. Past the tile's end it repeats the last octet."""
    octets = tile.warp_tokens // 8

    @device
    def quad(strip: int, octet: int, acc: Accumulators) -> Quad:
        return acc[strip * octets + min(octet, octets - 1)]

    quads = static_map(tile.strips, quad)

    @device
    def octet_quads(i: int, first_octet: int, acc: Accumulators) -> Accumulators:
        return quads(first_octet + i, acc)

    return static_map(batch, octet_quads)
