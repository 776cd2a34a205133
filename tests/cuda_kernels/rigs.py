"""Runs one chosen tile, on a GPU or in the emulator."""

from typing import NamedTuple

import numpy as np
import pytest

from nvfp4._backends import select
from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host.families import FAMILIES
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from tests.support import EMULATED

TILES = {name: family.tiles for name, family in FAMILIES.items()}


class Rig(NamedTuple):
    backend: str  # whose layout the weights have
    tile: Tile
    emulated: bool = True
    seed: int = 0
    target: str | None = None
    sms: int = 3  # so that small shapes give each CTA several tiles

    @property
    def x_dtypes(self):
        if isinstance(self.tile, BlockScaledTile):
            return ["nvfp4"]
        return ["bfloat16", "float16"] + (["nvfp4"] if self.tile.family == self.backend else [])

    def device(self):
        if not self.emulated:
            return select.gpus()[0]
        from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

        return EmulatedGpu(self.target or BACKENDS[self.backend].targets[0], self.seed)

    def pack(self, parts, bias=None):
        from nvfp4._backends.gpu.weights import PinnedWeights

        biases = None if bias is None else list(np.float32(bias).reshape(len(parts), *parts[0].shape[:-1]))
        return PinnedWeights(self.backend, self.device(), parts, self.tile, biases, sms=self.sms)

    def __str__(self):
        return f"{'emulated-' * self.emulated}{self.backend}-{self.tile.family}-{self.tile}"


# Hopper runs the portable kernel on Blackwell's layouts too, which checks them on real hardware.
_HOSTS = ("sm90", "sm100", "sm120")


def rigs(borrowed=TILES["sm80"], experts=False):
    """Each backend's own tiles, and these portable ones on Blackwell's layouts, each with its marks."""
    for backend in TILES:
        for tile in TILES[backend] + (tuple(borrowed) if BACKENDS[backend].layout.block_scaled else ()):
            if experts and not tile.takes_experts:
                continue
            hosts = (backend,) if tile.family == backend else _HOSTS
            yield Rig(backend, tile, emulated=False), [pytest.mark.gpu(*hosts)]
            yield Rig(backend, tile), EMULATED


def each_rig(**options):
    return pytest.mark.parametrize(
        "rig", [pytest.param(rig, marks=marks, id=str(rig)) for rig, marks in rigs(**options)]
    )


def each_rig_and_x(**options):
    cases = [
        pytest.param(rig, x_dtype, marks=marks, id=f"{rig}-{x_dtype}")
        for rig, marks in rigs(**options)
        for x_dtype in rig.x_dtypes
    ]
    return pytest.mark.parametrize(("rig", "x_dtype"), cases)
