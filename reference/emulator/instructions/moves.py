"""Moves and selections, which copy bits without reading them as numbers."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import InFlight, Warp
from nvfp4.reference.emulator.parser import Register

_NIBBLE_SHIFTS = np.arange(0, 16, 4, dtype=np.uint32)


@instruction("mov.[busf]<width=8|16|32|64>", flow=Flow.BITS)
def move(warp: Warp, d: Any, a: Any, width: str) -> None:
    bits = int(width)
    if isinstance(a, list) and isinstance(d, list):
        raise EmulationError("a move between two vectors is not modelled")
    if isinstance(a, list):
        parts = np.stack([warp.bits(part, bits // len(a)) for part in a], 1)
        warp.set(d, parts.view(f"<u{bits // 8}")[:, 0])
    elif isinstance(d, list):
        parts = np.ascontiguousarray(warp.bits(a, bits))[:, None].view(f"<u{bits // 8 // len(d)}")
        for register, part in zip(d, parts.T, strict=True):
            warp.set(register, part.copy())
    elif isinstance(a, Register) and isinstance(value := warp.raw(a), InFlight) and warp.whole:
        warp.set_in_flight(d, value)  # a compiler's copy of an accumulator, which ptxas removes
    else:
        warp.set(d, warp.bits(a, bits))


@instruction("mov.pred")
def move_predicate(warp: Warp, d: Any, a: Any) -> None:
    warp.set(d, warp.bits(a, 1))


@instruction("selp.[busf]<width=16|32|64>", flow=Flow.BITS)
def select(warp: Warp, d: Any, a: Any, b: Any, choice: Any, width: str) -> None:
    warp.set(d, np.where(warp.bits(choice, 1), warp.bits(a, int(width)), warp.bits(b, int(width))))


@instruction("prmt.b32", flow=Flow.BITS)
def permute(warp: Warp, d: Any, a: Any, b: Any, choice: Any) -> None:
    """Each of four nibbles picks one of the eight bytes. Its top bit spreads that byte's sign instead."""
    both = warp.bits(b, 32).astype(np.uint64) << 32 | warp.bits(a, 32)
    nibbles = warp.bits(choice, 32)[:, None] >> _NIBBLE_SHIFTS
    picked = (both[:, None] >> (nibbles & 7) * 8).astype(np.int8)
    warp.set(d, np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0])
