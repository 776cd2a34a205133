"""What the short self-check really launches. Its cases run on a device that only takes notes."""

from collections import defaultdict
from functools import cache
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("numba_cuda")

from nvfp4._api.checks import check_call
from nvfp4._backends.run import job_of, run
from nvfp4._backends.select import BACKENDS
from nvfp4._selfcheck import cases
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.planner.choose import candidates
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem
from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.encoders import ENCODERS
from nvfp4.reference.formats import FORMATS, WEIGHT_FORMATS

UNPROVEN = [name for name, backend in BACKENDS.items() if not backend.has_run]
PROVEN_FAMILIES = {family for backend in BACKENDS.values() if backend.has_run for family in backend.families}
CHECKED = [
    (name, format)
    for name, format in product(UNPROVEN, WEIGHT_FORMATS)
    if BACKENDS[name].layout.holding(format).block_scaled
]
each_check = pytest.mark.parametrize(("backend", "format"), CHECKED)


class NoteTaker(EmulatedGpu):
    def __init__(self, target, max_cluster):
        super().__init__(target)
        self.max_cluster, self.launches = max_cluster, []

    def write(self, pointer, host, stream):
        pass

    def read(self, pointer, shape, dtype, stream):
        return np.zeros(shape, dtype)

    def launch(self, spec, arguments, grid, stream):
        self.launches.append(SimpleNamespace(spec=spec, grid=grid, gemm=getattr(arguments, "gemm", None)))


@cache
def launches_of(backend, format, max_cluster=8):
    def run_unchecked(x, w, op=None, **options):
        return run(job_of(check_call(op, x, w, **options), w))

    device = NoteTaker(BACKENDS[backend].targets[0], max_cluster)
    with mock.patch.multiple(cases, verify=run_unchecked, _same_bytes=lambda *_: True):
        assert not any(case() for _, case in cases.cases(backend, device, format, full=False))
    return device.launches


def unproven_tiles(backend, format):
    """Yields each tile that a call can take and no card has run, with x's type and its dense launches."""
    dense = defaultdict(list)
    for launch in launches_of(backend, format):
        if launch.gemm and not launch.spec.grouped:
            dense[launch.spec.tile, launch.spec.x_dtype].append(launch)
    for family in set(BACKENDS[backend].families) - PROVEN_FAMILIES:
        for x_format in FORMATS[format].x_formats if family.block_scaled else [None]:
            for tile in family.tiles_for(x_format):
                if tile.takes(format):
                    yield tile, x_format, dense[tile, x_format or "bfloat16"]


def tiles_of_the_first_cta(launch):
    return ceil_div(
        launch.gemm.token_tiles * launch.gemm.row_tiles, launch.grid.ctas // launch.grid.tile_ctas
    )


def test_there_is_something_to_cover():
    assert {format for _, format in CHECKED} == {"nvfp4", "mxfp4", "fp4"}
    assert all(len(list(unproven_tiles(*check))) >= 5 for check in CHECKED)


@each_check
def test_every_ring_begins_its_third_lap(backend, format):
    """Only then has each barrier been awaited in both of its phases."""
    for tile, _, launches in unproven_tiles(backend, format):
        whole = [(tiles_of_the_first_cta(run), run.gemm.k) for run in launches if run.grid.splits == 1]
        assert whole, tile
        steps = max(tiles * ceil_div(k, tile.stage_k) for tiles, k in whole)
        assert steps > 2 * max(tile.stages, tile.prepared_stages), tile
        assert max(tiles for tiles, _ in whole) > 2 * getattr(tile, "acc_stages", 1), tile


@each_check
def test_every_tile_meets_the_largest_split_that_the_planner_considers(backend, format):
    for tile, x_format, launches in unproven_tiles(backend, format):
        problem = Problem(tile.tokens, 1, 1 << 16, format=format, x_format=x_format)
        largest = max(plan.split_k for plan in candidates(problem, Card(148, 7084.0), [tile], None))
        assert max(run.grid.splits for run in launches) == largest, tile


@each_check
def test_every_tile_is_ragged_each_way(backend, format):
    for tile, _, launches in unproven_tiles(backend, format):
        m, n, k = launches[0].gemm.m, 2 * launches[0].gemm.n, launches[0].gemm.k
        assert m > tile.tokens and m % tile.tokens and n > tile.rows and n % tile.rows, tile
        assert k > tile.stage_k and (k % tile.stage_k or tile.stage_k == 64), tile


@pytest.mark.parametrize("backend", UNPROVEN)
def test_every_tile_reads_nvfp4_x_in_place_and_some_tile_reads_it_arranged(backend):
    tiles = unproven_tiles(backend, "nvfp4")
    forms = [{run.spec.x_in_place for run in launches} for _, x_format, launches in tiles if x_format]
    assert all(True in form for form in forms) and any(False in form for form in forms)


@pytest.mark.parametrize("backend", UNPROVEN)
def test_every_unproven_kernel_runs_with_experts(backend):
    grouped = {run.spec.tile.family for run in launches_of(backend, "nvfp4") if run.gemm and run.spec.grouped}
    assert grouped == {family.name for family in set(BACKENDS[backend].families) - PROVEN_FAMILIES}


@each_check
def test_the_card_s_conversions_quantize_each_format_that_the_verdict_vouches_for(backend, format):
    quantizers = [run.spec for run in launches_of(backend, format) if isinstance(run.spec, specs.Quantize)]
    found = {ENCODERS[spec.recipe].format for spec in quantizers if spec.hardware_cvt}
    assert found >= ({"nvfp4", "mxfp4", "fp4", "fp8"} if format == "nvfp4" else {format, "fp8"})


@pytest.mark.parametrize("backend", UNPROVEN)
@pytest.mark.parametrize("limit", [1, 4])
def test_a_small_card_is_checked_up_to_its_own_largest_cluster(backend, limit):
    assert max(np.prod(run.grid.cluster_shape) for run in launches_of(backend, "nvfp4", limit)) == limit


@each_check
def test_the_short_check_compiles_little_more_than_one_kernel_for_each_tile(backend, format):
    gemms = {run.spec for run in launches_of(backend, format) if run.gemm}
    assert len(gemms) <= len(list(unproven_tiles(backend, format))) + len(BACKENDS[backend].families) + 1
