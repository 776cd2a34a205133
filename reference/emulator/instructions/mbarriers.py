"""mbarriers, and the tensor copies that complete on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import byte_addresses
from nvfp4.reference.emulator.instructions.memory import effective_address
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import MAX_MBARRIERS, Wait, Warp
from nvfp4.reference.emulator.parser import Address
from nvfp4.reference.emulator.tensor_maps import TensorMap, swizzle

_SHARED = "shared(::cta)?"


class Mbarrier:
    """As an agent, its time is the number of phases that have ended."""

    def __init__(self, address: int, count: int, agent: int, agents: int) -> None:
        self.address, self.agent, self._count = address, agent, count
        self.phase, self._arrivals, self._bytes = 0, count, 0
        self._gathering, self.clock = np.zeros(agents, np.int32), np.zeros(agents, np.int32)

    def arrive(self, clock: np.ndarray, expected_bytes: int) -> None:
        if self._arrivals == 0:
            raise EmulationError(f"the mbarrier at {self.address} gets more than its {self._count} arrivals")
        np.maximum(self._gathering, clock, out=self._gathering)
        self._arrivals -= 1
        self.credit(-expected_bytes)

    def credit(self, nbytes: int) -> None:
        self._bytes -= nbytes
        if self._arrivals == self._bytes == 0:
            self.phase, self._arrivals = self.phase + 1, self._count
            self._gathering[self.agent] = self.phase
            self.clock = self._gathering.copy()


def _mbarriers(warp: Warp, operand: Address) -> Iterator[Mbarrier]:
    """One for each active lane."""
    addresses = effective_address(warp, operand, 32)
    warp.block.shared.read(warp, byte_addresses(addresses, 8))  # it must be initialised, and known to be
    for address in addresses.tolist():
        if address not in warp.block.mbarriers:
            raise EmulationError(f"there is no mbarrier at {address}")
        yield warp.block.mbarriers[address]


@instruction(f"mbarrier.init.{_SHARED}.b64")
def initialise(warp: Warp, target: Address, count: Any) -> None:
    block, cluster, addresses = warp.block, warp.block.cluster, effective_address(warp, target, 32)
    block.shared.write(warp, byte_addresses(addresses, 8), np.zeros(8, np.uint8))
    for address, arrivals in zip(
        addresses.tolist(), warp.get(count, "u32")[warp.active].tolist(), strict=True
    ):
        if address in block.mbarriers or len(block.mbarriers) == MAX_MBARRIERS or not 1 <= arrivals < 2**20:
            raise EmulationError(
                f"an mbarrier is initialised once, with a positive count, up to {MAX_MBARRIERS}"
            )
        agent = len(cluster.warps) + block.rank * MAX_MBARRIERS + len(block.mbarriers)
        block.mbarriers[address] = Mbarrier(address, arrivals, agent, cluster.agents)


@instruction(f"mbarrier.arrive<expects=(?:.expect_tx)?>.{_SHARED}.b64")
def arrive(warp: Warp, state: Any, target: Address, nbytes: Any = 0, *, expects: str) -> None:
    if state is not None or (nbytes != 0 and not expects):
        raise EmulationError("an arrival's state result and count are not modelled")
    barriers, clock = list(_mbarriers(warp, target)), warp.release()
    for barrier, expected in zip(barriers, warp.get(nbytes, "u32")[warp.active].tolist(), strict=True):
        barrier.arrive(clock, expected)


@instruction(f"mbarrier.try_wait.parity.{_SHARED}.b64")
def try_wait(warp: Warp, done: Any, target: Address, parity: Any) -> Wait:
    """It may block, and here it always does, which turns an endless retry loop into a reported deadlock."""
    warp.uniform(target.base, "u32")
    barrier, wanted = next(_mbarriers(warp, target)), warp.uniform(parity, "u32")
    if wanted > 1:
        raise EmulationError(f"a parity is 0 or 1, not {wanted}")
    warp.set(done, np.ones(32, bool))
    reason = f"parity {wanted} of the mbarrier at {barrier.address}"
    return Wait(reason, lambda: barrier.phase % 2 != wanted, lambda: warp.acquire(barrier.clock))


@instruction(
    "cp.async.bulk.tensor.[1-5]d.shared::(cta|cluster).global(.tile)?.mbarrier::complete_tx::bytes(.L2::cache_hint)?"
)
def copy_tensor(warp: Warp, target: Address, source: Address, signal: Address, policy: Any = None) -> None:
    if warp.active.sum() != 1:
        raise EmulationError(f"{warp.active.sum()} lanes each start this copy; only one is modelled")
    (barrier,), (start,) = _mbarriers(warp, signal), effective_address(warp, target, 32)
    if start % 128:
        raise EmulationError(f"misaligned: a tensor copy's destination, {start}, must be a multiple of 128")
    memory, shared = warp.launch.memory, warp.block.shared
    tensor = TensorMap.load(memory, int(effective_address(warp, source, 64)[0]))
    box = tensor.read_box(memory, [warp.uniform(coordinate, "s32") for coordinate in source.coordinates])
    offsets = swizzle(start + np.arange(len(box)), tensor.swizzle_bytes)
    shared.begin_async_write(warp, offsets, barrier.agent)

    def complete() -> None:
        shared.end_async_write(offsets, box, barrier.phase + 1)
        barrier.credit(len(box))

    warp.block.cluster.in_flight.append((warp.block, complete))
