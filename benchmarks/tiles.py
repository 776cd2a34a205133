"""Times the tiles and splits that the planner considers for a shape, beside its estimates. Needs torch."""

import argparse
from functools import partial

import nvfp4
from benchmarks.harness import copies, gaussian, microseconds, random_weights, table_head, table_row
from nvfp4._backends.gpu.weights import PinnedWeights
from nvfp4.cuda_kernels.host.planner import choose, costs
from nvfp4.cuda_kernels.host.tiles import TILES, tiles_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for size in ("k", "n"):
        parser.add_argument(size, type=int)
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--backend", choices=["auto", *TILES], default="auto")
    parser.add_argument("--best", type=int, default=8, help="how many to time, by estimate (default: 8)")
    options = parser.parse_args()
    pair = random_weights(options.n, options.k)
    w = nvfp4.pack(*pair, backend=options.backend)
    pinned = [PinnedWeights(w.backend, w._device, pair, TILES[w.backend][0]) for _ in copies(w.nbytes)]
    block_scaled = w._panels.layout.block_scaled
    table_head("M", "tile", "split", "estimate, us", "measured, us")
    for m in options.tokens:
        x, problem = gaussian(m, options.k), w._problem(m)
        fused = partial(nvfp4.gate_up_swiglu, nvfp4.quantize(x) if block_scaled else x, out_dtype="bfloat16")
        estimate = partial(costs.nanoseconds, problem, w._card)
        ranked = sorted(choose.candidates(problem, w._card, tiles_for(w.backend, None), None), key=estimate)
        for schedule in ranked[: options.best]:
            for copy in pinned:
                copy.tile = schedule.tile
            calls = [partial(fused, copy, split_k=schedule.split_k) for copy in pinned]
            table_row(
                m, schedule.tile, schedule.split_k, estimate(schedule) / 1e3, microseconds({"": calls}, 1)[""]
            )


if __name__ == "__main__":
    main()
