"""Times a GEMM's schedules on a GPU, for tuning and for `nvfp4 bench`. It needs no array library."""

import math
from functools import partial

import numpy as np

from nvfp4._backends.gpu.memory import HostMemory
from nvfp4._backends.gpu.weights import DeviceWeights
from nvfp4._backends.select import BACKENDS
from nvfp4._core.call import Call
from nvfp4._core.interop import Origin
from nvfp4.cuda_kernels.host.families import FAMILIES, choose_schedule
from nvfp4.cuda_kernels.host.launch.gemm import Results
from nvfp4.cuda_kernels.host.planner.choose import worth_timing
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.runtime import timing
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.reference.arrays import Array

# The copies of the weights fill L2 this many times over, so that no call finds its own in the cache.
_L2_MULTIPLE = 6
_MAX_COPIES = 256
_QUICK_REPLAYS = 3


def rotation(gpu: Gpu, nbytes: int) -> int:
    """Returns how many copies of weights of this size a timing must take in turn."""
    return min(math.ceil(_L2_MULTIPLE * gpu.l2_bytes / nbytes), _MAX_COPIES)


def contenders(w: DeviceWeights, m: int, x_format: str | None, most: int | None = None) -> list[Schedule]:
    """Returns the planner's own schedule, and then up to `most` from each kernel that multiplies alike."""
    backend, problem = BACKENDS[w.backend], w._problem(m, x_format)
    planned = choose_schedule(problem, w._card, backend.family_for(x_format, w.compute), None)
    block_scaled = FAMILIES[planned.tile.family].block_scaled
    # Each kernel is ranked by itself, since nothing has measured their estimates against each other.
    rivals = [
        schedule
        for family in backend.families
        if (family.block_scaled, family.compute) == (block_scaled, w.compute)
        for schedule in worth_timing(problem, w._card, family.tiles_for(x_format))[:most]
    ]
    return list(dict.fromkeys([planned, *rivals]))


class ResidentCall(HostMemory):
    """A call on host x. After a schedule's first launch, which copies and allocates, it can be captured."""

    def __init__(self, w: DeviceWeights, call: Call, stream: int) -> None:
        super().__init__(w._device, stream)
        self.call = call
        self._arguments: dict[str, int] = {}
        self._workspaces: dict[int, int] = {}
        self._out = self.empty(call.out_shape, call.output.dtype)

    def stage(self, x: Array, argument: str) -> int:
        if argument not in self._arguments:
            self._arguments[argument] = super().stage(x, argument)
        return self._arguments[argument]

    def scratch(self, nbytes: int) -> int:
        """Returns one buffer for each size. A launch needs one at most, for x as its kernel reads it."""
        if nbytes not in self._workspaces:
            self._workspaces[nbytes] = super().scratch(nbytes)
        return self._workspaces[nbytes]

    def launch(self, w: DeviceWeights, schedule: Schedule | None = None) -> None:
        """Queues all of the call's kernels, on these weights or any of their shape and format."""
        w._launch(self, self.call, Results(self.call.output.dtype, [self.pointer(self._out)]), schedule)

    def result(self) -> np.ndarray:
        return self.download(self._out)


class Stopwatch:
    """Captures calls on rotating copies of one set of weights, as a model's layers follow each other."""

    def __init__(self, w: DeviceWeights, least_calls: int = 1) -> None:
        assert isinstance(w._device, Gpu)
        self.gpu, self.stream = w._device, timing.new_stream(w._device)
        more = range(rotation(self.gpu, w.nbytes) - 1)
        parts = w._unpack(Origin("numpy")) if more else []
        self.copies = [w, *(DeviceWeights(w.backend, self.gpu, parts, w._biases, w.compute) for _ in more)]
        self.calls = len(self.copies) * math.ceil(least_calls / len(self.copies))

    def resident(self, call: Call) -> ResidentCall:
        return ResidentCall(self.copies[0], call, self.stream)

    def capture(self, call: ResidentCall, schedule: Schedule | None = None) -> timing.Call:
        """Returns a replay of `calls` launches, which is only valid while `call` lives."""
        call.launch(self.copies[0], schedule)
        launches = [partial(call.launch, w, schedule) for w in self.copies]
        return timing.capture(self.gpu, self.stream, launches * (self.calls // len(launches)))

    def nanoseconds(self, call: Call, schedules: list[Schedule]) -> dict[Schedule, float]:
        """Times each schedule twice, in opposite orders, since the card slows down as it warms."""
        resident, times = self.resident(call), dict.fromkeys(schedules, math.inf)
        replays = {schedule: self.capture(resident, schedule) for schedule in schedules}
        for schedule in (*schedules, *reversed(schedules)):
            microseconds = timing.median_microseconds(
                self.gpu, self.stream, replays[schedule], _QUICK_REPLAYS
            )
            times[schedule] = min(times[schedule], 1e3 * microseconds / self.calls)
        return times
