"""The host's plan, and the scheduler's arithmetic run as plain Python."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host.families import FAMILIES, SM90, choose_schedule
from nvfp4.cuda_kernels.host.planner import costs, placement, schedule
from nvfp4.cuda_kernels.host.tiles.sm80 import Sm80Tile
from nvfp4.cuda_kernels.host.tiles.sm90 import Sm90Tile
from nvfp4.cuda_kernels.host.tiles.sm100 import Sm100Tile
from nvfp4.cuda_kernels.host.tiles.sm120 import Sm120Tile
from nvfp4.cuda_kernels.runtime.emulated import CARDS
from tests.cuda_kernels.rigs import PLANNED, TILES
from tests.support import needs_toolchain

each_kernel = pytest.mark.parametrize("kernel", PLANNED)


def plan_for(kernel, m, panels, k, split_k=None, experts=0):
    card = schedule.Card(*CARDS[BACKENDS[TILES[kernel][0].backend].targets[0]][1:])
    return choose_schedule(schedule.Problem(m, panels, k, experts), card, FAMILIES[kernel], split_k)


@needs_toolchain
@each_kernel
@given(st.integers(1, 9000), st.integers(1, 300), st.integers(1, 1800), st.none() | st.integers(1, 8))
def test_blocks_cover_every_tile_and_all_of_k_once(kernel, m, panels, blocks, split_k):
    from nvfp4.cuda_kernels.common import tile_scheduler

    k = 16 * blocks
    plan = plan_for(kernel, m, panels, k, split_k)
    assert plan.split_k <= (split_k or 8)
    assert 0 <= plan.token_tiles * plan.tile.tokens - m < plan.tile.tokens
    if plan.tile.trims_tokens:
        assert plan.tile_tokens <= plan.tile.tokens
        assert 0 <= plan.token_tiles * plan.tile_tokens - m < min(plan.tile_tokens, plan.token_tiles)
    else:
        assert plan.tile_tokens == plan.tile.tokens
    if plan.tile.even_rows:
        parts = [tile_scheduler.even_share.py_func(panels, i, plan.row_tiles) for i in range(plan.row_tiles)]
        assert [first + i for first, count in parts for i in range(count)] == list(range(panels))
        assert all(0 < count <= plan.tile.panels for _, count in parts)
    else:
        assert 0 <= plan.row_tiles * plan.tile.panels - panels < plan.tile.panels
    tiles = plan.token_tiles * plan.row_tiles
    assert plan.split_k == 1 or plan.ctas == tiles  # a split reuses the ring, so a block has one tile

    shape = np.int64([plan.token_tiles, plan.row_tiles, plan.raster_group])
    visited = sorted(tile_scheduler.tile_position.py_func(index, *shape) for index in range(tiles))
    assert visited == list(itertools.product(range(plan.token_tiles), range(plan.row_tiles)))
    ranges = [tile_scheduler.k_range.py_func(k, rank, plan.split_k) for rank in range(plan.split_k)]
    assert ranges == list(itertools.pairwise((0, *plan.k_splits, k)))
    assert all(begin < end for begin, end in ranges)


LAYERS = [(576, 1536), (1536, 8960), (4096, 14336), (8192, 28672), (14336, 2048)]


@pytest.mark.parametrize("kernel", ["sm80", "sm100", "sm120"])
@pytest.mark.parametrize(("k", "n"), LAYERS)
def test_a_layer_needs_only_a_handful_of_kernels(kernel, k, n):
    tiles = {plan_for(kernel, m, n // 16, k).tile for m in range(1, 301)}
    assert len(tiles) <= 7 and tiles <= set(TILES[kernel])


@pytest.mark.parametrize(("k", "n"), LAYERS)
def test_hopper_changes_kernel_only_at_whole_steps_of_tokens(k, n):
    """Its tiles fit M closely, so it compiles more of them: at most one for each 16 tokens, and one for 8."""
    tiles = [plan_for("sm90", m, n // 16, k).tile for m in range(1, 301)]
    assert all(m == 8 or m % 16 == 0 for m in range(1, 300) if tiles[m] != tiles[m - 1])


@pytest.mark.parametrize(("k", "n"), LAYERS)
def test_one_more_token_is_never_planned_to_cost_much_more(k, n):
    card = schedule.Card(132, 3084)
    problems = [schedule.Problem(m, n // 16, k) for edge in range(16, 1025, 16) for m in (edge, edge + 1)]
    times = [costs.nanoseconds(p, card, choose_schedule(p, card, SM90, None)) for p in problems]
    assert max(after / before for before, after in zip(times[::2], times[1::2], strict=True)) < 4 / 3


@pytest.mark.parametrize("m", range(1, 1025, 16))
def test_hopper_s_clusters_all_fit_at_once_on_a_narrow_layer(m):
    """What an H100 holds of each size, at one block for each SM. One cluster more doubles the time."""
    plan, room = plan_for("sm90", m, 128, 14336), {2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
    assert plan.split_ctas <= 2 or plan.tile.ctas_per_sm == 2 or plan.ctas <= room[plan.split_ctas]


@each_kernel
def test_a_narrow_layer_is_split_to_fill_the_card(kernel):
    assert plan_for(kernel, 1, 4096 // 32, 14336).split_k > 1
    assert plan_for(kernel, 8192, 4096 // 32, 14336).split_k == 1


@pytest.mark.parametrize(("panels", "k"), [(560, 1536), (896, 4096), (1792, 8192)])
def test_hopper_streams_a_wide_layer_through_every_sm(panels, k):
    plan = plan_for("sm90", 1, panels, k)
    assert plan.tile.even_rows and plan.split_k == 1 and plan.ctas in (132, 264)


def test_hopper_splits_among_teams_where_that_was_measured_to_win():
    plans = [plan_for("sm90", m, 128, 14336) for m in (1, 8, 9, 16)]
    assert {(plan.tile.family, plan.split_k) for plan in plans} == {("sm90_teams", 8)}
    assert [plan.tile.tokens for plan in plans] == [8, 8, 16, 16]
    others = (17, 128), (1, 112), (1, 160)
    assert {plan_for("sm90", m, panels, 14336).tile.family for m, panels in others} == {"sm90"}
    assert [plan_for("sm90", 1, 32, k).tile.family for k in (1024, 4096)] == ["sm90", "sm90_teams"]


def test_a_narrow_pair_takes_the_shapes_on_which_it_was_measured_to_win():
    shapes = (256, 1792, 8192), (2048, 32, 4096), (256, 896, 4096), (2048, 1792, 8192)
    assert [plan_for("sm90", *shape).tile.family for shape in shapes] == ["sm90_pair"] * 2 + ["sm90"] * 2


def test_only_teams_that_fill_the_card_expect_a_cold_start():
    plans = [plan_for("sm90", 1, panels, 4096) for panels in (128, 32, 896)]
    found = [placement.after_any_kernel(schedule.Card(132, 3084), plan).name for plan in plans]
    assert found == ["COLD", "EARLY", "EARLY"]


def test_experts_gather_their_own_rows_where_that_was_measured_to_win():
    narrow = [plan_for("sm90", 8 * tokens, 48, 2048, experts=128) for tokens in (1, 256, 4096, 512, 3072)]
    wide = [plan_for("sm90", 8 * tokens, 128, 7168, experts=32) for tokens in (16, 64, 1024)]
    assert all(plan.gathers for plan in narrow)
    assert [plan.gathers for plan in wide] == [True, False, True]
    assert not plan_for("sm90", 16384, 896, 4096, experts=8).gathers
    assert not any(FAMILIES["sm90"].tile(name).gathers for name in ("64x64x128", "128x128x128"))


@pytest.mark.parametrize(
    ("tile", "panels", "split_k", "expected"),
    [
        ("64x128x128", 256, 2, "APART"),
        ("64x128x128", 120, 4, "APART"),
        (
            "64x128x128",
            128,
            4,
            "EARLY",
        ),  # Its 128 CTAs are 32 clusters, and only 30 can have SMs of their own.
        ("64x128x128", 128, 7, "LATE"),
        ("64x128x128", 896, 1, "EARLY"),
    ],
)
def test_placement_after_another_of_our_kernels(tile, panels, split_k, expected):
    card = schedule.Card(132, 3084)
    plan = schedule.make_schedule(schedule.Problem(64, panels, 14336), card, SM90.tile(tile), split_k)
    assert placement.after_our_kernel(card, plan).name == expected


@each_kernel
def test_every_tile_is_found_by_its_own_name(kernel):
    family = FAMILIES[kernel]
    assert all(family.tile(str(tile)) == tile for tile in family.tiles_for(None))
    with pytest.raises(ValueError, match="has no tile '1x2x3'; choose from"):
        family.tile("1x2x3")


@each_kernel
def test_every_tile_is_chosen_for_some_layer(kernel):
    layers = [(128, 14336), (560, 1536), (896, 4096), (1792, 8192)]
    tokens = [1, 16, 32, 64, 96, 128, 176, 192, 256, 512, 8192]
    if kernel.startswith("sm90"):
        layers, tokens = [*layers, (48, 8960), (352, 2048)], [1, *range(16, 1025, 16), 8192]
    dense = {plan_for(kernel, m, *layer).tile for m in tokens for layer in layers}
    assert dense | {plan_for(kernel, 128, 48, 2048, experts=128).tile} >= set(
        FAMILIES[kernel].tiles_for(None)
    )


@pytest.mark.parametrize("m", [192, 2048, 8192])
def test_a_heavy_epilogue_gets_a_tile_with_room_and_the_same_split(m):
    card, problem = schedule.Card(132, 3084), schedule.Problem(m, 1792, 8192)
    light, heavy = (
        choose_schedule(problem._replace(heavy_epilogue=each), card, SM90, None) for each in (False, True)
    )
    assert not light.tile.takes_any_epilogue and heavy.tile.takes_any_epilogue
    assert heavy.k_splits == light.k_splits


def test_nf4_is_streamed_only_up_to_8_tokens():
    problems = (schedule.Problem(m, 896, 4096, format="nf4") for m in (8, 9))
    plans = [choose_schedule(problem, schedule.Card(132, 3084), SM90, None) for problem in problems]
    assert [plan.tile.even_rows for plan in plans] == [True, False]


def test_experts_are_guessed_only_if_many_will_have_rows():
    assert plan_for("sm90", 128, 48, 2048, experts=128).guessed_bytes > 0
    assert plan_for("sm90", 8, 48, 2048, experts=128).guessed_bytes == 0


def test_hopper_takes_the_portable_kernel_for_few_rows_an_expert():
    assert plan_for("sm90", 128, 48, 2048, experts=128).tile.family == "sm80"
    assert plan_for("sm90", 2048, 48, 2048, experts=128).tile.family == "sm90"
    assert plan_for("sm90", 128, 48, 2048, split_k=2, experts=128).split_k == 2


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Sm90Tile, (12, 256, 2, 2, 4), "multiple of 16"),
        (Sm90Tile, (128, 256, 2, 2, 5), r"5 stages of 32768 \+ 18432 bytes exceed 232448"),
        (Sm90Tile, (16, 256, 2, 1, 4), "two commit groups"),
        (Sm80Tile, (128, 256, 2, 1, 4), "exceed 101376"),
        (Sm120Tile, (128, 256, 2, 1, 8), "exceed 101376"),
        (Sm100Tile, (128, 128, 2, 4, 2, 2), "more tensor memory"),
    ],
)
def test_impossible_tiles_say_why(kind, fields, message):
    with pytest.raises(ValueError, match=message):
        kind(*fields)


@each_kernel
@given(st.lists(st.integers(0, 600), min_size=1, max_size=64), st.integers(0, 100))
def test_the_grid_is_large_enough_for_any_groups(kernel, sizes, spare):
    problem = schedule.Problem(sum(sizes) + spare, 48, 2048, len(sizes))
    plan = choose_schedule(problem, schedule.Card(132, 3084), FAMILIES[kernel], None)
    assert plan.split_k == 1 and plan.tile.takes_experts
    assert sum(-(-size // plan.tile.tokens) for size in sizes) <= plan.token_tiles <= problem.m
