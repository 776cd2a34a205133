"""`clusterlaunchcontrol`, with which a running cluster takes over the work of one that has not started."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.global_memory import byte_addresses
from nvfp4.reference.emulator.instructions.bulk_copies import send
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import own_offsets
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Address, as_vector
from nvfp4.reference.emulator.registers import Lanes
from nvfp4.reference.emulator.targets import since

_QUERY = "clusterlaunchcontrol.query_cancel"


@instruction(
    "clusterlaunchcontrol.try_cancel.async(.shared::cta)?.mbarrier::complete_tx::bytes"
    "<multicast=(?:.multicast::cluster::all)?>.b128",
    needs=since(100),
)
def try_cancel(warp: Warp, target: Address, signal: Address, multicast: str) -> None:
    """Sends the opaque response, which here is the cancelled cluster's first CTA, and 1 if there was one."""
    waiting = warp.launch.waiting
    mask = (1 << len(warp.cta.cluster.ctas)) - 1 if multicast else None
    for _ in warp.each_lane():
        response = np.array([*waiting.pop(), 1] if waiting else [0] * 4, np.uint32).view(np.uint8)
        offsets = byte_addresses(own_offsets(warp, target), 16)[0]
        send(warp, warp.cta, offsets, Data(response), 16, signal, "shared::cta", mask, False)


@instruction(f"{_QUERY}.is_canceled.pred.b128", needs=since(100))
def is_cancelled(lanes: Lanes, d: Any, response: list[Any]) -> None:
    lanes.set(d, lanes.bits(response[1], 64) >> 32 != 0)


@instruction(f"{_QUERY}.get_first_ctaid(::<axis=[xyz]>|.v4).b32.b128", needs=since(100))
def first_cta(lanes: Lanes, d: Any, response: list[Any], axis: str | None) -> None:
    low, high = (lanes.bits(half, 64) for half in response)
    for register, value in zip(
        as_vector(d), [low, low >> 32, high]["xyz".index(axis or "x") :], strict=False
    ):
        lanes.set(register, value)
