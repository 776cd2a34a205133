"""The `mbarrier` instructions, and the state of one barrier."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import byte_addresses, check_alignment
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import (
    effective_address,
    locate_shared,
    note_visit,
    own_offsets,
    uniform_address,
)
from nvfp4.reference.emulator.machine import MAX_MBARRIERS, Cta, Wait, Warp
from nvfp4.reference.emulator.ordering import new_clock
from nvfp4.reference.emulator.program import Address
from nvfp4.reference.emulator.targets import since

_OWN = "(.shared(::cta)?)?.b64"
_ANY = "(.<space=shared|shared::cta|shared::cluster>)?.b64"
_SCOPE = "(.cta|.cluster)?"
_WAIT = f"<parity=(?:.parity)?><order=(?:.acquire|.relaxed)?>{_SCOPE}{_OWN}"
_LIMIT = 1 << 20  # An mbarrier's counts of arrivals and of outstanding bytes must stay below this.


class Mbarrier:
    """The mbarrier at one address. It is an agent, whose time counts the phases that have ended there."""

    def __init__(self, cta: Cta, address: int, agent: int) -> None:
        self.cta, self.address, self.agent = cta, address, agent
        self.time = 0

    def start(self, count: int) -> None:
        self.valid, self.phase, self._bytes = True, 0, 0
        self._count = self._arrivals = count
        self._gathering = new_clock(self.cta.cluster.agents)
        self.clock = self._gathering.copy()

    def __str__(self) -> str:
        return (
            f"the mbarrier at {self.address}, which lacks {self._arrivals} arrivals and {self._bytes} bytes"
        )

    def arrive(self, clock: np.ndarray, expected_bytes: int = 0, count: int = 1) -> None:
        if self._arrivals < count:
            raise EmulationError(f"the mbarrier at {self.address} gets more than its {self._count} arrivals")
        np.maximum(self._gathering, clock, out=self._gathering)
        self._arrivals -= count
        self.credit(-expected_bytes)

    def credit(self, nbytes: int) -> None:
        self._bytes -= nbytes
        if abs(self._bytes) >= _LIMIT:
            raise EmulationError(f"the mbarrier at {self.address} cannot count {self._bytes} bytes")
        if self._arrivals == self._bytes == 0:
            self.phase, self.time, self._arrivals = self.phase + 1, self.time + 1, self._count
            self._gathering[self.agent] = self.time
            self.clock = self._gathering.copy()
            self.cta.cluster.time_outs = 0


def mbarrier_at(warp: Warp, cta: Cta, offset: int) -> Mbarrier:
    """Returns the mbarrier at this offset. Its initialisation must be ordered before the warp's access."""
    check_alignment(np.array([offset]), 8)
    cta.shared.use_mbarrier(warp, offset)
    if offset not in cta.mbarriers or not cta.mbarriers[offset].valid:
        raise EmulationError(f"there is no mbarrier at {offset} in CTA {cta.position}: it is uninitialised")
    return cta.mbarriers[offset]


def find_mbarrier(warp: Warp, address: int, space: str | None) -> Mbarrier:
    ((cta, _, offsets),) = locate_shared(warp, np.array([address]), space)
    return mbarrier_at(warp, cta, int(offsets[0]))


def _each_lane(warp: Warp, target: Address, amount: Any, space: str | None) -> Iterator[tuple[Mbarrier, int]]:
    addresses = effective_address(warp, target, 32).tolist()
    found = {address: find_mbarrier(warp, address, space) for address in set(addresses)}
    return zip(map(found.__getitem__, addresses), warp.get(amount, "u32")[warp.active].tolist(), strict=True)


@instruction(f"mbarrier.init{_OWN}", needs=since(80))
def initialise(warp: Warp, target: Address, count: Any) -> None:
    cta = warp.cta
    offsets = own_offsets(warp, target)
    cta.shared.write(warp, byte_addresses(offsets, 8), Data(np.zeros(8, np.uint8)))
    for offset, arrivals in zip(offsets.tolist(), warp.get(count, "u32")[warp.active].tolist(), strict=True):
        if offset not in cta.mbarriers:
            agent = cta.cluster.tensor_agents.stop + cta.rank * MAX_MBARRIERS + len(cta.mbarriers)
            cta.mbarriers[offset] = Mbarrier(cta, offset, agent)
        elif cta.mbarriers[offset].valid:
            warp.breach("an mbarrier is initialised once, unless mbarrier.inval comes between")
        if len(cta.mbarriers) > MAX_MBARRIERS or not 1 <= arrivals < _LIMIT:
            raise EmulationError(f"an mbarrier needs a positive count, and a CTA may have {MAX_MBARRIERS}")
        cta.mbarriers[offset].start(arrivals)


@instruction(f"mbarrier.inval{_OWN}", needs=since(80))
def invalidate(warp: Warp, target: Address) -> None:
    for barrier, _ in _each_lane(warp, target, 0, "shared"):
        warp.cta.shared.write(warp, barrier.address + np.arange(8), Data(np.zeros(8, np.uint8)))
        barrier.valid = False


@instruction(
    f"mbarrier.arrive<expects=.expect_tx><order=(?:.release|.relaxed)?>{_SCOPE}{_ANY}", needs=since(90)
)
@instruction(f"mbarrier.arrive<expects=><order=(?:.release|.relaxed)?>{_SCOPE}{_ANY}", needs=since(80))
def arrive(
    warp: Warp, state: Any, target: Address, amount: Any = 1, *, expects: str, order: str, space: str | None
) -> None:
    """Arrives once for each active lane, and writes to `state` the phase that the lane arrived in."""
    arrivals = list(_each_lane(warp, target, amount, space))
    phases = np.zeros(32, np.uint64)
    for barrier, _ in arrivals:
        if barrier.cta is not warp.cta and state is not None:
            raise EmulationError("an arrival on another CTA's mbarrier must discard its state")
        if order != ".relaxed":
            note_visit(warp, barrier.cta)
    clock = warp.release(order == ".relaxed")
    for lane, (barrier, number) in zip(np.flatnonzero(warp.active), arrivals, strict=True):
        phases[lane] = barrier.phase
        barrier.arrive(clock, *((number, 1) if expects else (0, number)))
    warp.set(state, phases)


@instruction(f"mbarrier.expect_tx(.relaxed)?{_SCOPE}{_ANY}", needs=since(90))
def expect(warp: Warp, target: Address, nbytes: Any, space: str | None) -> None:
    for barrier, number in _each_lane(warp, target, nbytes, space):
        barrier.credit(-number)


@instruction(f"mbarrier.complete_tx(.relaxed)?{_SCOPE}{_ANY}", needs=since(90))
def complete(warp: Warp, target: Address, nbytes: Any, space: str | None) -> None:
    for barrier, number in _each_lane(warp, target, nbytes, space):
        barrier.arrive(warp.release(relaxed=True), -number, count=0)


@instruction(f"mbarrier.try_wait{_WAIT}", needs=since(90))
@instruction(f"mbarrier.test_wait{_WAIT}", needs=since(80))
def try_wait(
    warp: Warp, done: Any, target: Address, phase: Any, time_limit: Any = None, *, parity: str, order: str
) -> Wait:
    """Blocks, as a slow thread might, and returns false only when the whole launch would otherwise stall.

    So a retry loop costs nothing, while a kernel that only peeks at a barrier still moves on.
    """
    barrier = find_mbarrier(warp, uniform_address(warp, target), "shared")
    wanted = warp.uniform(phase, "u32") if parity else warp.uniform(phase, "u64") % 2
    if wanted > 1:
        warp.breach(f"a parity is 0 or 1, not {wanted}")
    warp.set(done, np.ones(32, bool))
    lanes = warp.active

    def then() -> None:
        clock = warp.observed if order == ".relaxed" else warp.clock
        np.maximum(clock, barrier.clock, out=clock)

    def time_out() -> None:
        warp.active, warp.whole = lanes, False
        warp.set(done, np.zeros(32, bool))

    return Wait(
        lambda: f"parity {wanted} of {barrier},", lambda: (barrier.phase - wanted) % 2 == 1, then, time_out
    )
