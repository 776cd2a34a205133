"""Adds up the accumulators of split-K. They meet in shared memory, and are added in ascending order.

So the bits never vary, and nothing passes through global memory.
"""

from collections.abc import Callable
from typing import Protocol

from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.ptx.arithmetic import add, advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators, Quad
from nvfp4.cuda_kernels.runtime.numba_glue import device, static_fold, static_map, u32

Batch = tuple[Accumulators, ...]  # the quads of a few octets, as [octet][strip]

_LOADS_IN_FLIGHT = 8  # Another CTA's memory is slow to answer. Two CTAs on an SM have registers for half.


class LoadSplit(Protocol):
    """Loads one quad of one split. If it does not exist, it gives -0, since adding that changes no bit."""

    def __call__(self, address: int, split: int, exists: bool) -> Quad: ...


def make_publish(tile: Tile) -> Callable[[int, Accumulators], None]:
    """Builds `f(this thread's address, acc)`, which stores accumulators as [strip][octet][thread][4]."""
    quad_bytes = 16 * tile.consumer_threads

    @device
    def publish(i: int, address: int, acc: Accumulators) -> None:
        memory.store_shared_4f(address + i * quad_bytes, acc[i])

    return static_map(tile.acc_registers // 4, publish)


@device
def _add_quads(strip: int, totals: Accumulators, more: Accumulators) -> Quad:
    (a, b, c, d), (e, f, g, h) = totals[strip], more[strip]
    return add(a, e), add(b, f), add(c, g), add(d, h)


def make_add_up(tile: Tile, batch: int, load_split: LoadSplit) -> Callable[[int, int, int], Batch]:
    """Builds `f(first octet, this thread's address, splits)`, which returns the totals of `batch` octets."""
    octets, quad_bytes = tile.warp_tokens // 8, 16 * tile.consumer_threads
    ragged = octets % batch != 0
    together = max(min(_LOADS_IN_FLIGHT // tile.ctas_per_sm // (batch * tile.strips), tile.max_split - 1), 1)

    @device
    def load_quad(strip: int, octet: int, mine: int, split: int, splits: int) -> Quad:
        exists = (split < splits) & (octet < octets) if ragged else split < splits
        return load_split(mine + (strip * octets + octet) * quad_bytes, split, exists)

    load_strips, add_strips = static_map(tile.strips, load_quad), static_map(tile.strips, _add_quads)

    @device
    def load_octet(i: int, first_octet: int, mine: int, split: int, splits: int) -> Accumulators:
        return load_strips(u32(first_octet + i), mine, split, splits)

    @device
    def add_octet(i: int, totals: Batch, more: Batch) -> Accumulators:
        return add_strips(totals[i], more[i])

    load_octets, add_octets = static_map(batch, load_octet), static_map(batch, add_octet)

    @device
    def add_split(i: int, totals: Batch, first_octet: int, mine: int, split: int, splits: int) -> Batch:
        return add_octets(totals, load_octets(first_octet, mine, u32(split + i), splits))

    add_splits = static_fold(together, add_split)

    @device
    def add_up(first_octet: int, mine: int, splits: int) -> Batch:
        totals, split = load_octets(first_octet, mine, u32(0), splits), u32(1)
        while True:
            totals, split = add_splits(totals, first_octet, mine, split, splits), advance(split, together)
            if split >= splits:
                return totals

    return add_up
