"""Makes Gaussian layers, and times torch calls by replaying their CUDA graphs in turn."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import nvfp4
from nvfp4.cuda_kernels.runtime import timing
from nvfp4.cuda_kernels.runtime.gpu import get_gpu

Call = Callable[[], object]

LAYERS = {"1.5B": (1536, 8960), "8B": (4096, 14336), "70B": (8192, 28672)}  # K, N
TOKENS = (1, 16, 64, 128, 256, 2048, 8192)

_ROTATION_BYTES = 300e6  # six times an H100's L2
_GRAPH_MICROSECONDS = 2000
_PEER_TOLERANCE = 0.01  # This is a relative L2 error. The peers round intermediate results to bfloat16.


def parser_with_rounds(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--rounds", type=int, default=rounds, help=f"turns for each contender (default: {rounds})"
    )
    return parser


def gaussian(rows: int, k: int, deviation: float = 1.0) -> torch.Tensor:
    return torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") * deviation


def random_weights(n: int, k: int, count: int = 2, format: str = "nvfp4") -> list[nvfp4.QuantizedTensor]:
    """Returns `count` weights that share any global scale, since the peers take gate and up as one matrix."""
    amax = 6 * k**-0.5 if format in ("nvfp4", "fp4") else None
    return [nvfp4.quantize(gaussian(n, k, k**-0.5), format, amax=amax) for _ in range(count)]


def copies(nbytes: float) -> range:
    """Returns a range over enough copies of `nbytes` of weights that no call finds its own in L2."""
    return range(math.ceil(_ROTATION_BYTES / nbytes))


def packed_copies(*parts: nvfp4.QuantizedTensor, **options: Any) -> list[nvfp4.PackedWeights]:
    return [
        nvfp4.pack(*parts, **options) for _ in copies(sum(q.codes.nbytes + q.scales.nbytes for q in parts))
    ]


def checked(op: str, x: Any, w: nvfp4.PackedWeights, column_step: int = 37, **options: Any) -> torch.Tensor:
    """Runs our operation and returns the result, after checking samples of three rows against the oracle."""
    result = getattr(nvfp4, op)(x, w, **options)
    m = x.shape[0]
    sample = {"rows": [0, m // 2, m - 1], "cols": slice(None, None, column_step)}
    report = nvfp4.verify(x, w, op=op, result=result, **sample, **options)
    assert report, report
    return result


def relative_error(values: torch.Tensor, expected: torch.Tensor) -> float:
    return float((values.float() - expected.float()).norm() / expected.float().norm())


def check_peer(name: str, result: Any, ours: torch.Tensor, tolerance: float = _PEER_TOLERANCE) -> None:
    error = relative_error(result, ours)
    assert error < tolerance, f"{name} is off by {error:.2g}"


def capture(calls: Sequence[Call]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph.replay


def microseconds(contenders: Mapping[str, Sequence[Call]], rounds: int = 3) -> dict[str, float]:
    """Returns each contender's time for one call, from graphs of about 2 ms that cycle through its calls."""
    gpu = get_gpu(torch.cuda.current_device())
    stream = torch.cuda.current_stream().cuda_stream
    replays, counts = {}, {}
    for name, calls in contenders.items():
        for call in calls:
            call()
        lap = timing.median_microseconds(gpu, stream, capture(calls), replays=1)
        repeated = list(calls) * math.ceil(_GRAPH_MICROSECONDS / lap)
        replays[name], counts[name] = capture(repeated), len(repeated)
    return {
        name: time / counts[name] for name, time in timing.time_in_turn(gpu, stream, replays, rounds).items()
    }


def table_row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def table_head(*names: str) -> None:
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, nvfp4 {nvfp4.__version__}\n")
    table_row(*names)
    table_row(*["---"] * len(names))


def tile_name(plan: nvfp4.Plan) -> str:
    return f"{plan.kernel} {'x'.join(map(str, plan.tile or ()))}"
