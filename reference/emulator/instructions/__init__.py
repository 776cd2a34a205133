"""The instruction set, one family to a module. Importing a module registers its instructions."""

from nvfp4.reference.emulator.instructions import (  # noqa: F401
    atomics,
    barriers,
    bulk_copies,
    calls,
    control,
    conversions,
    copies,
    floats,
    integers,
    lanes,
    launch_control,
    map_editing,
    mbarriers,
    memory,
    mma,
    moves,
    spaces,
    tcgen05_memory,
    tcgen05_mma,
    wgmma,
)
from nvfp4.reference.emulator.instructions.registry import Operation, look_up

__all__ = ["Operation", "look_up"]
