"""Moves and selections, which copy bits without reading them as numbers."""

from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.program import Register
from nvfp4.reference.emulator.registers import UNSIGNED, Lanes

_NIBBLE_SHIFTS = np.arange(0, 16, 4, dtype=np.uint32)


@instruction("mov.[busf]<width=8|16|32|64>", flow=Flow.BITS)
def move(lanes: Lanes, d: Any, a: Any, width: str) -> None:
    bits = int(width)
    if isinstance(a, list):
        count = len(a)
        parts = np.empty(lanes.size * count, UNSIGNED[bits // count])
        for index, part in enumerate(a):
            parts[index::count] = lanes.bits(part, bits // count)
        lanes.set(d, parts.view(UNSIGNED[bits]))
    elif isinstance(d, list):
        count = len(d)
        parts = np.ascontiguousarray(lanes.bits(a, bits)).view(UNSIGNED[bits // count])
        for index, register in enumerate(d):
            lanes.set(register, parts[index::count].copy())
    elif isinstance(a, Register) and a.name in lanes.in_flight and lanes.whole:
        # A compiler may copy an accumulator in flight, and ptxas then removes the copy.
        lanes.set_in_flight(d, lanes.latest(a), lanes.in_flight[a.name])
    else:
        lanes.set(d, lanes.bits(a, bits))


@instruction("mov.b128", flow=Flow.BITS)
def move_pair(lanes: Lanes, d: list[Any], a: list[Any]) -> None:
    if len(d) != 2 or len(a) != 2:
        raise EmulationError("a 128-bit value is modelled only as two halves")
    for register, value in zip(d, [lanes.bits(half, 64) for half in a], strict=True):
        lanes.set(register, value)


@instruction("mov.pred")
def move_predicate(lanes: Lanes, d: Any, a: Any) -> None:
    lanes.set(d, lanes.bits(a, 1))


@instruction("selp.[busf]<width=16|32|64>", flow=Flow.BITS)
def select(lanes: Lanes, d: Any, a: Any, b: Any, choice: Any, width: str) -> None:
    lanes.set(d, np.where(lanes.bits(choice, 1), lanes.bits(a, int(width)), lanes.bits(b, int(width))))


@lru_cache(maxsize=256)
def _byte_picks(choices: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """Decodes `prmt` selectors into an index of the bytes of all lanes' a, followed by all lanes' b.

    The second result flags the bytes that spread their sign, and is None if none does.
    """
    nibbles = np.frombuffer(choices, np.uint32)[:, None] >> _NIBBLE_SHIFTS
    places = (nibbles & 4) * len(nibbles) + 4 * np.arange(len(nibbles))[:, None] + (nibbles & 3)
    return places.astype(np.intp).ravel(), (nibbles & 8).ravel() if (nibbles & 8).any() else None


@instruction("prmt.b32", flow=Flow.BITS)
def permute(lanes: Lanes, d: Any, a: Any, b: Any, choice: Any) -> None:
    """Picks one of eight bytes with each of four nibbles. A nibble's top bit spreads that byte's sign."""
    places, spreads = _byte_picks(lanes.bits(choice, 32).tobytes())
    picked = np.concatenate([lanes.bits(a, 32), lanes.bits(b, 32)]).view(np.int8)[places]
    lanes.set(d, (picked if spreads is None else np.where(spreads, picked >> 7, picked)).view(np.uint32))
