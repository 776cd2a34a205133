"""Times the tiles and splits that the planner considers for a shape, beside its estimates. Needs torch."""

import argparse
from functools import partial
from unittest import mock

import torch

import nvfp4
from benchmarks.harness import gaussian, microseconds, packed_copies, random_weights, table_head, table_row
from nvfp4.cuda_kernels import planner


def run_with(schedule: planner.Schedule, x: torch.Tensor, w: nvfp4.PackedWeights) -> torch.Tensor:
    with mock.patch.object(planner, "choose_schedule", return_value=schedule):
        return nvfp4.gate_up_swiglu(x, w)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for size in ("k", "n"):
        parser.add_argument(size, type=int)
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--best", type=int, default=8, help="how many to time, by estimate (default: 8)")
    options = parser.parse_args()
    packed = packed_copies(*random_weights(options.n, options.k))
    table_head("M", "tile", "split", "estimate, us", "measured, us")
    for m in options.tokens:
        x, problem, card = gaussian(m, options.k), packed[0]._problem(m), packed[0]._card
        estimate = partial(planner.nanoseconds, problem, card)
        for schedule in sorted(planner.candidates(problem, card, None), key=estimate)[: options.best]:
            (measured,) = microseconds({"": [partial(run_with, schedule, x, w) for w in packed]}, 1).values()
            table_row(m, schedule.tile, schedule.split_k, estimate(schedule) / 1e3, measured)


if __name__ == "__main__":
    main()
