"""Lists Humming's schedules: its defaults, better ones where they are known, and otherwise candidates."""

import json
from typing import Any, NamedTuple

Schedule = dict[str, Any]  # Humming's tuning configuration


class Tiling(NamedTuple):
    instruction: str
    tile: tuple[int, int, int]  # tokens, weight rows, k
    warp: tuple[int, int]  # weight rows, k; a warp takes all of the tile's tokens
    ctas_per_sm: int = 1
    stream_k: bool = True
    tma: bool = True  # whether a producer warpgroup loads with TMA
    stages: int = 4
    multicast: int = 1

    def schedule(self, evict_weights: bool) -> Schedule:
        return {
            "mma_type": self.instruction,
            "block_shape": self.tile,
            "warp_shape": (self.tile[0], *self.warp),
            "num_ctas_per_sm": self.ctas_per_sm,
            "use_stream_k": self.stream_k,
            "use_tma": self.tma,
            "use_warp_spec": self.tma,
            "num_stages": self.stages,
            "multi_cast_size_a": self.multicast,
            "evict_weights_first": evict_weights,
            "use_pdl": True,
        }


def _mma(tile: tuple[int, int, int], warp: tuple[int, int], ctas_per_sm: int, **options: Any) -> Tiling:
    return Tiling("mma", tile, warp, ctas_per_sm, **{"tma": False} | options)


def _wgmma(*tile: Any, warp: tuple[int, int] = (32, 64), **options: Any) -> Tiling:
    return Tiling("wgmma", tile, warp, **options)


# These beat the defaults in a search on an H100. They are keyed by the layer's K and N, and then by M.
_KNOWN = {
    (1536, 8960): {
        1: _mma((8, 64, 256), (32, 64), 3, stream_k=False, stages=6),
        16: _mma((16, 64, 256), (64, 64), 3, stream_k=False, tma=True),
    },
    (4096, 14336): {
        1: _mma((8, 128, 128), (32, 64), 2, stream_k=False),
        16: _mma((16, 128, 128), (64, 32), 2, stream_k=False),
        64: _wgmma(64, 256, 128, warp=(64, 64), stream_k=False),
        128: _wgmma(128, 256, 64, stream_k=False),
        256: _wgmma(128, 256, 64),
    },
    (8192, 28672): {
        16: _mma((16, 256, 64), (64, 32), 2),
        64: _wgmma(64, 256, 64, warp=(64, 64), ctas_per_sm=2),
        128: _wgmma(128, 256, 64),
    },
}

# These are the candidates for N = 4096, keyed by the largest M that they serve. On so narrow a layer the
# defaults use split-K with up to eight splits, so these need fewer splits, or none where 128 whole tiles
# nearly fill an H100.
_NARROW = {
    8: (
        _mma((8, 128, 128), (32, 64), 2),
        _mma((8, 64, 256), (32, 64), 2),
        _mma((8, 64, 256), (32, 64), 1, stages=6),
    ),
    16: (
        _mma((16, 64, 256), (64, 64), 2, tma=True),
        _mma((16, 64, 256), (32, 64), 2),
        _mma((16, 128, 128), (64, 32), 1, stages=6),
    ),
    32: (_wgmma(32, 128, 128), _wgmma(32, 128, 128, ctas_per_sm=2), _mma((32, 64, 256), (64, 32), 1)),
    48: (_wgmma(48, 128, 128), _wgmma(48, 256, 128, warp=(64, 64))),
    64: (_wgmma(64, 128, 128), _wgmma(64, 256, 128, warp=(64, 64)), _wgmma(32, 128, 128)),
    96: (_wgmma(96, 128, 128), _wgmma(48, 128, 128), _wgmma(48, 256, 128, warp=(64, 64))),
    128: (_wgmma(128, 128, 128), _wgmma(64, 128, 128), _wgmma(64, 256, 128, warp=(64, 64))),
    192: (_wgmma(96, 128, 128), _wgmma(48, 128, 128, stream_k=False), _wgmma(64, 128, 128)),
    256: (_wgmma(128, 128, 128), _wgmma(64, 128, 128, stream_k=False), _wgmma(64, 256, 128, warp=(64, 64))),
    384: (_wgmma(96, 128, 128, stream_k=False), _wgmma(96, 256, 64)),
    512: (_wgmma(128, 128, 128, stream_k=False), _wgmma(128, 256, 64)),
    768: (
        _wgmma(96, 256, 64, stream_k=False),
        _wgmma(192, 128, 128, stream_k=False, stages=3),
        _wgmma(128, 256, 64),
    ),
    1024: (_wgmma(128, 256, 64, stream_k=False), _wgmma(128, 256, 64, stream_k=False, multicast=2)),
    2**31: (
        _wgmma(128, 256, 64, stream_k=False),
        _wgmma(128, 256, 64, stream_k=False, multicast=2),
        _wgmma(176, 256, 64),
    ),
}
_EVICT_UP_TO = 256  # With more tokens, the weights are read often enough to be worth keeping in L2.


def default(layer: Any, m: int, kind: str = "dense") -> Schedule:
    from humming.tune import get_heuristics_config

    return dict(get_heuristics_config(layer.humming_config, m, gemm_type=kind))


def best_known(layer: Any, m: int) -> Schedule:
    """Returns the best known schedule for a layer of gate and up stacked.

    A schedule from the search serves every M in the range of the default that it beat.
    """
    from humming.tune import get_heuristics_config

    table = get_heuristics_config(layer.humming_config, gemm_type="dense")
    above, last, schedule = next(entry for entry in table if entry[0] < m <= entry[1])
    for searched, tiling in _KNOWN.get((layer.shape_k, layer.shape_n // 2), {}).items():
        if above < searched <= last:
            schedule = schedule | tiling.schedule(evict_weights=True)
    return schedule | {"use_pdl": True}


def narrow_candidates(layer: Any, m: int) -> dict[str, Schedule]:
    """Returns the schedules to screen for a narrow layer, keyed by a short description.

    Dependent launch can slow a schedule, so the default is also tried without it.
    """
    plain = default(layer, m)
    others = next(found for last, found in _NARROW.items() if m <= last)
    named = {f"default {describe(each)}": each for each in (plain, plain | {"use_pdl": True})}
    return named | {describe(each): each for each in (other.schedule(m <= _EVICT_UP_TO) for other in others)}


def describe(schedule: Schedule) -> str:
    notes = {
        f"{schedule['mma_type']} {'x'.join(map(str, schedule['block_shape']))}": True,
        f"{schedule.get('num_ctas_per_sm', 1)}/SM": True,
        "TMA": schedule.get("use_tma"),
        "stream-K": schedule["use_stream_k"],
        "multicast": schedule.get("multi_cast_size_a", 1) > 1,
        "PDL": schedule.get("use_pdl"),
    }
    return " ".join(note for note, holds in notes.items() if holds)


def options(schedule: Schedule, kind: str = "dense") -> dict[str, str]:
    """Returns the arguments with which a layer runs one schedule, and compiles no other."""
    chosen = {"tuning_config": json.dumps(schedule, sort_keys=True)}
    return chosen if kind == "dense" else chosen | {"compute_config": json.dumps({"gemm_type": kind})}
