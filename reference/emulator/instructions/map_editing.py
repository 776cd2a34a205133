"""The `tensormap` instructions, with which a kernel builds a tensor map in shared or global memory."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import (
    is_shared,
    own_offsets,
    read_global,
    uniform_address,
    write_global,
)
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Address
from nvfp4.reference.emulator.targets import TENSORMAP_REPLACE, since
from nvfp4.reference.emulator.tensor_maps import LAYOUT, replace_field

_BYTES = np.arange(LAYOUT.itemsize)
_FIELDS = "|".join((LAYOUT.names or ())[1:-1])


@instruction(
    f"tensormap.replace.tile.<field={_FIELDS}>(.<space=global|shared::cta>)?.b1024.b<width=32|64>",
    needs=TENSORMAP_REPLACE,
)
def replace(warp: Warp, target: Address, *operands: Any, field: str, space: str | None, width: str) -> None:
    """`operands` is the new value, after its axis if the field has one for each."""
    axis, value = operands[0] if len(operands) == 2 else None, warp.uniform(operands[-1], f"u{width}")
    shared = warp.cta.shared if is_shared(warp, target, space) else None
    places = (own_offsets(warp, target)[0] if shared else uniform_address(warp, target, 64)) + _BYTES
    old = shared.read(warp, places) if shared else read_global(warp, places)
    new = Data(replace_field(old.filled(0), field, axis, value))
    if shared:
        shared.write(warp, places, new)
    else:
        write_global(warp, places, new)


@instruction(
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.(cta|cluster|gpu|sys).sync.aligned",
    convergent=True,
    needs=since(90),
)
def publish(warp: Warp, target: Address, source: Address, size: int) -> None:
    data = warp.cta.shared.read(warp, own_offsets(warp, source)[0] + _BYTES)
    write_global(warp, uniform_address(warp, target, 64) + _BYTES, data)
