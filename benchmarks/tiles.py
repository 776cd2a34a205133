"""Times the tiles and splits that the planner considers for a shape, beside its estimates. Needs torch."""

import argparse
from functools import partial

import nvfp4
from benchmarks.harness import copies, gaussian, microseconds, random_weights, table_head, table_row
from nvfp4._backends.gpu.weights import PinnedWeights
from nvfp4.cuda_kernels.host.families import FAMILIES
from nvfp4.cuda_kernels.host.planner import choose, costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for size in ("k", "n"):
        parser.add_argument(size, type=int)
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--backend", choices=["auto", *FAMILIES], default="auto", help="or a further kernel")
    parser.add_argument("--best", type=int, default=8, help="how many to time, by estimate (default: 8)")
    options = parser.parse_args()
    pair = random_weights(options.n, options.k)
    compute = FAMILIES[options.backend].compute if options.backend in FAMILIES else None
    w = nvfp4.pack(*pair, backend=options.backend.partition("_")[0], compute=compute)
    family = FAMILIES.get(options.backend, FAMILIES[w.backend])
    pinned = [PinnedWeights(w.backend, w._device, pair, family.tiles[0]) for _ in copies(w.nbytes)]
    table_head("M", "tile", "split", "estimate, us", "measured, us")
    for m in options.tokens:
        x, problem = gaussian(m, options.k), w._problem(m)
        fused = partial(
            nvfp4.gate_up_swiglu, nvfp4.quantize(x) if family.block_scaled else x, out_dtype="bfloat16"
        )
        estimate = partial(costs.nanoseconds, problem, w._card)
        ranked = sorted(choose.candidates(problem, w._card, family.tiles_for(None), None), key=estimate)
        for schedule in ranked[: options.best]:
            for copy in pinned:
                copy.tile = schedule.tile
            calls = [partial(fused, copy, split_k=schedule.split_k) for copy in pinned]
            table_row(
                m, schedule.tile, schedule.split_k, estimate(schedule) / 1e3, microseconds({"": calls}, 1)[""]
            )


if __name__ == "__main__":
    main()
