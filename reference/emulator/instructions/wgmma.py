"""`wgmma` on 16-bit types and on E4M3, with A in registers or in shared memory. A warp computes 16 rows."""

from functools import partial
from typing import Any

import numpy as np

from nvfp4.reference.adders import ADDER_16BIT, ADDER_FP8_HOPPER
from nvfp4.reference.emulator.data import Data, trace_product
from nvfp4.reference.emulator.descriptors import tile_addresses
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.fragments import a_coordinates, d_coordinates
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import Wait, Warp
from nvfp4.reference.emulator.targets import WGMMA
from nvfp4.reference.emulator.tensor_cores import multiply_bytes, multiply_halves, negated


def _read(warp: Warp, descriptor: Any, rows: int, transposed: int, own: slice = slice(None)) -> Data:
    offsets = tile_addresses(warp, descriptor, rows, transposed_item=2 * transposed)[own]
    return warp.cta.shared.read_as(warp, offsets, warp.tensor.pipe, warp.wgmma_commits + 1)


_multiplies = partial(instruction, convergent=True, flow=Flow.OWN, needs=WGMMA)


@_multiplies(r"wgmma.mma_async.sync.aligned.m64n<columns=\d+>k32.f32.e4m3.e4m3")
def multiply_e4m3(
    warp: Warp, d: list[Any], a: Any, b: Any, accumulate: Any, *signs: int, columns: str
) -> None:
    """Bytes cannot be transposed, so this form has only the signs."""
    k_major = (0,) if isinstance(a, list) else (0, 0)
    multiply(warp, d, a, b, accumulate, *signs, *k_major, columns=columns, kind="e4m3")


@_multiplies(r"wgmma.mma_async.sync.aligned.m64n<columns=\d+>k16.f32.<kind=b?f16>.(?P=kind)")
def multiply(
    warp: Warp, d: list[Any], a: Any, descriptor: Any, accumulate: Any, *options: int, columns: str, kind: str
) -> None:
    """`options` are the signs of A and B, then whether A, if it is in shared memory, and B are MN-major."""
    warp.require_all_lanes()
    in_registers = isinstance(a, list)
    if len(options) != 4 - in_registers or set(options[:2]) - {1, -1} or set(options[2:]) - {0, 1}:
        raise EmulationError(f"illegal signs and transpositions {options}")
    if stale := warp.unfenced.intersection(register.name for register in (d + a if in_registers else d)):
        warp.breach(f"{min(stale).split('#')[0]} was written with no wgmma.fence after")
    n, first_row = int(columns), 16 * (warp.index % 4)
    if in_registers:
        left = warp.gather(a, 32).placed((16, 32), a_coordinates())
    else:
        left = _read(warp, a, 64, options[2], slice(first_row, first_row + 16))
    if options[0] != options[1]:
        left = negated(left, kind)
    acc = Data(np.zeros((16, n, 4), np.uint8))
    if warp.uniform(accumulate, "pred"):
        old = np.stack([warp.latest(register) for register in d], 1)[..., None].view(np.uint8)
        acc = Data(old, warp.marks(d, 32)).placed((16, n, 4), d_coordinates(n))
    right = _read(warp, descriptor, n, options[-1])

    if kind == "e4m3":
        product = partial(multiply_bytes, types=(kind, kind), adder=ADDER_FP8_HOPPER)
    else:
        product = partial(multiply_halves, kind=kind, adder=ADDER_16BIT)
    result = trace_product(product, [left, right, acc])[d_coordinates(n)]
    for register, values in zip(d, result.bytes.view(np.uint32)[..., 0].T.copy(), strict=True):
        warp.set_in_flight(register, values, warp.wgmma_commits)
    warp.mark_vector(d, result)


@instruction("wgmma.fence.sync.aligned", convergent=True, needs=WGMMA)
def fence(warp: Warp) -> None:
    warp.unfenced.clear()


@instruction("wgmma.commit_group.sync.aligned", convergent=True, needs=WGMMA)
def commit(warp: Warp) -> None:
    warp.wgmma_commits += 1


@instruction("wgmma.wait_group.sync.aligned", convergent=True, needs=WGMMA)
def wait(warp: Warp, may_remain: int) -> Wait:
    """Awaits the whole warpgroup's operations, so one thread may then release their operands for all."""
    ended, first = warp.wgmma_commits - may_remain, warp.index // 4 * 4
    warpgroup = warp.cta.warps[first : first + 4]

    def then() -> None:
        for each in warpgroup:
            warp.clock[each.tensor.pipe] = max(warp.clock[each.tensor.pipe], ended)
        warp.in_flight = {name: group for name, group in warp.in_flight.items() if group >= ended}

    return Wait(
        lambda: "the wgmma of the rest of its warpgroup",
        lambda: all(each.wgmma_commits >= ended for each in warpgroup),
        then,
    )
