"""Follows uninitialised bits through registers, so that a kernel may load padding and discard it.

The scheduler comes here only while a warp holds such bits.
"""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.instructions.registry import Flow, Operation
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Address, Instruction, Register


def _ones_where(chosen: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.where(chosen, ~np.zeros_like(like), np.zeros_like(like))


def _widen(changed: np.ndarray, flow: Flow) -> np.ndarray:
    """Extends a mask of changed bits to the whole numbers that they lie in, unless the flow is `BITS`."""
    if flow is Flow.BITS:
        return changed
    ones = ~np.zeros_like(changed)
    low = ones >> 4 * changed.itemsize
    parts = (low, ~low) if flow is Flow.HALVES else (ones,)
    return np.bitwise_or.reduce([part * (changed & part != 0) for part in parts])


def _changed_bits(
    warp: Warp, instruction: Instruction, operation: Operation, sources: list[Register]
) -> list[np.ndarray]:
    """Returns the result bits that differ between runs with the uninitialised bits clear and set."""
    saved = {register.name: warp.latest(register) for register in (*sources, *instruction.results)}
    masks = {register.name: warp.undefined[register.name].mask for register in sources}
    # Each source is also set alone, or the two sides of an xor would cancel.
    trials = [set(), *({name} for name in masks if operation.flow is Flow.BITS), set(masks)]
    outcomes = []
    for raised in trials:
        warp.registers.update(saved)
        for register in sources:
            old, mask = warp.latest(register), masks[register.name]
            warp.registers[register.name] = old | mask if register.name in raised else old & ~mask
        operation.run(warp, *instruction.operands)
        outcomes.append([warp.latest(register) for register in instruction.results])
    return [
        _widen(np.bitwise_or.reduce([other ^ first for other in others]), operation.flow)
        for first, *others in zip(*outcomes, strict=True)
    ]


def run_traced(warp: Warp, instruction: Instruction, operation: Operation) -> Any:
    sources = [register for register in instruction.sources if register.name in warp.undefined]
    if not sources or operation.flow is Flow.OWN:
        return operation.run(warp, *instruction.operands)
    if isinstance(instruction.operands[0], Address):
        for register in sources:
            warp.require_defined(register, "decides what is written to memory")
        return operation.run(warp, *instruction.operands)

    origin = warp.undefined[sources[0].name].origin
    outcome = None
    if operation.flow in (Flow.LANE, Flow.WARP):
        lanes = np.logical_or.reduce([warp.undefined[register.name].mask != 0 for register in sources])
        if operation.flow is Flow.WARP:
            lanes = np.full(32, (lanes & warp.active).any())
        outcome = operation.run(warp, *instruction.operands)
        masks = [_ones_where(lanes, warp.latest(register)) for register in instruction.results]
    else:
        masks = _changed_bits(warp, instruction, operation, sources)
    for register, mask in zip(instruction.results, masks, strict=True):
        warp.mark(register, mask, origin)
    return outcome
