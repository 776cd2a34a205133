"""The tcgen05 fences, and the tcgen05 instructions that a whole warp runs: allocation, loads and stores."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data, concatenate
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.fragments import Coordinates, tensor_memory_coordinates
from nvfp4.reference.emulator.global_memory import byte_addresses
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.instructions.spaces import own_offsets, uniform_address
from nvfp4.reference.emulator.machine import Cta, Wait, Warp
from nvfp4.reference.emulator.program import Address, Instruction, as_vector
from nvfp4.reference.emulator.targets import TCGEN05
from nvfp4.reference.emulator.tensor_memory import Region

CTA_GROUP = "cta_group::<cta_group=[12]>"
_SHAPE = "sync.aligned.<shape=32x32b|16x32bx2|16x64b|16x128b|16x256b>.x<repeats=1|2|4|8|16|32|64|128>.b32"


def check_one_cta_group(code: list[Instruction]) -> None:
    uses = {match[1]: line for line in code if (match := re.match(r"tcgen05.*cta_group::(\d)", line.opcode))}
    if len(uses) > 1:
        raise EmulationError(
            f"a kernel must not mix cta_group::1 ({uses['1']}) and cta_group::2 ({uses['2']})"
        )


def cta_group_members(warp: Warp, cta_group: str) -> list[Cta]:
    """Returns the warp's CTA for `cta_group::1`, or its pair of CTAs, even rank first, for `cta_group::2`."""
    if cta_group == "1":
        return [warp.cta]
    ctas = warp.cta.cluster.ctas
    even = warp.cta.rank & ~1
    if len(ctas) % 2:
        raise EmulationError(f"cta_group::2 needs a cluster of an even number of CTAs, not {len(ctas)}")
    for cta in ctas[even : even + 2]:
        if cta.exited:
            raise EmulationError(f"the peer, CTA {cta.position}, has exited")
    return ctas[even : even + 2]


@dataclass
class _Request:
    """An alloc or dealloc. With `cta_group::2`, one warp from each CTA of the pair must join in it."""

    what: str
    missing: int  # the number of warps that have yet to join
    column: int | None = None  # the first column, once the request has been carried out


def _collectively(
    warp: Warp, cta_group: str, what: str, attempt: Callable[[], int | None], then: Callable[[int], None]
) -> Wait:
    """Joins an alloc or dealloc, and waits until it has been carried out.

    `attempt` acts on all the CTAs, and returns the first column, or None if it has to wait. `then` receives
    that column.
    """
    ctas = cta_group_members(warp, cta_group)
    peer = ctas[0] if warp.cta is ctas[-1] else ctas[-1]
    if warp.cta.pair_request is not None:
        raise EmulationError("only one warp of a CTA may alloc or dealloc for the pair at a time")
    request = peer.pair_request or _Request(what, len(ctas))
    peer.pair_request = None
    if request.what != what:
        raise EmulationError(f"this CTA wants {what}, but its peer wants {request.what}")
    request.missing -= 1
    if request.missing:
        warp.cta.pair_request = request

    def ready() -> bool:
        if not request.missing and request.column is None:
            request.column = attempt()
        return request.column is not None

    def reason() -> str:
        return f"its peer to join in {what}" if request.missing else f"room for {what}"

    return Wait(reason, ready, lambda: then(request.column or 0))


@instruction(f"tcgen05.alloc.{CTA_GROUP}.sync.aligned(.shared::cta)?.b32", convergent=True, needs=TCGEN05)
def allocate(warp: Warp, slot: Address, columns: Any, cta_group: str) -> Wait:
    warp.require_all_lanes()
    uniform_address(warp, slot)
    count = warp.uniform(columns, "u32")
    own = warp.cta.tensor_memory
    offsets = own_offsets(warp, slot)[:1]
    if count not in (32, 64, 128, 256, 512):
        raise EmulationError(f"an allocation is a power of two from 32 to 512 columns, not {count}")
    if own.relinquished:
        raise EmulationError("the CTA allocates tensor memory after tcgen05.relinquish_alloc_permit")
    if count > own.last_request:
        raise EmulationError(f"an allocation of {count} columns follows a smaller one, of {own.last_request}")
    own.last_request = count
    memories = [cta.tensor_memory for cta in cta_group_members(warp, cta_group)]

    def attempt() -> int | None:
        if not (places := own.free_places(count)):
            return None
        # A card gives a lone CTA the lowest columns, and some kernels count on it.
        first = warp.cta.cluster.rng.choice(places) if warp.launch.breaches.strict else places[0]
        for memory in memories:
            memory.allocations[first] = count
        return first

    def publish(first: int) -> None:
        word = np.array([first], np.uint32).view(np.uint8)
        warp.cta.shared.write(warp, byte_addresses(offsets, 4), Data(word))

    return _collectively(warp, cta_group, f"an alloc of {count} columns", attempt, publish)


@instruction(f"tcgen05.dealloc.{CTA_GROUP}.sync.aligned.b32", convergent=True, flow=Flow.OWN, needs=TCGEN05)
def deallocate(warp: Warp, address: Any, columns: Any, cta_group: str) -> Wait:
    warp.require_all_lanes()
    first, count = warp.uniform(address, "u32"), warp.uniform(columns, "u32")
    if warp.cta.tensor_memory.allocations.get(first) != count:
        raise EmulationError(f"the CTA has no allocation of {count} columns at {first:#x}")
    memories = [cta.tensor_memory for cta in cta_group_members(warp, cta_group)]
    for memory in memories:
        memory.check_unused(warp, first, count)

    def attempt() -> int:
        for memory in memories:
            memory.check_unused(warp, first, count)  # More may have been issued while the warp waited.
            memory.free(first)
        return first

    return _collectively(warp, cta_group, f"a dealloc of {count} columns at {first}", attempt, lambda _: None)


@instruction("tcgen05.relinquish_alloc_permit.cta_group::[12].sync.aligned", convergent=True, needs=TCGEN05)
def relinquish(warp: Warp) -> None:
    warp.require_all_lanes()
    warp.cta.tensor_memory.relinquished = True


def tensor_address(warp: Warp, operand: Address) -> int:
    """Returns an address with no bits above its lane's.

    CUTLASS leaves a scale's id in the top two bits, and counts the lanes of a pair's second CTA from 128.
    """
    return uniform_address(warp, operand) & ~(3 << 30 | warp.cta.rank % 2 << 23)


def _reach(
    warp: Warp, operand: Address, shape: str, repeats: str, registers: int
) -> tuple[Region, Coordinates]:
    warp.require_all_lanes()
    cells = tensor_memory_coordinates(shape, int(repeats))
    if cells[0].shape[1] != registers or registers > 128:
        raise EmulationError(f"illegal shape: {shape}.x{repeats} with {registers} registers")
    lanes, columns = (int(axis.max()) + 1 for axis in cells)
    address, first = tensor_address(warp, operand), 32 * (warp.index % 4)
    if first and address >> 16 < 32:  # A card adds the warp's first lane, and some kernels count on it.
        warp.breach(f"the warp is outside its tensor-memory lanes, since its address leaves out lane {first}")
        address += first << 16
    region = Region.at(address, lanes, columns)
    if region.lanes.start not in range(first, first + 32, lanes):
        raise EmulationError(
            f"the warp is outside its tensor-memory lanes, {first} to {first + 31}, or misaligned in them:"
            f" it addresses lanes {region.lanes.start} to {region.lanes.stop - 1}"
        )
    return region, cells


def _read(warp: Warp, source: Address, shape: str, repeats: str, registers: int) -> Data:
    region, cells = _reach(warp, source, shape, repeats, registers)
    return warp.cta.tensor_memory.read(warp.tensor.begin(warp, warp.tensor.loads), region)[cells]


def _write(warp: Warp, target: Address, shape: str, repeats: str, data: Data) -> None:
    region, cells = _reach(warp, target, shape, repeats, data.bytes.shape[1])
    data = data.placed((*(side.stop - side.start for side in region), 4), cells)
    warp.cta.tensor_memory.write(warp.tensor.begin(warp, warp.tensor.stores), region, data)


def _halves(address: Address, split: tuple[int, ...]) -> list[Address]:
    """Returns the address of the whole warp or, for the shape 16x32bx2, of each half of it."""
    return [address._replace(offset=address.offset + offset) for offset in (0, *split)]


@instruction(f"tcgen05.ld.{_SHAPE}", convergent=True, flow=Flow.OWN, needs=TCGEN05)
def load(warp: Warp, d: Any, source: Address, *split: int, shape: str, repeats: str) -> None:
    """Loads registers, usable at once (PTX ISA 9.7.16.6.4.5). The memory stays busy until `wait::ld`."""
    registers = as_vector(d)
    parts = [_read(warp, at, shape, repeats, len(registers)) for at in _halves(source, split)]
    warp.scatter(registers, concatenate(parts))


@instruction(f"tcgen05.st.{_SHAPE}", convergent=True, flow=Flow.OWN, needs=TCGEN05)
def store(warp: Warp, target: Address, *operands: Any, shape: str, repeats: str) -> None:
    data, places = warp.gather(as_vector(operands[-1]), 32), _halves(target, operands[:-1])
    for half, at in enumerate(places):
        # With no distance between the halves, a warp stores the same values twice.
        if not half or at != target:
            _write(warp, at, shape, repeats, data[16 * half :][: 32 // len(places)])


@instruction("tcgen05.wait::<what=ld|st>.sync.aligned", convergent=True, needs=TCGEN05)
def wait(warp: Warp, what: str) -> None:
    warp.require_all_lanes()
    queue = warp.tensor
    agent = queue.loads if what == "ld" else queue.stores
    queue.clock[agent] = queue.counts[agent]


@instruction("tcgen05.fence::before_thread_sync", needs=TCGEN05)
def fence_before(warp: Warp) -> None:
    """Lets the next barrier, even a relaxed one, carry what this warp has awaited or queued."""
    agents = warp.cta.cluster.tensor_agents
    warp.fenced_clock[agents] = np.maximum(warp.clock[agents], warp.tensor.clock[agents])
    warp.clock[agents] = warp.fenced_clock[agents]


@instruction("tcgen05.fence::after_thread_sync", needs=TCGEN05)
def fence_after(warp: Warp) -> None:
    warp.tensor.clock = np.maximum.reduce([warp.tensor.clock, warp.clock, warp.observed])
