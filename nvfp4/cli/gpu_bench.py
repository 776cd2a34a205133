"""The GPU side of `nvfp4 bench`. It needs no array library, and uses torch for a peer if it is there."""

import math
from functools import partial
from typing import Any

import numpy as np

import nvfp4
from nvfp4._call import check_call
from nvfp4._gpu_weights import DeviceWeights
from nvfp4._interop import Origin
from nvfp4._memory import HostMemory
from nvfp4.cuda_kernels import launch_products as launch
from nvfp4.cuda_kernels.runtime import timing
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.reference.activation import PLAIN_GATING

_L2_MULTIPLE = 6  # of weights to rotate through, so that no call finds its own in the cache
_MIN_CALLS, _MAX_COPIES = 12, 256


def _torch_with_cuda() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


class GpuTimer:
    def __init__(self, w: nvfp4.PackedWeights, weights: np.ndarray) -> None:
        assert isinstance(w, DeviceWeights) and isinstance(w._device, Gpu)
        self._w, self._gpu, self._torch = w, w._device, _torch_with_cuda()
        self._stream = timing.new_stream(self._gpu)
        self._origin = Origin("torch", self._gpu.index)
        parts = nvfp4.unpack(w)
        self._copies: list[Any] = [
            nvfp4.pack(*parts, backend=w.backend, device=w.device) for _ in range(self._rotation(w.nbytes))
        ]
        if self._torch:
            dense = self._origin.from_numpy(weights.reshape(-1, w.shape[1]))
            self._dense = [dense.clone() for _ in range(self._rotation(weights.nbytes))]
        peer = "cuBLAS bfloat16, without the activation" if self._torch else "left out, since it needs torch"
        print(f"{self._gpu.name}; graph replays over {len(self._copies)} copies of the weights.")
        print(f"The peer is {peer}.")

    def _rotation(self, nbytes: int) -> int:
        return min(math.ceil(_L2_MULTIPLE * self._gpu.l2_bytes / nbytes), _MAX_COPIES)

    def _peer(self, host_x: np.ndarray) -> tuple[timing.Call, int]:
        torch, x = self._torch, self._origin.from_numpy(host_x)
        dense = self._dense * math.ceil(_MIN_CALLS / len(self._dense))
        stream, graph = torch.cuda.ExternalStream(self._stream, self._gpu.index), torch.cuda.CUDAGraph()
        out = x @ dense[0].T
        with torch.cuda.graph(graph, stream=stream):
            for weight in dense:
                torch.mm(x, weight.T, out=out)

        def replay(alive: Any = (x, out)) -> None:
            with torch.cuda.stream(stream):
                graph.replay()

        return replay, len(dense)

    def __call__(self, x: np.ndarray) -> tuple[float, float | None]:
        memory, (m, k) = HostMemory(self._gpu, self._stream), x.shape
        tokens = launch.Tokens(memory.stage(x, "x"), m, 2 * k, "bfloat16")
        outs, schedule = (
            [memory.scratch(2 * m * self._w.shape[0])],
            self._w._schedule(check_call(None, x, self._w)),
        )
        run = partial(launch.matmul, memory.queue, "gate_up_swiglu", schedule, tokens)
        copies = self._copies * math.ceil(_MIN_CALLS / len(self._copies))
        calls = [
            partial(run, w._panels, launch.Results("bfloat16", outs), PLAIN_GATING, launch.Groups())
            for w in copies
        ]
        replays, peer_calls = {"ours": timing.capture(self._gpu, self._stream, calls)}, 0
        if self._torch:
            replays["peer"], peer_calls = self._peer(x)
        times = timing.time_in_turn(self._gpu, self._stream, replays)
        return times["ours"] / len(calls), times["peer"] / peer_calls if peer_calls else None
