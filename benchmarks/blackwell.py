"""Counts what decides the speed of the Blackwell kernels, which we cannot time. It needs no GPU."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import nvfp4
from benchmarks.machine_code import build, main_loop, print_table
from nvfp4._backends.gpu.memory import HostMemory
from nvfp4._backends.gpu.quantize import quantize_in
from nvfp4._backends.gpu.weights import DeviceWeights
from nvfp4._backends.select import BACKENDS
from nvfp4._core.interop import Origin
from nvfp4.cuda_kernels.host.families import SM80, SM90, SM100, SM100_F16, choose_schedule
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.device import Grid
from nvfp4.cuda_kernels.runtime.emulated import CARDS, EmulatedGpu
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import disassemble, versions
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.quantization import check_request

DUAL_GEMM_SHAPES = (256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168)  # M, N, K
# Each of Blackwell's tiles for 16-bit x is paired with the Hopper tile that gives one CTA the same shape.
SAME_SHAPE = {
    SM80.tile("16x128x256"): SM90.tile("16x128x256"),
    SM80.tile("32x128x128"): SM90.tile("32x128x128"),
    SM100_F16.tile("64x128x128"): SM90.tile("64x128x128"),
    SM100_F16.tile("128x128x128"): SM90.tile("128x128x128"),
    SM100_F16.tile("128x256x128"): SM90.tile("128x128x128"),
    SM100_F16.tile("256x256x128"): SM90.tile("256x128x64"),
}


class _Counting(EmulatedGpu):
    """An emulated card that notes whether each launch is a dependent one."""

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self.launches: list[bool] = []

    def launch(self, spec: KernelSpec, arguments: tuple[Any, ...], grid: Grid, stream: int) -> None:
        self.launches.append(grid.dependent)
        super().launch(spec, arguments, grid, stream)


def launches(backend: str) -> Iterator[tuple[str, list[bool]]]:
    """Runs each kind of call in the emulator, and yields whether each of its launches was dependent."""
    rng, card = np.random.default_rng(0), _Counting(BACKENDS[backend].targets[0])
    gate, up, down = (nvfp4.quantize(rng.standard_normal((64, 64))) for _ in range(3))
    w, w_down = (
        DeviceWeights(backend, card, [gate, up], [None] * 2),
        DeviceWeights(backend, card, [down], [None]),
    )
    x = rng.standard_normal((4, 64)).astype("bfloat16")

    def block() -> None:
        # `mlp` would quantize a NumPy x on the host, so this takes the path that it takes for a GPU's.
        request = check_request(x, "nvfp4", None, None, 0.01, "multiply")
        q = quantize_in(HostMemory(card, None), x, Origin("numpy"), request, False, True)
        nvfp4.mlp(q, w, w_down, hidden_global_scale=0.1)

    calls: dict[str, Callable[[], object]] = {
        "`gate_up_swiglu`, bfloat16 x": lambda: nvfp4.gate_up_swiglu(x, w),
        "`gate_up_swiglu`, NVFP4 x": lambda: nvfp4.gate_up_swiglu(nvfp4.quantize(x), w),
        "calibrated W4A4 `mlp`, bfloat16 x": block,
    }
    for name, call in calls.items():
        card.launches = []
        call()
        yield name, card.launches


def instructions(tile: Tile, backend: str) -> float:
    """Returns the instructions that all of a CTA's decoding warps execute for 64 k."""
    warps = getattr(tile, "decoder_warps", tile.consumer_threads // 32)
    return len(main_loop(disassemble(build(tile, backend).cubin))) * warps / tile.chunks


class Occupancy(NamedTuple):
    tile: Tile
    sms: int
    bytes_per_sm: int  # what the busiest SM fetches of x and the weights


def occupancy(m: int, n: int, k: int) -> Occupancy:
    """Returns how the planner spreads a fused call with NVFP4 x over a B200."""
    card = Card(*CARDS["sm_100a"][1:])
    schedule = choose_schedule(Problem(m, n // 16, k, x_format="nvfp4"), card, SM100, None)
    tile, sms = schedule.tile, min(schedule.ctas * schedule.split_ctas, card.sms)
    rounds = ceil_div(schedule.token_tiles * schedule.row_tiles * tile.ctas * schedule.split_ctas, sms)
    token_bytes = tile.tokens * (1 / 2 / tile.ctas + 1 / 16)  # A pair divides x's codes, but not its scales.
    return Occupancy(tile, sms, round(rounds * k / schedule.split_k * (token_bytes + 128 * 9 / 16)))


def main() -> None:
    print(f"ptxas {versions()['ptxas']}\n")
    counts = zip(launches("sm100"), launches("sm120"), strict=True)
    rows: list[tuple[object, ...]] = [
        (name, len(a), len(b), sum(a + b) == len(a + b)) for (name, a), (_, b) in counts
    ]
    print_table(("call", "launches on `sm100`", "on `sm120`", "all dependent"), rows)
    rows = [
        (
            f"`{ours.family}` {ours}",
            round(instructions(ours, "sm100")),
            theirs,
            round(instructions(theirs, "sm90")),
        )
        for ours, theirs in SAME_SHAPE.items()
    ]
    print_table(("tile on a B200", "instructions", "Hopper's tile", "instructions"), rows)
    found = {shape: occupancy(*shape) for shape in DUAL_GEMM_SHAPES}
    rows = [(*shape, tile, sms, round(nbytes / 1024)) for shape, (tile, sms, nbytes) in found.items()]
    print_table(("M", "N", "K", "tile", "SMs of 148", "KB for each SM"), rows)


if __name__ == "__main__":
    main()
