"""Times `nvfp4 bench` on a GPU. It needs no array library, and uses torch for a peer if it is installed."""

import math
from functools import partial
from typing import Any

import numpy as np

import nvfp4
from nvfp4._api.checks import check_call
from nvfp4._backends.gpu.memory import HostMemory
from nvfp4._backends.gpu.weights import DeviceWeights
from nvfp4._core.interop import Origin
from nvfp4.cli.timer import Timing
from nvfp4.cuda_kernels.host.launch.gemm import Results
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

    def __init__(self, w: DeviceWeights, x: Any, out_dtype: str, stream: int) -> None:
        super().__init__(w._device, stream)
        self._arguments: dict[str, int] = {}
        self._workspace = 0
        self._call = check_call(None, x, w, out_dtype=out_dtype)
        self._out = self.empty(self._call.out_shape, out_dtype)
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
        w._launch(self, self._call, Results(self._call.output.dtype, [self.pointer(self._out)]))

    def result(self) -> np.ndarray:
        return self.download(self._out)


class GpuTimer:
    def __init__(self, w: nvfp4.PackedWeights, dense: np.ndarray | None) -> None:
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

    def __call__(self, x: Any, out_dtype: str, peer_x: np.ndarray | None = None) -> Timing:
        call = ResidentCall(self._w, x, out_dtype, self._stream)
        copies = self._copies * math.ceil(_MIN_CALLS / len(self._copies))
        launches = [partial(call.launch, w) for w in copies]
        replays = {"ours": timing.capture(self._gpu, self._stream, launches)}
        peer_calls = 0
        if self._torch and peer_x is not None:
            replays["peer"], peer_calls = self._peer(peer_x)
        times = timing.time_in_turn(self._gpu, self._stream, replays)
        peer = times["peer"] / peer_calls if peer_calls else None
        return Timing(times["ours"] / len(launches), peer, call.result())
