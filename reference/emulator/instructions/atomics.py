"""`atom` and `red`. They order no other access to shared memory."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import byte_addresses
from nvfp4.reference.emulator.instructions.floats import flushed
from nvfp4.reference.emulator.instructions.memory import ORDER, SPACE
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.instructions.spaces import (
    generic_address,
    is_shared,
    own_offsets,
    read_global,
    write_global,
)
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Address, as_vector
from nvfp4.reference.emulator.registers import DTYPES

_FORM = (
    f"{ORDER}{SPACE}.<op=add|inc|dec|min|max|and|or|xor|exch|cas>(.noftz)?(.L2::cache_hint)?(.v[248])?"
    ".<kind=[busf](?:32|64)|b16|b?f16(?:x2)?>"
)
DTYPES_IN_MEMORY = DTYPES | {"f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
_COMBINE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "inc": lambda old, limit: (old + 1) * (old < limit),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def combine(op: str, *operands: np.ndarray, flush: bool) -> Data:
    """Returns what an update leaves in memory. The first operand is what was there.

    `flush` is for float32 in global memory, where the ISA says that subnormal inputs and results become zero.
    """
    result = flushed(_COMBINE[op](*map(flushed, operands))) if flush else _COMBINE[op](*operands)
    return Data(result.copy().view(np.uint8))


@instruction(f"atom{_FORM}", flow=Flow.OWN)
def atomic(
    warp: Warp, d: Any, target: Address, *operands: Any, space: str | None, op: str, kind: str
) -> None:
    """Runs an atomic for each active lane in turn."""
    dtype = DTYPES_IN_MEMORY[kind.removesuffix("x2")]
    item = dtype.itemsize * (2 if kind.endswith("x2") else 1)
    shared = warp.cta.shared if is_shared(warp, target, space) else None
    if shared and space == "shared::cluster":
        raise EmulationError("an atomic across the cluster is not modelled")
    values = []
    for registers in map(as_vector, operands[: 2 if op == "cas" else 1]):
        for register in registers:
            warp.require_defined(register, "is an operand of an atomic")
        values.append(np.stack([warp.bits(register, 8 * item) for register in registers], 1).view(dtype))
    starts = own_offsets(warp, target) if shared else generic_address(warp, target, space)
    found = np.zeros_like(values[0])
    for lane, place in zip(np.flatnonzero(warp.active), byte_addresses(starts, found[0].nbytes), strict=True):
        old = shared.read(warp, place) if shared else read_global(warp, place)
        warp.refuse(old.origin, "is updated by an atomic")
        found[lane] = old.bytes.view(dtype)
        new = combine(op, *(array[lane] for array in (found, *values)), flush=kind == "f32" and not shared)
        if shared:
            shared.update(place, new)
        else:
            write_global(warp, place, new)
    for register, column in zip(as_vector(d), found.view(f"u{item}").T, strict=False):
        warp.set(register, np.ascontiguousarray(column))


@instruction(f"red{_FORM}", flow=Flow.OWN)
def reduce(warp: Warp, *operands: Any, space: str | None, op: str, kind: str) -> None:
    atomic(warp, None, *operands, space=space, op=op, kind=kind)
