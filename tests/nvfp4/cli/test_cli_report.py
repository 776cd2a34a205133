"""`nvfp4 report` and `nvfp4 bench --tune`. An emulated card with a made-up clock stands in for a GPU."""

from unittest.mock import create_autospec

import pytest

pytest.importorskip("numba_cuda")

from nvfp4._backends import select
from nvfp4._backends.gpu import stopwatch
from nvfp4.cli import bench, check_conversions, gpu_bench, main, selftest
from nvfp4.cuda_kernels.host.families import FAMILIES, choose_schedule
from nvfp4.cuda_kernels.host.planner.choose import candidates, worth_timing
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem
from nvfp4.cuda_kernels.runtime import timing
from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu
from tests.cuda_kernels.rigs import PLANNED


@pytest.fixture
def card(monkeypatch):
    device = EmulatedGpu("sm_120a")
    device.index, device.l2_bytes = 0, 1
    monkeypatch.setattr(select, "_gpu", lambda index: device)
    monkeypatch.setattr(select, "_failure", lambda *_: None)
    return device


@pytest.mark.parametrize(
    ("checked", "timed", "status"), [(0, 0, 0), (1, 0, 1), (0, MemoryError("no room"), 2), (1, 2, 1)]
)
def test_the_report_has_every_part_whatever_fails(card, monkeypatch, capsys, checked, timed, status):
    asked = []

    def layer(k, n, tokens, format, x_format, backend, tune):
        asked.append((x_format, backend, tune))
        if isinstance(timed, Exception):
            raise timed
        return timed

    monkeypatch.setattr(selftest, "run", create_autospec(selftest.run, return_value=checked))
    monkeypatch.setattr(check_conversions, "run", create_autospec(check_conversions.run, return_value=0))
    monkeypatch.setattr(bench, "_layer", layer)
    monkeypatch.setattr(bench, "_dual_gemm", lambda *options: asked.append(options) or 0)
    assert main(["report"]) == status
    assert asked == [(None, "auto", True), ("nvfp4", "auto", True), ("auto", True)]
    out = capsys.readouterr().out
    assert out.count("\n## ") == 5 and out.count("```") == 10
    assert ("MemoryError: no room" in out) == isinstance(timed, Exception)


def test_a_report_with_no_gpu_still_describes_the_machine(monkeypatch, capsys):
    monkeypatch.setattr(select, "_gpu_present", lambda: False)
    assert main(["report"]) == 2
    shown = capsys.readouterr()
    assert "no NVIDIA GPU was found" in shown.out and "needs a GPU" in shown.err


@pytest.mark.parametrize("name", PLANNED)
def test_tuning_tries_several_tiles_but_not_the_hopeless(name):
    family = FAMILIES[name]
    card, tiles = Card(148, 7084.0), family.tiles_for(None)
    problem = Problem(256, 256, 7168)
    timed = worth_timing(problem, card, tiles)
    assert timed[0] == choose_schedule(problem, card, family, None)
    assert len({schedule.tile for schedule in timed}) > 2
    assert len(timed) < len(candidates(problem, card, tiles, None))


@pytest.mark.slow
@pytest.mark.parametrize("spoiled", [False, True])
def test_the_fastest_schedule_is_shown_and_checked(card, monkeypatch, capsys, spoiled):
    """The clock favours one schedule that the planner does not choose."""
    launches, launch = [], card.launch

    def note(spec, arguments, grid, stream):
        launches.append((str(getattr(spec, "tile", None)), grid.splits))
        if spoiled and launches[-1] == ("32x128x128", 2):
            arguments = arguments._replace(gemm=arguments.gemm._replace(multiplier0=1.0))
        launch(spec, arguments, grid, stream)

    def capture(gpu, stream, calls):
        for call in calls:
            call()
        return len(calls) * (3.0 if launches[-1] == ("32x128x128", 2) else 7.0)

    monkeypatch.setattr(card, "launch", note)
    monkeypatch.setattr(stopwatch, "Gpu", EmulatedGpu)
    monkeypatch.setattr(gpu_bench, "_MIN_CALLS", 2)
    monkeypatch.setattr(timing, "new_stream", lambda gpu: 0)
    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(timing, "median_microseconds", lambda gpu, stream, replay, replays: replay)
    monkeypatch.setattr(timing, "time_in_turn", lambda gpu, stream, replays, rounds=3: replays)
    command = "bench --k 512 --n 32 --tokens 3 --activation-format nvfp4 --tune"
    assert main(command.split()) == spoiled
    row = capsys.readouterr().out.splitlines()[-1].split()
    assert (row[1], row[6], row[8]) == ("7.0", "3.00", "16x64x256")
    assert " sm120 32x128x128 /2 " + ("with the best schedule, " if spoiled else "equal") in " ".join(row)
