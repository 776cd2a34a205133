"""Moves and selections, which copy bits without reading them as numbers."""

from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import UNSIGNED, InFlight, Warp
from nvfp4.reference.emulator.parser import Register

_NIBBLE_SHIFTS = np.arange(0, 16, 4, dtype=np.uint32)


@instruction("mov.[busf]<width=8|16|32|64>", flow=Flow.BITS)
def move(warp: Warp, d: Any, a: Any, width: str) -> None:
    bits = int(width)
    if isinstance(a, list):
        count = len(a)
        parts = np.empty(32 * count, UNSIGNED[bits // count])
        for index, part in enumerate(a):
            parts[index::count] = warp.bits(part, bits // count)
        warp.set(d, parts.view(UNSIGNED[bits]))
    elif isinstance(d, list):
        count = len(d)
        parts = np.ascontiguousarray(warp.bits(a, bits)).view(UNSIGNED[bits // count])
        for index, register in enumerate(d):
            warp.set(register, parts[index::count])
    elif isinstance(a, Register) and isinstance(value := warp.registers.get(a.name), InFlight) and warp.whole:
        warp.set_in_flight(d, value)  # A compiler may copy an accumulator in flight; ptxas removes the copy.
    else:
        warp.set(d, warp.bits(a, bits))


@instruction("mov.pred")
def move_predicate(warp: Warp, d: Any, a: Any) -> None:
    warp.set(d, warp.bits(a, 1))


@instruction("selp.[busf]<width=16|32|64>", flow=Flow.BITS)
def select(warp: Warp, d: Any, a: Any, b: Any, choice: Any, width: str) -> None:
    warp.set(d, np.where(warp.bits(choice, 1), warp.bits(a, int(width)), warp.bits(b, int(width))))


@lru_cache(maxsize=256)
def _byte_picks(choices: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """Decodes `prmt` selectors into an index of the bytes of all lanes' a, followed by all lanes' b.

    The second result flags the bytes that spread their sign, and is None if none does.
    """
    nibbles = np.frombuffer(choices, np.uint32)[:, None] >> _NIBBLE_SHIFTS
    places = (nibbles & 4) * 32 + 4 * np.arange(32)[:, None] + (nibbles & 3)
    return places.astype(np.intp).ravel(), (nibbles & 8).ravel() if (nibbles & 8).any() else None


@instruction("prmt.b32", flow=Flow.BITS)
def permute(warp: Warp, d: Any, a: Any, b: Any, choice: Any) -> None:
    """Picks one of eight bytes with each of four nibbles. A nibble's top bit spreads that byte's sign."""
    places, spreads = _byte_picks(warp.bits(choice, 32).tobytes())
    picked = np.concatenate([warp.bits(a, 32), warp.bits(b, 32)]).view(np.int8)[places]
    warp.set(d, (picked if spreads is None else np.where(spreads, picked >> 7, picked)).view(np.uint32))
