"""Times `nvfp4 bench` on a GPU. It needs no array library, and uses torch for a peer if it is installed."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import nvfp4
from nvfp4._api.checks import check_call
from nvfp4._backends.gpu.memory import HostMemory
from nvfp4._backends.gpu.weights import DeviceWeights, PinnedWeights
from nvfp4._backends.select import BACKENDS
from nvfp4._core.interop import Origin
from nvfp4.cli.timer import Timing, Tuned
from nvfp4.cuda_kernels.host.families import FAMILIES
from nvfp4.cuda_kernels.host.launch.gemm import Results
from nvfp4.cuda_kernels.host.planner.choose import worth_timing
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.runtime import timing
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.reference.arrays import Array

# The copies of the weights fill L2 this many times over, so that no call finds its own in the cache.
_L2_MULTIPLE = 6
_MIN_CALLS = 12
_MAX_COPIES = 256


def _torch_with_cuda() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


class ResidentCall(HostMemory):
    """A fused call on host x. Only its first launch copies and allocates, so later ones can be captured."""

    def __init__(
        self, w: DeviceWeights, x: Any, out_dtype: str, stream: int, split_k: int | None = None
    ) -> None:
        super().__init__(w._device, stream)
        self._arguments: dict[str, int] = {}
        self._workspace = 0
        self.call = check_call(None, x, w, out_dtype=out_dtype, split_k=split_k)
        self._out = self.empty(self.call.out_shape, out_dtype)
        self.launch(w)

    def stage(self, x: Array, argument: str) -> int:
        if argument not in self._arguments:
            self._arguments[argument] = super().stage(x, argument)
        return self._arguments[argument]

    def scratch(self, nbytes: int) -> int:
        """Returns the same buffer each time. A call needs one at most, for x as its kernel reads it."""
        self._workspace = self._workspace or super().scratch(nbytes)
        return self._workspace

    def launch(self, w: DeviceWeights) -> None:
        """Queues all of the call's kernels, on these weights or any of their shape and format."""
        w._launch(self, self.call, Results(self.call.output.dtype, [self.pointer(self._out)]))

    def result(self) -> np.ndarray:
        return self.download(self._out)


def _in_words(schedule: Schedule) -> str:
    return f"{schedule.tile.family} {schedule.tile}" + f" /{schedule.split_k}" * (schedule.split_k > 1)


def _rivals(w: DeviceWeights, x: Any, planned: Schedule) -> list[Schedule]:
    """Returns the schedules to time, from each kernel that multiplies x as the planned one does."""
    x_format = x.format if isinstance(x, nvfp4.QuantizedTensor) else None
    block_scaled = FAMILIES[planned.tile.family].block_scaled
    families = [family for family in BACKENDS[w.backend].families if family.block_scaled == block_scaled]
    problem = w._problem(x.shape[0], x_format)
    # Each kernel is ranked by itself, since nothing has measured their estimates against each other.
    return [s for family in families for s in worth_timing(problem, w._card, family.tiles_for(x_format))]


class GpuTimer:
    def __init__(self, w: nvfp4.PackedWeights, dense: np.ndarray | None, tune: bool = False) -> None:
        assert isinstance(w, DeviceWeights) and isinstance(w._device, Gpu)
        self._w = w
        self._gpu = w._device
        self._torch: Any = None if dense is None else _torch_with_cuda()
        self._stream = timing.new_stream(self._gpu)
        self._origin = Origin("torch", self._gpu.index)
        parts = nvfp4.unpack(w)
        self._copies: list[Any] = [
            nvfp4.pack(*parts, backend=w.backend, device=w.device) for _ in range(self._rotation(w.nbytes))
        ]
        self._calls = len(self._copies) * math.ceil(_MIN_CALLS / len(self._copies))
        any_tile = BACKENDS[w.backend].families[0].tiles[0]
        self._pinned = [PinnedWeights(w.backend, self._gpu, parts, any_tile) for _ in self._copies if tune]
        self.method = f"{self._gpu.name}; graph replays over {len(self._copies)} copies of the weights."
        if dense is not None and self._torch:
            resident = self._origin.from_numpy(dense)
            self._dense = [resident.clone() for _ in range(self._rotation(dense.nbytes))]
            self.method += "\nThe peer is cuBLAS bfloat16, without the activation."
        elif dense is not None:
            self.method += "\nThe peer is left out, since it needs torch."

    def _rotation(self, nbytes: int) -> int:
        return min(math.ceil(_L2_MULTIPLE * self._gpu.l2_bytes / nbytes), _MAX_COPIES)

    def _peer(self, host_x: np.ndarray) -> tuple[timing.Call, int]:
        """Captures cuBLAS GEMMs in a graph, and returns its replay function and the number of GEMMs."""
        torch = self._torch
        x = self._origin.from_numpy(host_x)
        dense = self._dense * math.ceil(_MIN_CALLS / len(self._dense))
        stream = torch.cuda.ExternalStream(self._stream, self._gpu.index)
        graph = torch.cuda.CUDAGraph()
        out = x @ dense[0].T
        with torch.cuda.graph(graph, stream=stream):
            for weight in dense:
                torch.mm(x, weight.T, out=out)

        def replay(alive: Any = (x, out)) -> None:
            with torch.cuda.stream(stream):
                graph.replay()

        return replay, len(dense)

    def _capture(self, call: ResidentCall, copies: Sequence[DeviceWeights]) -> timing.Call:
        """Returns a replay of `_calls` launches, which is only valid while `call` lives."""
        launches = [partial(call.launch, copies[i % len(copies)]) for i in range(self._calls)]
        return timing.capture(self._gpu, self._stream, launches)

    def _pin(self, schedule: Schedule, x: Any, out_dtype: str) -> ResidentCall:
        for w in self._pinned:
            w.tile = schedule.tile
        return ResidentCall(self._pinned[0], x, out_dtype, self._stream, schedule.split_k)

    def _fastest(self, planned: Schedule, x: Any, out_dtype: str) -> Schedule:
        def microseconds(schedule: Schedule) -> float:
            call = self._pin(schedule, x, out_dtype)
            replays = {"rival": self._capture(call, self._pinned)}
            return timing.time_in_turn(self._gpu, self._stream, replays, rounds=1)["rival"]

        return min(dict.fromkeys([planned, *_rivals(self._w, x, planned)]), key=microseconds)

    def __call__(self, x: Any, out_dtype: str, peer_x: np.ndarray | None = None) -> Timing:
        call = ResidentCall(self._w, x, out_dtype, self._stream)
        replays = {"ours": self._capture(call, self._copies)}
        if self._pinned:
            # The winner is timed anew beside the others, since the lowest of many noisy times is too low.
            planned = self._w._schedule(call.call)
            best = self._fastest(planned, x, out_dtype)
            best_call = self._pin(best, x, out_dtype)
            replays["best"] = self._capture(best_call, self._pinned)
        peer_calls = 0
        if self._torch and peer_x is not None:
            replays["peer"], peer_calls = self._peer(peer_x)
        times = timing.time_in_turn(self._gpu, self._stream, replays)
        peer, tuned = times["peer"] / peer_calls if peer_calls else None, None
        if self._pinned:
            options: dict[str, Any] = {"out_dtype": out_dtype, "split_k": best.split_k}
            report = nvfp4.verify(x, self._pinned[0], result=best_call.result(), **options)
            tuned = Tuned(_in_words(planned), _in_words(best), times["best"] / self._calls, report)
        return Timing(times["ours"] / self._calls, peer, call.result(), tuned)
