"""Branches, exchanges within a warp, and hints that have no effect on results."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import EXIT, instruction
from nvfp4.reference.emulator.machine import LANES, Warp


@instruction("bra(.uni)?")
def branch(warp: Warp, target: int) -> int:
    return target


@instruction("ret|exit")
def leave(warp: Warp) -> int:
    return EXIT


def _check_members(warp: Warp, members: Any) -> None:
    if warp.uniform(members, "u32") != 0xFFFF_FFFF:
        raise EmulationError("only a full member mask is modelled")


@instruction("shfl.sync.<mode=idx|bfly>.b32", convergent=True)
def shuffle(warp: Warp, d: Any, a: Any, b: Any, clamp: Any, members: Any, mode: str) -> None:
    _check_members(warp, members)
    if warp.uniform(clamp, "u32") != 31 or isinstance(d, list):
        raise EmulationError("only a shuffle over the whole warp, with no predicate, is modelled")
    source = (warp.get(b, "u32") & 31) ^ (LANES if mode == "bfly" else 0)
    if not warp.active[source[warp.active]].all():
        raise EmulationError("a lane reads from one that has exited")
    warp.set(d, warp.get(a, "b32")[source])


@instruction("redux.sync.<op=min|max>.<kind=[us]32>", convergent=True)
def reduce(warp: Warp, d: Any, a: Any, members: Any, op: str, kind: str) -> None:
    _check_members(warp, members)
    warp.set(d, np.full(32, getattr(np, op)(warp.get(a, kind)[warp.active])))


@instruction("elect.sync", convergent=True)
def elect(warp: Warp, results: list[Any], members: Any) -> None:
    _check_members(warp, members)
    leader = warp.active.argmax()
    warp.set(results[0], np.full(32, leader))
    warp.set(results[1], leader == LANES)


@instruction("setmaxnreg.(inc|dec).sync.aligned.u32", convergent=True)
@instruction("griddepcontrol.(wait|launch_dependents)")  # kernels never overlap here
@instruction("prefetch.tensormap")
@instruction("createpolicy.fractional.L2::evict_(first|normal|last).b64")
def hint(warp: Warp, *operands: Any) -> None:
    """Registers and caches are not modelled."""
