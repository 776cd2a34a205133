"""`wgmma` on 16-bit types, with A in registers and B K-major in shared memory. A warp computes 16 rows."""

from functools import partial
from typing import Any

import numpy as np

from nvfp4.reference.adders import ADDER_16BIT
from nvfp4.reference.emulator.data import Data, trace_product
from nvfp4.reference.emulator.descriptors import operand_addresses
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.fragments import a_coordinates, d_coordinates
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.targets import WGMMA
from nvfp4.reference.emulator.tensor_cores import multiply_halves


def _read(warp: Warp, offsets: np.ndarray) -> Data:
    warp.wgmmas.open.append(offsets)
    return warp.cta.shared.begin_async_read(warp, offsets, "wgmma")


@instruction(
    r"wgmma.mma_async.sync.aligned.m64n<columns=\d+>k16.f32.<kind=b?f16>.(?P=kind)",
    convergent=True,
    flow=Flow.OWN,
    needs=WGMMA,
)
def multiply(
    warp: Warp, d: list[Any], a: Any, descriptor: Any, accumulate: Any, *options: int, columns: str, kind: str
) -> None:
    if not isinstance(a, list) or options != (1, 1, 0):
        raise EmulationError("only A in registers, with no negation or transposition, is modelled")
    warp.require_all_lanes()
    if stale := warp.unfenced.intersection(register.name for register in d + a):
        raise EmulationError(f"{min(stale).split('#')[0]} was written with no wgmma.fence after")
    n = int(columns)
    left = warp.gather(a, 32).placed((16, 32), a_coordinates())
    acc = Data(np.zeros((16, n, 4), np.uint8))
    if warp.uniform(accumulate, "pred"):
        old = np.stack([warp.latest(register) for register in d], 1)[..., None].view(np.uint8)
        acc = Data(old, warp.marks(d, 32)).placed((16, n, 4), d_coordinates(n))
    right = _read(warp, operand_addresses(warp.uniform(descriptor, "u64"), n))

    product = partial(multiply_halves, kind=kind, adder=ADDER_16BIT)
    result = trace_product(product, [left, right, acc])[d_coordinates(n)]
    for register, values in zip(d, result.bytes.view(np.uint32)[..., 0].T.copy(), strict=True):
        warp.set_in_flight(register, values, warp.wgmmas.commits)
    warp.mark_vector(d, result)


@instruction("wgmma.fence.sync.aligned", convergent=True, needs=WGMMA)
def fence(warp: Warp) -> None:
    warp.unfenced.clear()


@instruction("wgmma.commit_group.sync.aligned", convergent=True, needs=WGMMA)
def commit(warp: Warp) -> None:
    warp.wgmmas.commit()


@instruction("wgmma.wait_group.sync.aligned", convergent=True, needs=WGMMA)
def wait(warp: Warp, may_remain: int) -> None:
    for offsets in warp.wgmmas.end(may_remain):
        warp.cta.shared.end_async_read(warp, offsets, "wgmma")
    first_open = warp.wgmmas.commits - may_remain
    warp.in_flight = {name: group for name, group in warp.in_flight.items() if group >= first_open}
