"""Moves and selections, which copy bits without reading them as numbers."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import InFlight, Warp
from nvfp4.reference.emulator.parser import Register


@instruction(r"mov.[busf]<width=16|32|64>")
@instruction(r"cvta.(param|to.global|global).u<width=64>")  # these spaces share one range of addresses
def move(warp: Warp, d: Any, a: Any, width: str) -> None:
    bits = int(width)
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


@instruction("selp.[busf]<width=16|32|64>")
def select(warp: Warp, d: Any, a: Any, b: Any, choice: Any, width: str) -> None:
    warp.set(d, np.where(warp.bits(choice, 1), warp.bits(a, int(width)), warp.bits(b, int(width))))
