"""The tiles of the portable kernel."""

from dataclasses import dataclass

from nvfp4.cuda_kernels.host.layouts.panels import PANEL_ROWS
from nvfp4.cuda_kernels.host.tiles.base import SCHEDULERS, STRIP_ROWS, Tile

# These are nanoseconds for one strip's k16 step on an H100, from instruction counts.
_DECODE = 14.0
_MULTIPLY_PER_TOKEN = 0.42
_LATENCY = 24.0  # what a warp takes on its own
_L2_BYTES_PER_NANOSECOND = 40.0  # what one SM gets, while all are fetching

GUESS_BYTES = 32 << 10  # A CTA may prefetch this much of the weights before it knows its expert.


@dataclass(frozen=True)
class Sm80Tile(Tile):
    """There are no clusters to split K across, so a CTA has `teams` of warps, each with its own ring."""

    teams: int = 1

    family = "sm80"
    sm_shared_bytes = 100 * 1024
    overlaps_rounds = True  # An SM usually holds two CTAs, which are out of step.

    def rules(self) -> dict[str, bool]:
        return {
            "tokens must be 8 or a multiple of 16": self.tokens == 8 or self.tokens % 16 == 0,
            "rows must fill whole panels": self.rows % PANEL_ROWS == 0,
            "a team must copy x in whole rounds": self.x_bytes % (16 * self.consumer_threads) == 0,
            "a panel's warps take turns at its scales": self.chunks * self.strips % 2 == 0,
            "a team's ring must hold its accumulators": self.teams == 1 or self.ring_holds_accumulators,
        }

    @property
    def threads(self) -> int:
        return self.teams * self.consumer_threads

    @property
    def shared_bytes(self) -> int:
        return self.teams * self.ring_bytes

    @property
    def max_split(self) -> int:
        return self.teams

    @property
    def gathers(self) -> bool:
        return self.acc_registers < 128  # The largest tile has no registers for its rows' addresses.

    def takes(self, format: str) -> bool:
        return format == "nvfp4" or self.acc_registers < 128

    def suits(self, m: int, experts: int, format: str) -> bool:
        # The cost model does not describe the tile for sparse experts, so only a preference picks it.
        return self != SPARSE_EXPERTS and super().suits(m, experts, format)

    def step_nanoseconds(self, resident: int, panels: float) -> float:
        multiplying = _MULTIPLY_PER_TOKEN * self.tokens
        issuing = (_DECODE + multiplying) * self.teams * self.rows / STRIP_ROWS / SCHEDULERS
        fetching = (
            self.teams * (self.x_bytes + self.weight_bytes) * 16 / self.stage_k / _L2_BYTES_PER_NANOSECOND
        )
        return max(issuing, fetching, (_LATENCY + multiplying) * self.strips)


# Few rows an expert make an unknown number of tiles, which the card shares out best if they are small.
SPARSE_EXPERTS = Sm80Tile(8, 64, strips=1, chunks=4, stages=4)

# The two smallest take over a third of an H100's shared memory. Otherwise a dependent launch could put
# three CTAs on some SMs, and those would finish last.
TILES = (
    Sm80Tile(8, 128, strips=1, chunks=4, stages=4),
    Sm80Tile(16, 128, strips=1, chunks=4, stages=3),
    Sm80Tile(8, 32, strips=1, chunks=2, stages=5, teams=4),
    Sm80Tile(16, 32, strips=1, chunks=2, stages=3, teams=4),
    Sm80Tile(32, 128, strips=1, chunks=2, stages=4),
    Sm80Tile(64, 128, strips=2, chunks=1, stages=5),
    Sm80Tile(128, 256, strips=2, chunks=1, stages=3),
    SPARSE_EXPERTS,
)
