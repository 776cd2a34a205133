"""Finds what an address points at in each state space, and converts addresses between spaces.

A global address is also generic. An address in any other space is an offset, which fits in 32 bits.
"""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import RANK_SHIFT, Cta, Warp
from nvfp4.reference.emulator.program import Address
from nvfp4.reference.emulator.registers import LANES, Lanes
from nvfp4.reference.emulator.targets import since

_SHARED_WINDOW = 1 << 36  # the generic address of shared memory, which is below every allocation


def effective_address(warp: Warp, operand: Address, bits: int) -> np.ndarray:
    """Returns the address that each active lane gives, as int64."""
    warp.require_defined(operand.base, "decides an address")
    base = warp.bits(operand.base, bits)
    return (base + warp.bits(operand.offset, bits) if operand.offset else base)[warp.active].astype(np.int64)


def uniform_address(warp: Warp, operand: Address, bits: int = 32) -> int:
    warp.require_defined(operand.base, "decides an address")
    return (warp.uniform(operand.base, f"u{bits}") + operand.offset) % (1 << bits)


def is_shared(warp: Warp, operand: Address, space: str | None) -> bool:
    """Returns whether an address is in shared memory. With no `space`, it is a generic address."""
    if space:
        return "shared" in space
    inside = effective_address(warp, operand, 64) >> 32 == _SHARED_WINDOW >> 32
    if inside.any() != inside.all():
        raise EmulationError("generic addresses in both shared and global memory at once are not modelled")
    return bool(inside[0])


def cta_of_rank(warp: Warp, rank: int) -> Cta:
    ctas = warp.cta.cluster.ctas
    if rank >= len(ctas):
        raise EmulationError(f"out of bounds: the cluster has no CTA of rank {rank}")
    cta = ctas[rank]
    if cta is not warp.cta:
        if cta.exited:
            raise EmulationError(f"CTA {cta.position} has exited, and its shared memory with it")
        if not warp.cluster_waits and not any(warp.clock[other.agent] for other in cta.warps):
            raise EmulationError(f"CTA {cta.position} is accessed with no barrier since it started")
    return cta


def locate_shared(warp: Warp, addresses: np.ndarray, space: str | None) -> list[tuple[Cta, Any, np.ndarray]]:
    """Returns each CTA that is addressed, with an index of the addresses in it, and their offsets."""
    ranks, offsets = addresses >> RANK_SHIFT, addresses & (1 << RANK_SHIFT) - 1
    own = warp.cta
    if not np.count_nonzero(ranks != own.rank):
        return [(own, ..., offsets)]
    if space and "cluster" not in space:
        # An address with no rank bits is a bare offset, which also means the warp's own CTA.
        if np.count_nonzero(foreign := (ranks != 0) & (ranks != own.rank)):
            raise EmulationError(
                f"out of bounds: {addresses[foreign][0]:#x} is not in this CTA's shared memory"
            )
        return [(own, ..., offsets)]
    return [(cta_of_rank(warp, rank), ranks == rank, offsets[ranks == rank]) for rank in set(ranks.tolist())]


def own_offsets(warp: Warp, operand: Address) -> np.ndarray:
    """Returns each active lane's offset, for an instruction that reaches only its own CTA's shared memory."""
    return locate_shared(warp, effective_address(warp, operand, 32), "shared::cta")[0][2]


def note_visit(warp: Warp, cta: Cta) -> None:
    """Records an access to another CTA's shared memory. That CTA must not exit until it knows it is over."""
    if cta is not warp.cta:
        cta.visits[warp] = warp.time, warp.cluster_arrivals


def read_global(warp: Warp, addresses: np.ndarray) -> Data:
    memory = warp.launch.memory
    return warp.trace(memory.fetch(addresses), lambda first: memory.describe(int(addresses.flat[first])))


def write_global(warp: Warp, addresses: np.ndarray, data: Data) -> None:
    warp.refuse(data.origin, "is stored to global memory")
    warp.launch.memory.write(addresses, data.bytes)


def _window(warp: Warp, space: str) -> Any:
    """Returns the generic address at which constant or local memory starts, for all lanes or for each."""
    if space != "local":
        return np.uint64(warp.launch.constants_pointer)
    return (warp.local_memory.pointer + warp.launch.local_bytes * LANES).astype(np.uint64)


def generic_address(warp: Warp, operand: Address, space: str | None) -> np.ndarray:
    """Returns each active lane's address in any space but shared memory, as a generic one."""
    addresses = effective_address(warp, operand, 64)
    if space in (None, "global"):
        return addresses
    return addresses + np.broadcast_to(_window(warp, str(space)), 32)[warp.active].astype(np.int64)


@instruction("cvta(.to)?.global.u64")
def same_address(lanes: Lanes, d: Any, a: Any) -> None:
    lanes.set(d, lanes.bits(a, 64))


@instruction("cvta<narrows=(?:.to)?>.<space=param|const|local>(::entry)?.u64")
def convert_offset(warp: Warp, d: Any, a: Any, narrows: str, space: str) -> None:
    warp.set(d, (np.subtract if narrows else np.add)(warp.bits(a, 64), _window(warp, space)))


@instruction("cvta<narrows=(?:.to)?>.shared(::cta|::cluster)?.u64")
def convert_shared(lanes: Lanes, d: Any, a: Any, narrows: str) -> None:
    lanes.set(d, lanes.bits(a, 64) & 0xFFFF_FFFF | (0 if narrows else _SHARED_WINDOW))


@instruction("mapa(.shared::cluster)?.u<width=32|64>", needs=since(90))
def map_to_cta(lanes: Lanes, d: Any, address: Any, rank: Any, width: str) -> None:
    """Takes any rank, since kernels map in every lane and then use the address only in some."""
    ranks = lanes.bits(rank, 8).astype(np.uint64)
    lanes.set(d, lanes.bits(address, int(width)) & ~np.uint64(0xFF << RANK_SHIFT) | ranks << RANK_SHIFT)
