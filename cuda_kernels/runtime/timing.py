"""Times GPU work as graph replays between events, so that the host's speed does not count."""

import statistics
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from nvfp4.cuda_kernels.runtime.driver import check, cu
from nvfp4.cuda_kernels.runtime.gpu import Gpu

Call = Callable[[], object]

_REPLAYS = 11
_IDLE_SECONDS = 0.1


def new_stream(gpu: Gpu) -> int:
    with gpu:
        return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))


def capture(gpu: Gpu, stream: int, calls: Sequence[Call]) -> Call:
    """Returns a function that replays `calls`, which must launch on `stream` and allocate nothing."""
    with gpu:
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            for call in calls:
                call()
        finally:
            ended = cu.cuStreamEndCapture(stream)
        graph = check(ended)
        executable = check(cu.cuGraphInstantiate(graph, 0))
        check(cu.cuGraphDestroy(graph))

    def replay() -> None:
        check(cu.cuGraphLaunch(executable, stream))

    weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False
    return replay


def median_microseconds(gpu: Gpu, stream: int, replay: Call, replays: int = _REPLAYS) -> float:
    with gpu:
        events = [check(cu.cuEventCreate(0)) for _ in range(replays + 1)]
        for event in events:  # The first replay only warms up.
            replay()
            check(cu.cuEventRecord(event, stream))
        gpu.synchronize(stream)
        times = [1e3 * check(cu.cuEventElapsedTime(a, b)) for a, b in pairwise(events)]
        for event in events:
            check(cu.cuEventDestroy(event))
    return statistics.median(times)


def time_in_turn(gpu: Gpu, stream: int, replays: Mapping[str, Call], rounds: int = 3) -> dict[str, float]:
    """Returns each contender's microseconds. Each turn starts from an idle card, as long runs throttle."""
    samples: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(rounds):
        for name, replay in replays.items():
            time.sleep(_IDLE_SECONDS)
            samples[name].append(median_microseconds(gpu, stream, replay))
    return {name: statistics.median(times) for name, times in samples.items()}
