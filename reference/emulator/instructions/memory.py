"""Ordinary loads, stores and reductions."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import byte_addresses
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.parser import Address
from nvfp4.reference.emulator.shared_memory import SharedMemory

_SPACE = "<space=param|global|shared|shared::cta|shared::cluster>"
_TYPE = "(.v[24])?.<sign=[busf]><width=8|16|32|64>"
_RANK_SHIFT = 24  # a `mapa` address holds the block's rank, plus one, from this bit up


def effective_address(warp: Warp, operand: Address, bits: int) -> np.ndarray:
    """int64, for each active lane."""
    return (warp.bits(operand.base, bits) + warp.bits(operand.offset, bits))[warp.active].astype(np.int64)


def _shared(warp: Warp, operand: Address, nbytes: int, space: str) -> tuple[SharedMemory, np.ndarray]:
    addresses, block = effective_address(warp, operand, 32), warp.block
    if space == "shared::cluster" and (tag := int(addresses[0]) >> _RANK_SHIFT):
        block, addresses = block.cluster.blocks[tag - 1], addresses - (tag << _RANK_SHIFT)
        if block.exited:
            raise EmulationError(f"block {block.position} has exited, and its shared memory with it")
    return block.shared, byte_addresses(addresses, nbytes)


@instruction("mapa.shared::cluster.u32")
def map_to_block(warp: Warp, d: Any, address: Any, rank: Any) -> None:
    block = warp.uniform(rank, "u32")
    if block >= len(warp.block.cluster.blocks):
        raise EmulationError(f"the cluster has no block of rank {block}")
    warp.set(d, warp.bits(address, 32) % (1 << _RANK_SHIFT) + ((block + 1) << _RANK_SHIFT))


@instruction(f"ld.{_SPACE}(.nc)?{_TYPE}")
def load(warp: Warp, d: Any, source: Address, space: str, sign: str, width: str) -> None:
    registers, item = d if isinstance(d, list) else [d], int(width) // 8
    data = np.zeros((32, item * len(registers)), np.uint8)
    if space.startswith("shared"):
        shared, offsets = _shared(warp, source, data.shape[1], space)
        data[warp.active] = shared.read(warp, offsets)
    else:
        data[warp.active] = warp.launch.memory.read(
            byte_addresses(effective_address(warp, source, 64), data.shape[1])
        )
    for register, values in zip(registers, data.view(f"<{'i' if sign == 's' else 'u'}{item}").T, strict=True):
        warp.set(register, values.copy())


@instruction(f"st.{_SPACE}{_TYPE}")
def store(warp: Warp, target: Address, a: Any, space: str, sign: str, width: str) -> None:
    values = [warp.bits(operand, int(width)) for operand in (a if isinstance(a, list) else [a])]
    data = np.stack(values, 1)[warp.active].view(np.uint8)
    if space.startswith("shared"):
        shared, offsets = _shared(warp, target, data.shape[1], space)
        shared.write(warp, offsets, data)
    else:
        warp.launch.memory.write(byte_addresses(effective_address(warp, target, 64), data.shape[1]), data)


@instruction("red.global.<op=min|max>.u32")
def reduce(warp: Warp, target: Address, a: Any, op: str) -> None:
    memory, places = warp.launch.memory, byte_addresses(effective_address(warp, target, 64), 4)
    for place, value in zip(places, warp.bits(a, 32)[warp.active], strict=True):
        combined = getattr(np, f"{op}imum")(memory.read(place).view("<u4"), value)
        memory.write(place, combined.view(np.uint8))
