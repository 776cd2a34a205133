"""The tiles of the Hopper kernel."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from nvfp4.cuda_kernels.host.layouts import fp8_panels
from nvfp4.cuda_kernels.host.layouts.panels import PANEL_ROWS
from nvfp4.cuda_kernels.host.tiles.base import (
    SCHEDULERS,
    STAGE_BARRIER_BYTES,
    STRIP_ROWS,
    WARPGROUP,
    SpecialisedTile,
    overlapped_time,
)
from nvfp4.cuda_kernels.host.tiles.sm80 import Sm80Tile


class _Costs(NamedTuple):
    """The nanoseconds of one `wgmma`."""

    decode: float  # to decode its weights
    commit: float  # to fence and await a commit group
    per_token: float
    overlap: float  # how far decoding and multiplying overlap; see `overlapped_time`
    exposed_latency: float  # shared among the wgmmas that an SM has under way


# These are nanoseconds, fitted to timings such as `benchmarks.tiles` takes; docs/kernels.md has the method.
_16_BIT_COSTS = _Costs(decode=13.9, commit=2.9, per_token=0.256, overlap=1.9, exposed_latency=14.6)
_FP8_COSTS = _Costs(decode=18.2, commit=14.4, per_token=0.26, overlap=1.34, exposed_latency=22.7)
_WARP_STEP = 7.8  # one `mma.sync` step, when other warps hide its latency
_LONE_WARP_STEP = 19.6  # the same step, when none do
_WARP_STEP_PER_TOKEN = 0.5

_WGMMA_ROWS = 64
_TABLE_BYTES = fp8_panels.TABLE_ENTRIES * fp8_panels.ENTRY_BYTES


@dataclass(frozen=True)
class _HopperTile(SpecialisedTile):
    family = "sm90"
    sm_shared_bytes = 228 * 1024
    producer_warps = 2
    producer_registers = 24
    has_e4m3_cvt = True

    @property
    def trims_tokens(self) -> bool:
        return self.ctas == 1

    @property
    def gathering_threads(self) -> int:
        """The threads after the weights' producer, which copy x if the GEMM gathers it."""
        return self.threads - self.consumer_threads - 32

    def registers_for(self, gathers: bool) -> tuple[int, int] | tuple[None, None]:
        """Returns the `register_split`, or one that leaves the producers enough to gather."""
        if not gathers or self.register_split[0] is None:
            return self.register_split
        # A producer holds the source of every twelfth token.
        kept = 40 if self.tokens <= 144 else 56 if self.tokens <= 192 else 72
        return kept, self.consumer_registers(WARPGROUP, kept)


@dataclass(frozen=True)
class Sm90Tile(_HopperTile):
    """A tile that is multiplied with `wgmma`.

    Attributes:
        commit_steps: how many steps form a commit group. One is decoded while the last multiplies.
        pair: whether two CTAs divide the rows, and share each copy of x.
    """

    commit_steps: int = 4
    pair: bool = False

    step_k: ClassVar[int] = 16  # the k of one `wgmma`
    costs: ClassVar[_Costs] = _16_BIT_COSTS
    # A pair reads half as much x from L2, so a card that is limited by power clocks higher.
    pair_gain: ClassVar[float] = 0.012

    def rules(self) -> dict[str, bool]:
        return {
            "tokens must be a multiple of 16 up to 256": self.tokens in range(16, 257, 16),
            "rows must fill whole warpgroups": self.rows % (_WGMMA_ROWS * self.strips * self.ctas) == 0,
            "commit_steps must be 1, 2 or 4": self.commit_steps in (1, 2, 4),
            "a stage needs two commit groups, to alternate between two sets of registers": (
                self.stage_k >= 2 * self.step_k * self.commit_steps
            ),
        }

    @property
    def ctas(self) -> int:
        return 2 if self.pair else 1

    @property
    def max_split(self) -> int:
        # Narrower tiles split K just as well, and a tile that never does can gather its NVFP4 scales.
        return super().max_split if self.strips == 1 else 1

    @property
    def may_gather_scales(self) -> bool:
        # Split-K would scatter a token's scales over several CTAs.
        return self.max_split == 1

    @property
    def gathers(self) -> bool:
        # Tiles with few rows would copy each token too often, and one warp keeps up only with a low tile.
        keeps_up = self.tokens <= 64 or self.gathering_threads > 32
        return self.compute is None and self.rows >= 128 and keeps_up

    @property
    def takes_experts(self) -> bool:
        return super().takes_experts and not self.pair

    def shortened(self, tokens: int) -> "Sm90Tile":
        """Returns this tile for fewer tokens, with as many stages as the same memory holds."""
        stage_bytes = self.x_bytes * tokens // self.tokens + self.weight_bytes
        return replace(self, tokens=tokens, stages=self.ring_bytes // stage_bytes)

    def step_nanoseconds(self, resident: int, panels: float) -> float:
        abreast, costs = self.rows // self.ctas // _WGMMA_ROWS, self.costs
        decoding = costs.decode + costs.commit / (self.commit_steps * self.strips)
        overlapped = overlapped_time(decoding, costs.per_token * self.tokens, costs.overlap)
        step = abreast * overlapped + costs.exposed_latency / resident
        return step * (1 - self.pair_gain * self.pair) * 16 / self.step_k


@dataclass(frozen=True)
class PairTile(Sm90Tile):
    """A pair of narrow CTAs. It has the shape of one wide CTA, so only its family tells the two apart."""

    family = "sm90_pair"
    pair_gain = 0.03


@dataclass(frozen=True)
class Fp8Tile(Sm90Tile):
    """A tile that is multiplied with FP8 `wgmma`. Its decoder's table follows the ring's barriers."""

    family = "sm90_fp8"
    compute = "fp8"
    box_chunks = 2
    step_k = fp8_panels.STEP_K
    costs = _FP8_COSTS

    @classmethod
    def like(cls, tile: Sm90Tile) -> "Fp8Tile":
        """Returns the FP8 form of a 16-bit tile, with as many stages as the same memory holds."""
        chunks, commit_steps, room = max(tile.chunks, 2), min(tile.commit_steps, 2), tile.shared_bytes
        if tile.stages < 4:  # Three long stages are slow to start, and shorter ones can fill the CTA's share.
            chunks, room = 2, tile.available_bytes
        own = cls(tile.tokens, tile.rows, tile.strips, chunks, 2, tile.ctas_per_sm, commit_steps, tile.pair)
        stage_bytes = own.x_bytes + own.weight_bytes + STAGE_BARRIER_BYTES
        return replace(own, stages=(room - _TABLE_BYTES) // stage_bytes)

    def rules(self) -> dict[str, bool]:
        return super().rules() | {
            "a stage must be whole boxes of 128 k": self.chunks % self.box_chunks == 0,
            "a commit group must lie in one chunk": self.commit_steps <= 2,
        }

    @property
    def table_offset(self) -> int:
        return super().shared_bytes

    @property
    def shared_bytes(self) -> int:
        return self.table_offset + _TABLE_BYTES

    def takes(self, format: str) -> bool:
        # With no look-ups to wait for, ptxas decodes FP4 so far ahead that a pair runs out of registers.
        return format != "nf4" and not (self.pair and format == "fp4")


@dataclass(frozen=True)
class StreamingTile(_HopperTile):
    """A tile for so few tokens that only reading the weights counts, so every SM reads an even share."""

    even_rows = True

    def rules(self) -> dict[str, bool]:
        return {
            "tokens must be 8 or 16": self.tokens in (8, 16),
            "rows must fill whole panels": self.rows % PANEL_ROWS == 0,
        }

    @property
    def takes_experts(self) -> bool:
        return False

    def suits(self, m: int, experts: int, format: str) -> bool:
        # NF4's shuffles compete with every warp's reads of x.
        if experts or (format == "nf4" and self.tokens > 8):
            return False
        return m <= self.tokens < m + 8 or m == 0

    def step_nanoseconds(self, resident: int, panels: float) -> float:
        warps = math.ceil(resident * panels) * PANEL_ROWS // STRIP_ROWS
        multiplying = _WARP_STEP_PER_TOKEN * self.tokens
        in_turn = math.ceil(warps / SCHEDULERS) * (_WARP_STEP + multiplying)
        return max(in_turn, _LONE_WARP_STEP + multiplying) / resident


@dataclass(frozen=True)
class TeamsTile(Sm80Tile):
    """A tile of the portable kernel with Hopper's shared memory, which holds twice the teams."""

    family = "sm90_teams"
    sm_shared_bytes = _HopperTile.sm_shared_bytes

    @property
    def takes_experts(self) -> bool:
        return False

    def suits(self, m: int, experts: int, format: str) -> bool:
        # NF4's shuffles compete with every warp's reads of x.
        return m <= self.tokens and not experts and (format != "nf4" or self.tokens == 8)


# With so many teams splitting K, one panel is enough work for an SM.
TEAMS_TILES = tuple(TeamsTile(tokens, 32, strips=1, chunks=2, stages=4, teams=8) for tokens in (8, 16))

# On its own this tile is slower than in a pair, so only shorter forms are compiled. They have the
# registers to decode two steps at a time.
HALF_PAIR = Sm90Tile(192, 256, strips=2, chunks=1, stages=6, commit_steps=1)
PAIR_TILES = (PairTile(128, 256, strips=1, chunks=2, stages=5, commit_steps=4, pair=True),)

# Most heights come in several widths, since a layer's rows seldom divide evenly among the SMs. Small tiles
# take half an SM, so that the next launch can move in beside them and start fetching its weights.
# Tiles of 64 rows spread a narrow layer over the card with fewer splits of K.
TILES = (
    Sm90Tile(16, 128, strips=1, chunks=4, stages=4, commit_steps=4, ctas_per_sm=2),
    Sm90Tile(16, 192, strips=1, chunks=4, stages=3, commit_steps=2, ctas_per_sm=2),
    Sm90Tile(32, 128, strips=1, chunks=2, stages=6, commit_steps=4, ctas_per_sm=2),
    Sm90Tile(32, 192, strips=1, chunks=2, stages=5, commit_steps=2, ctas_per_sm=2),
    Sm90Tile(64, 128, strips=1, chunks=2, stages=4, commit_steps=2, ctas_per_sm=2),
    Sm90Tile(64, 192, strips=1, chunks=2, stages=7, commit_steps=4),
    Sm90Tile(128, 128, strips=1, chunks=2, stages=5, commit_steps=4),
    Sm90Tile(128, 192, strips=1, chunks=2, stages=4, commit_steps=4),
    Sm90Tile(128, 256, strips=2, chunks=2, stages=4, commit_steps=2),
    replace(HALF_PAIR, rows=512, pair=True),
    Sm90Tile(256, 128, strips=1, chunks=1, stages=6, commit_steps=2),
    Sm90Tile(192, 192, strips=1, chunks=1, stages=6, commit_steps=2),
    Sm90Tile(64, 64, strips=1, chunks=2, stages=5, commit_steps=4, ctas_per_sm=2),
    Sm90Tile(128, 64, strips=1, chunks=2, stages=5, commit_steps=4),
    StreamingTile(8, 128, strips=1, chunks=4, stages=4, ctas_per_sm=2),
    StreamingTile(8, 160, strips=1, chunks=4, stages=4, ctas_per_sm=2),
    StreamingTile(16, 160, strips=1, chunks=2, stages=5, ctas_per_sm=2),
)

# These are the heights in between, so that one more token never costs a much larger tile.
_SHORTER = {
    "64x128x128": (48,),
    "64x192x128": (48,),
    "128x128x128": (80, 96, 112),
    "128x192x128": (80, 96, 112),
    "128x256x128": (80, 96, 112),
    "192x192x64": (144, 160, 176),
    "192x256x64": (144, 160),
    "192x512x64": (176,),
    "256x128x64": (144, 160, 176, 192, 208, 224, 240),
}
SHORT_TILES = tuple(
    tile.shortened(tokens)
    for tile in (*TILES, replace(HALF_PAIR, commit_steps=2))
    if isinstance(tile, Sm90Tile)
    for tokens in _SHORTER.get(str(tile), ())
)

# Hopper's `mma.sync` adds FP8 in another way than its `wgmma` does, so there is no streaming tile for FP8.
FP8_TILES, FP8_SHORT_TILES = (
    tuple(Fp8Tile.like(tile) for tile in tiles if isinstance(tile, Sm90Tile))
    for tiles in (TILES, SHORT_TILES)
)
