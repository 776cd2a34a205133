"""Times the likely schedules of each GEMM on the caller's card, for `warm_up`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from nvfp4 import reference
from nvfp4._api.checks import check_call
from nvfp4._api.quantize import quantize
from nvfp4._backends.gpu import tuned
from nvfp4._backends.gpu.rehearsal import Rehearsal, build
from nvfp4._backends.gpu.stopwatch import Stopwatch, contenders
from nvfp4._backends.gpu.weights import DeviceWeights
from nvfp4._core.call import Call
from nvfp4._core.placeholder import ADDRESS
from nvfp4.cuda_kernels.host.launch.gemm import Results
from nvfp4.cuda_kernels.host.planner.measured import sizes_to_time
from nvfp4.cuda_kernels.host.planner.schedule import planned_size

_RIVALS = 12  # how many of each kernel's schedules are timed at one M
_DISTINCT_ROWS = 64  # The values must be random, since zeros would draw less power and run faster.


def _call(w: DeviceWeights, x: Any) -> Call:
    """Returns the default call on x. Experts get equal shares of its rows."""
    ends = w.experts and np.arange(1, w.experts + 1) * x.shape[0] // w.experts
    return check_call(None, x, w, expert_offsets=ends, out_dtype="bfloat16")


def _random_x(m: int, k: int, x_format: str | None) -> Any:
    rows = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, k), np.float32).astype("bfloat16")
    order = np.arange(m) % _DISTINCT_ROWS
    if x_format is None:
        return rows[order]
    q = reference.quantize(rows, x_format)
    return replace(q, codes=q.codes[order], scales=q.scales[order])


def tune(rehearsal: Rehearsal, gemms: Iterable[tuple[DeviceWeights, str | None, int]]) -> None:
    """Tunes each set of weights, for x of a format, up to a number of rows. No size is timed twice."""
    work: dict[tuned.Subject, tuple[DeviceWeights, dict[int, list[Any]]]] = {}
    for w, x_format, most in gemms:
        subject = w._subject(x_format)
        for m in set(sizes_to_time(planned_size(most))) - tuned.times_of(subject).keys():
            w, sizes = work.setdefault(subject, (w, {}))
            if m not in sizes:
                sizes[m] = contenders(w, m, x_format, _RIVALS)
                x = rehearsal.empty((m, w.shape[-1]), "bfloat16")
                call = _call(w, quantize(x, x_format) if x_format else x)
                for schedule in sizes[m]:
                    w._launch(rehearsal, call, Results("bfloat16", [ADDRESS]), schedule)
    if not work:
        return
    build(rehearsal.device, rehearsal.kernels)
    total = sum(len(sizes) for _, sizes in work.values())
    with tqdm(total=total, desc=f"nvfp4 tunes for the {rehearsal.device.name}", unit="size") as bar:
        for subject, (w, sizes) in work.items():
            stopwatch, measured = Stopwatch(w), {}
            for m, schedules in sorted(sizes.items()):
                call = _call(w, _random_x(m, w.shape[-1], subject.problem.x_format))
                times = stopwatch.nanoseconds(call, schedules)
                measured[m] = {(each.tile, each.split_k): time for each, time in times.items()}
                bar.update()
            tuned.remember(subject, measured)
