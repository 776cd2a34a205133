"""Runs one chosen tile, on a GPU or in the emulator."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest

from nvfp4._backends import select
from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host.families import FAMILIES, SM80, SM90, SM90_FP8, SM100, SM100_F16, SM120
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from tests.cuda_kernels.variants import turns_of, variants_of
from tests.support import EMULATED

TILES = {name: family.tiles for name, family in FAMILIES.items()}
PLANNED = [name for name in FAMILIES if name not in ("sm90_teams", "sm90_pair")]  # sm90 picks their tiles.
# A test that needs only one tile of a family takes this one, which is quick to build and to emulate.
SMALL_TILES = {
    "sm80": SM80.tile("8x128x256"),
    "sm90": SM90.tile("16x128x256"),
    "sm90_teams": FAMILIES["sm90_teams"].tile("8x32x128"),
    "sm90_pair": FAMILIES["sm90_pair"].tile("128x256x128"),
    "sm90_fp8": SM90_FP8.tile("16x128x256"),
    "sm100": SM100.tile("16x128x256"),
    "sm100_f16": SM100_F16.tile("64x128x128"),
    "sm120": SM120.tile("16x64x256"),
}
# These have one strip, several teams and two strips. The layouts' readers know no more of a tile than that.
SOME_PORTABLE = SM80.tile("8x128x256"), SM80.tile("16x32x128"), SM80.tile("64x128x64")


class Rig(NamedTuple):
    backend: str  # whose layout the weights have
    tile: Tile
    emulated: bool = True
    seed: int = 0
    target: str | None = None
    sms: int = 3  # so that small shapes give each CTA several tiles
    split_k: int = 1  # for calls that name none

    @property
    def x_dtypes(self):
        if isinstance(self.tile, BlockScaledTile):
            return ["nvfp4"]
        return ["bfloat16", "float16"] + (["nvfp4"] if self.tile.family == self.backend else [])

    def usual_k(self, k):
        """Returns the next K that takes the usual path, which for a block-scaled tile reads x in place."""
        return k + -k % 64 if isinstance(self.tile, BlockScaledTile) else k

    def device(self):
        if not self.emulated:
            return select.gpus()[0]
        from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

        return EmulatedGpu(self.target or BACKENDS[self.backend].targets[0], self.seed)

    def pack(self, parts, bias=None):
        from nvfp4._backends.gpu.weights import PinnedWeights

        biases = None if bias is None else list(np.float32(bias).reshape(len(parts), *parts[0].shape[:-1]))
        w = PinnedWeights(self.backend, self.device(), parts, self.tile, biases, sms=self.sms)
        w.split_k = self.split_k
        return w

    def __str__(self):
        return f"{'emulated-' * self.emulated}{self.backend}-{self.tile.family}-{self.tile}"


# Hopper runs the portable kernel on Blackwell's layouts too, which checks them on real hardware.
_HOSTS = ("sm90", "sm100", "sm120")


def on_a_gpu_and_emulated(backend, tile):
    """Yields the tile's two rigs, each with its marks."""
    hosts = (backend,) if tile.backend == backend else _HOSTS
    yield Rig(backend, tile, emulated=False), [pytest.mark.gpu(*hosts)]
    yield Rig(backend, tile), EMULATED


def rigs(experts=False, short=False):
    """Yields each backend's own tiles, and some portable ones on Blackwell's layouts, with their marks."""
    for family in FAMILIES.values():
        backend, borrowed = family.tiles[0].backend, SOME_PORTABLE if family.block_scaled else ()
        for tile in family.tiles + family.short_tiles * short + borrowed:
            if tile.takes_experts or not experts:
                yield from on_a_gpu_and_emulated(backend, tile)


def each_rig(**options):
    return pytest.mark.parametrize(
        "rig", [pytest.param(rig, marks=marks, id=str(rig)) for rig, marks in rigs(**options)]
    )


def rigs_and_variants():
    """Yields each rig with each of its variants, and its marks.

    A short or a borrowed tile differs little from one that runs with every option, so it takes one or two.
    A short one prefers the options that none before it has had.
    """
    had = defaultdict(set)
    for rig, marks in rigs(short=True):
        if rig.tile.backend == rig.backend and rig.tile in TILES[rig.tile.family]:
            variants = variants_of(rig.tile)
        else:
            turns, seen = turns_of(rig.tile, f"{rig.backend} {rig.tile}"), had[rig.tile.family, rig.emulated]
            if rig.backend == "sm90":
                variants = [min(turns, key=lambda turn, seen=seen: len(seen & {*enumerate(turn)}))]
                seen.update(enumerate(variants[0]))
            else:
                variants = list(filter(_reads_slabs, turns))[:2]
        for variant in variants:
            yield rig, variant, marks


def _reads_slabs(variant):
    """Says whether the portable kernel would read one of Blackwell's layouts for this variant."""
    return variant.format != "nf4" and variant.x_dtype != "nvfp4"
