"""The kernel families. Each is one file of `gemm/`, and this is all that host code knows of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from nvfp4.cuda_kernels.host import operands
from nvfp4.cuda_kernels.host.layouts.slabs import FRAGMENTS, WeightLayout
from nvfp4.cuda_kernels.host.planner.choose import fastest
from nvfp4.cuda_kernels.host.planner.preferences import Preference, few_tokens, narrow_layers, sparse_experts
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, Schedule, make_schedule, planned_size
from nvfp4.cuda_kernels.host.specs import (
    BlockScaledArguments,
    Entry,
    Epilogue,
    Gemm,
    Sm80Arguments,
    Sm90Arguments,
    Sm100F16Arguments,
)
from nvfp4.cuda_kernels.host.tiles import Tile, sm80, sm90, sm100, sm120


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """One GEMM kernel, in all the forms that it is compiled in.

    Attributes:
        entry: the function that builds the kernel, and the class of its arguments.
        make_arguments: fills that class, tensor maps included, from `(device, schedule, x, w, gemm)`.
        tiles: the tiles that were designed one by one.
        short_tiles: the forms of those with fewer tokens.
        rivals: another family's tiles, which the same cost model weighs against these.
        block_scaled: whether the tensor core takes x quantized, and so no floats. Otherwise it takes 16-bit
            x, and quantized x is decoded for it first.
        adder: names the oracle's model of the tensor core, from the card's major compute capability and
            whether x is quantized.
        preferences: the measured exceptions to the planner's cost model.
    """

    entry: Entry
    make_arguments: Callable[..., tuple[Any, ...]]
    tiles: tuple[Tile, ...]
    short_tiles: tuple[Tile, ...] = ()
    rivals: tuple[Tile, ...] = ()
    block_scaled: bool = False
    adder: Callable[[int, bool], str]
    preferences: tuple[Preference, ...] = ()

    @property
    def name(self) -> str:
        return self.tiles[0].family

    @property
    def compute(self) -> str | None:
        return self.tiles[0].compute

    def takes(self, x_format: str | None, compute: str | None = None) -> bool:
        """Says whether the kernel has this arithmetic, and takes x of this format. None stands for floats."""
        return compute == self.compute and (x_format is not None or not self.block_scaled)

    def tiles_for(self, x_format: str | None) -> tuple[Tile, ...]:
        """Returns every tile that a call on x of this format can take."""
        return tuple(tile.for_x(x_format) for tile in self.tiles + self.short_tiles)

    def tile(self, name: str) -> Tile:
        """Returns the tile with this name, such as "16x128x256"."""
        tiles = {str(tile): tile for tile in self.tiles_for(None)}
        if name not in tiles:
            raise ValueError(f"the {self.name} kernel has no tile {name!r}; choose from {', '.join(tiles)}")
        return tiles[name]


def _16_bit_adder(generation: int, quantized_x: bool) -> str:
    if generation < 9:
        return "ampere"
    # For quantized x, "blackwell" would name the block-scaled adder. Its 16-bit adder equals Hopper's.
    return "hopper" if generation == 9 or quantized_x else "blackwell"


def _block_scaled_adder(generation: int, quantized_x: bool) -> str:
    return "blackwell"


SM80 = Family(
    entry=Entry("nvfp4.cuda_kernels.gemm.sm80:build", Sm80Arguments),
    make_arguments=operands.sm80_arguments,
    tiles=sm80.TILES,
    adder=_16_bit_adder,
    preferences=(sparse_experts,),
)
SM90 = Family(
    entry=Entry("nvfp4.cuda_kernels.gemm.sm90:build", Sm90Arguments),
    make_arguments=operands.sm90_arguments,
    tiles=sm90.TILES,
    short_tiles=sm90.SHORT_TILES,
    rivals=sm90.PAIR_TILES,
    adder=_16_bit_adder,
    preferences=(sparse_experts, narrow_layers),
)
SM90_TEAMS = replace(SM80, tiles=sm90.TEAMS_TILES, preferences=())
SM90_PAIR = replace(SM90, tiles=sm90.PAIR_TILES, short_tiles=(), rivals=(), preferences=())
SM90_FP8 = replace(SM90, tiles=sm90.FP8_TILES, short_tiles=sm90.FP8_SHORT_TILES, rivals=(), preferences=())
SM100 = Family(
    entry=Entry("nvfp4.cuda_kernels.gemm.sm100:build", BlockScaledArguments),
    make_arguments=operands.block_scaled_arguments,
    tiles=sm100.TILES,
    block_scaled=True,
    adder=_block_scaled_adder,
)
SM100_F16 = Family(
    entry=Entry("nvfp4.cuda_kernels.gemm.sm100_f16:build", Sm100F16Arguments),
    make_arguments=operands.sm100_f16_arguments,
    tiles=sm100.F16_TILES,
    adder=_16_bit_adder,
    preferences=(sparse_experts, few_tokens),
)
SM120 = Family(
    entry=Entry("nvfp4.cuda_kernels.gemm.sm120:build", BlockScaledArguments),
    make_arguments=operands.block_scaled_arguments,
    tiles=sm120.TILES,
    block_scaled=True,
    adder=_block_scaled_adder,
)
FAMILIES = {
    family.name: family for family in (SM80, SM90, SM90_TEAMS, SM90_PAIR, SM90_FP8, SM100, SM100_F16, SM120)
}


def gemm_spec(
    tile: Tile,
    x_dtype: str,
    epilogue: Epilogue,
    layout: WeightLayout = FRAGMENTS,
    grouped: bool = False,
    x_in_place: bool = False,
    one_multiply: bool = False,
) -> Gemm:
    """Returns the spec of the tile's kernel. Only the portable kernel reads more than one layout."""
    entry = FAMILIES[tile.family].entry
    return Gemm(entry, tile, x_dtype, epilogue, layout, grouped, x_in_place, one_multiply=one_multiply)


@lru_cache(maxsize=4096)
def choose_schedule(problem: Problem, card: Card, family: Family, split_k: int | None) -> Schedule:
    """Plans a GEMM for this family. A preference may borrow the tile of another that reads its weights."""
    if (size := planned_size(problem.m)) != problem.m:
        chosen = choose_schedule(problem._replace(m=size), card, family, split_k)
        return make_schedule(problem, card, chosen.tile, chosen.split_k)
    for prefer in family.preferences:
        if schedule := prefer(problem, card, split_k):
            return schedule
    return fastest(problem, card, family.tiles_for(problem.x_format) + family.rivals, split_k)
