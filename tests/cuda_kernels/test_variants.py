"""The kernels' tests run few of the possible variants. These tests say which are sure to be among them."""

from itertools import combinations, product

import pytest

from nvfp4.cuda_kernels.host.families import FAMILIES, SM90
from tests.cuda_kernels.rigs import rigs_and_variants
from tests.cuda_kernels.variants import Variant, options_of, possible
from tests.test_pairs import pairs_in

on_gpus_and_emulated = pytest.mark.parametrize("emulated", [False, True])


def cases_run(tiles, emulated):
    return [
        {"tile": rig.tile, **variant._asdict()}
        for rig, variant, _ in rigs_and_variants()
        if (rig.backend, rig.emulated) == (tiles[0].backend, emulated) and rig.tile in tiles
    ]


@on_gpus_and_emulated
@pytest.mark.parametrize("name", FAMILIES)
def test_every_tile_and_option_meet_in_pairs(name, emulated):
    options = {"tile": FAMILIES[name].tiles, **options_of(FAMILIES[name])}
    pairs = [
        {first: a, second: b}
        for first, second in combinations(options, 2)
        for a, b in product(options[first], options[second])
    ]
    cases = cases_run(options["tile"], emulated)
    assert pairs_in(cases) == pairs_in(filter(possible, pairs))
    assert all(map(possible, cases))
    for option, values in options.items():
        assert {case[option] for case in cases} == set(values)


@on_gpus_and_emulated
def test_the_short_tiles_all_run_and_share_out_every_option(emulated):
    cases = cases_run(SM90.short_tiles, emulated)
    assert {case["tile"] for case in cases} == set(SM90.short_tiles)
    for option in Variant._fields:
        assert {case[option] for case in cases} == set(options_of(SM90)[option])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_name_finds_each_tile(name):
    tiles = FAMILIES[name].tiles_for(None)
    assert tuple(FAMILIES[name].tile(str(tile)) for tile in tiles) == tiles
