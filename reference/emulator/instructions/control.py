"""Branches, and hints that have no effect on results."""

from typing import Any

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import EXIT, Flow, instruction
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.targets import SETMAXNREG, since


@instruction("bra(.uni)?")
def branch(warp: Warp, target: Any) -> int:
    if not isinstance(target, int):
        raise EmulationError(f"there is no label {target}")
    return target


@instruction("brx.idx(.uni)?", flow=Flow.OWN)
def switch(warp: Warp, index: Any, targets: list[Any]) -> int:
    if (chosen := warp.uniform(index, "u32")) >= len(targets):
        raise EmulationError(f"out of bounds: branch {chosen} of {len(targets)}")
    return branch(warp, targets[chosen])


@instruction("ret(.uni)?|exit")
def leave(warp: Warp) -> int:
    return EXIT


@instruction("trap|brkpt")
def trap(warp: Warp) -> None:
    raise EmulationError("the kernel trapped")


@instruction("setmaxnreg.(inc|dec).sync.aligned.u32", convergent=True, needs=SETMAXNREG)
@instruction("griddepcontrol.(wait|launch_dependents)", needs=since(90))  # Kernels never overlap here.
@instruction("prefetch(.param|.const)?.tensormap", needs=since(90))
@instruction(
    "cp.async.bulk.prefetch(.tensor.[1-5]d)?.L2.global(.tile|.tile::gather4)?(.L2::cache_hint)?",
    needs=since(90),
)
@instruction("(prefetchu?|applypriority)(.global)?.L[12](::evict_(last|normal))?")
@instruction("fence.proxy.tensormap::generic.(release|acquire).(cta|cluster|gpu|sys)", needs=since(90))
@instruction("nanosleep.u32")
@instruction(r"createpolicy.(fractional|range)(.L2::evict_\w+)+.b64", flow=Flow.OWN, needs=since(80))
def hint(warp: Warp, *operands: Any) -> None:
    """Does nothing, since register limits, caches and time are not modelled."""
