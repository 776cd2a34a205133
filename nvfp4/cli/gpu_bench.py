"""Times `nvfp4 bench` on a GPU. It needs no array library, and uses torch for a peer if it is installed."""

import math
from typing import Any

import numpy as np

import nvfp4
from nvfp4._api.checks import check_call
from nvfp4._backends.gpu.stopwatch import Stopwatch, contenders, rotation
from nvfp4._backends.gpu.weights import DeviceWeights, PinnedWeights
from nvfp4._core.interop import Origin
from nvfp4.cli.timer import Timing, Tuned
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.runtime import timing

_MIN_CALLS = 12


def _torch_with_cuda() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def _in_words(schedule: Schedule) -> str:
    return f"{schedule.tile.family} {schedule.tile}" + f" /{schedule.split_k}" * (schedule.split_k > 1)


class GpuTimer:
    def __init__(self, w: nvfp4.PackedWeights, dense: np.ndarray | None, tune: bool = False) -> None:
        assert isinstance(w, DeviceWeights)
        self._w, self._tunes = w, tune
        self._watch = Stopwatch(w, _MIN_CALLS)
        self._gpu, self._stream = self._watch.gpu, self._watch.stream
        self._torch: Any = None if dense is None else _torch_with_cuda()
        self._origin = Origin("torch", self._gpu.index)
        self.method = f"{self._gpu.name}; graph replays over {len(self._watch.copies)} copies of the weights."
        if dense is not None and self._torch:
            resident = self._origin.from_numpy(dense)
            self._dense = [resident.clone() for _ in range(rotation(self._gpu, dense.nbytes))]
            self.method += "\nThe peer is cuBLAS bfloat16, without the activation."
        elif dense is not None:
            self.method += "\nThe peer is left out, since it needs torch."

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

    def _check(self, best: Schedule, x: Any, out_dtype: str, result: np.ndarray) -> nvfp4.Verification:
        pinned = PinnedWeights(self._w.backend, self._gpu, self._w._unpack(Origin("numpy")), best.tile)
        return nvfp4.verify(x, pinned, result=result, out_dtype=out_dtype, split_k=best.split_k)

    def __call__(self, x: Any, out_dtype: str, peer_x: np.ndarray | None = None) -> Timing:
        watch, call = self._watch, check_call(None, x, self._w, out_dtype=out_dtype)
        ours, other = watch.resident(call), watch.resident(call)
        replays = {"ours": watch.capture(ours)}
        if self._tunes:
            planned = self._w._schedule(call)[0]
            x_format = x.format if isinstance(x, nvfp4.QuantizedTensor) else None
            rivals = watch.nanoseconds(call, contenders(self._w, call.m, x_format))
            # The winner is timed anew beside the others, since the lowest of many noisy times is too low.
            best = min(rivals, key=rivals.__getitem__)
            replays["best"] = watch.capture(other, best)
        peer_calls = 0
        if self._torch and peer_x is not None:
            replays["peer"], peer_calls = self._peer(peer_x)
        times = timing.time_in_turn(self._gpu, self._stream, replays)
        peer, tuned = times["peer"] / peer_calls if peer_calls else None, None
        if self._tunes:
            report = self._check(best, x, out_dtype, other.result())
            tuned = Tuned(_in_words(planned), _in_words(best), times["best"] / watch.calls, report)
        return Timing(times["ours"] / watch.calls, peer, ours.result(), tuned)
