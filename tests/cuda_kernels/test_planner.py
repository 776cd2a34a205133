"""The host's plan, and the scheduler's arithmetic run as plain Python."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4.cuda_kernels import planner
from nvfp4.cuda_kernels.tiles import Tile
from tests.support import needs_toolchain


def choose(m, panels, k, split_k=None):
    h100 = planner.Card(sms=132, bytes_per_nanosecond=3080)
    return planner.choose_schedule(planner.Problem(m, panels, k), h100, split_k)


@needs_toolchain
@given(st.integers(1, 9000), st.integers(1, 300), st.integers(1, 1800), st.none() | st.integers(1, 8))
def test_blocks_cover_every_tile_and_all_of_k_once(m, panels, blocks, split_k):
    from nvfp4.cuda_kernels import scheduler

    k = 16 * blocks
    plan = choose(m, panels, k, split_k)
    assert plan.split_k <= (split_k or 8)
    assert 0 <= plan.token_tiles * plan.tile.tokens - m < plan.tile.tokens
    assert 0 <= plan.row_tiles * plan.tile.panels - panels < plan.tile.panels
    tiles = plan.token_tiles * plan.row_tiles
    assert plan.split_k == 1 or plan.blocks == tiles  # a split reuses the ring, so a block has one tile

    shape = np.int64([plan.token_tiles, plan.row_tiles, plan.band])
    visited = sorted(scheduler.tile_position.py_func(index, *shape) for index in range(tiles))
    assert visited == list(itertools.product(range(plan.token_tiles), range(plan.row_tiles)))
    ranges = [scheduler.k_range.py_func(k, rank, plan.split_k) for rank in range(plan.split_k)]
    assert ranges == list(itertools.pairwise((0, *plan.k_splits, k)))
    assert all(begin < end for begin, end in ranges)


@pytest.mark.parametrize(("k", "n"), [(576, 1536), (1536, 8960), (4096, 14336), (8192, 28672), (14336, 2048)])
def test_a_layer_needs_only_a_handful_of_kernels(k, n):
    assert len({choose(m, n // 16, k).tile for m in range(1, 301)}) <= 7


def test_a_narrow_layer_is_split_to_fill_the_card():
    assert choose(1, 4096 // 32, 14336).split_k > 1
    assert choose(8192, 4096 // 32, 14336).split_k == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((12, 2, 2, 1, 4, 2), "multiple of 16"),
        ((128, 2, 2, 1, 10, 2), r"10 stages of 16384 \+ 9216 \+ 16 bytes exceed 232448"),
        ((128, 2, 2, 1, 4, 2), "must hold a split"),
        ((16, 2, 2, 1, 4, 4), "two groups"),
    ],
)
def test_impossible_tiles_say_why(fields, message):
    with pytest.raises(ValueError, match=message):
        Tile(*fields)
