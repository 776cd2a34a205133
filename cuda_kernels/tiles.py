"""The shapes that the Hopper kernel is compiled in, and all that follows from a shape."""

from dataclasses import dataclass

from nvfp4.reference.panels import CHUNK_BYTES, CHUNK_K, PANEL_ROWS

SPLIT_K_UNIT = 256  # K is cut only at multiples of this, so a split does not depend on the tile
MAX_SPLIT_K = 8  # the largest portable cluster
WARPGROUP = 128
LOADER_WARPS = 2

_SM_SHARED_BYTES = 228 * 1024
_RESERVED_PER_BLOCK = 1024
_SM_REGISTERS = 65536
_LOADER_REGISTERS = 24


@dataclass(frozen=True)
class Tile:
    """One block's share of the result, and its pipeline.

    Attributes:
        tokens: the N of `wgmma`.
        warpgroups: that multiply. They share the tokens and divide the weight rows.
        strips: of 16 weight rows for each warp, 1 or 2.
        chunks: of 64 k in each pipeline stage.
        stages: in the ring.
        group_steps: k16 steps that are decoded together while the previous ones multiply.
        blocks_per_sm: how many blocks must fit on one SM.
    """

    tokens: int
    warpgroups: int
    strips: int
    chunks: int
    stages: int
    group_steps: int
    blocks_per_sm: int = 1

    def __post_init__(self) -> None:
        available = _SM_SHARED_BYTES // self.blocks_per_sm - _RESERVED_PER_BLOCK
        rules = {
            "tokens must be a multiple of 16 up to 256": self.tokens in range(16, 257, 16),
            "strips must be 1 or 2": self.strips in (1, 2),
            "group_steps must be 1, 2 or 4": self.group_steps in (1, 2, 4),
            f"a stage's K must divide {SPLIT_K_UNIT}": SPLIT_K_UNIT % self.stage_k == 0,
            "a stage needs two groups, to alternate between two sets of registers": (
                self.stage_k >= 2 * 16 * self.group_steps
            ),
            "a stage is released during the next, so the ring needs two": self.stages >= 2,
            f"{self.stages} stages of {self.x_bytes} + {self.weight_bytes} + 16 bytes exceed {available}": (
                self.shared_bytes <= available
            ),
            f"the {self.ring_bytes}-byte ring must hold a split's {self.tokens} x {self.rows} float32 sums": (
                4 * self.tokens * self.rows <= self.ring_bytes
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{self!r} is impossible: {rule}")

    @property
    def rows(self) -> int:
        """Weight rows, gate and up counted separately."""
        return 64 * self.warpgroups * self.strips

    @property
    def panels(self) -> int:
        return self.rows // PANEL_ROWS

    @property
    def stage_k(self) -> int:
        return CHUNK_K * self.chunks

    @property
    def x_chunk_bytes(self) -> int:
        return self.tokens * CHUNK_K * 2

    @property
    def x_bytes(self) -> int:
        return self.chunks * self.x_chunk_bytes

    @property
    def weight_bytes(self) -> int:
        return self.panels * self.chunks * CHUNK_BYTES

    @property
    def ring_bytes(self) -> int:
        return self.stages * (self.x_bytes + self.weight_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + self.stages * 16  # a full and an empty barrier for each stage

    @property
    def sums(self) -> int:
        """Accumulator registers in each thread."""
        return self.strips * self.tokens // 2

    @property
    def multiplier_threads(self) -> int:
        return self.warpgroups * WARPGROUP

    @property
    def register_split(self) -> tuple[int, int] | tuple[None, None]:
        """Registers for each loading and each multiplying thread, where equal shares are too few."""
        if self.sums < 128:
            return None, None
        equal = _SM_REGISTERS // self.blocks_per_sm // (self.multiplier_threads + WARPGROUP) // 8 * 8
        spare = (equal - _LOADER_REGISTERS) // self.warpgroups // 8 * 8
        return _LOADER_REGISTERS, equal + spare

    @property
    def threads(self) -> int:
        """Only a whole warpgroup can hand its registers over."""
        return self.multiplier_threads + (WARPGROUP if self.register_split[0] else 32 * LOADER_WARPS)

    def __str__(self) -> str:
        return f"{self.tokens}x{self.rows}x{self.stage_k}"
