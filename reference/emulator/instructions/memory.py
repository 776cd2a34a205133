"""Loads and stores, and the matrix forms ldmatrix and stmatrix."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import GARBAGE, Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.fragments import (
    byte_matrix_coordinates,
    matrix_coordinates,
    padded_matrix_coordinates,
)
from nvfp4.reference.emulator.global_memory import byte_addresses, check_alignment
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.instructions.spaces import (
    effective_address,
    generic_address,
    is_shared,
    locate_shared,
    note_visit,
    own_offsets,
    read_global,
    write_global,
)
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Address, as_vector
from nvfp4.reference.emulator.registers import DTYPES, Lanes
from nvfp4.reference.emulator.targets import BYTE_MATRICES, since

SPACE = "(.<space=global|local|shared|shared::cta|shared::cluster>)?"
_HINTS = r"(.(nc|ca|cg|cs|lu|cv|wb|wt|L[12]::(evict_\w+|no_allocate|cache_hint|\d+B)))*"
_TYPE = "(.v[248])?.<sign=[busf]><width=8|16|32|64|128>"
_MATRICES = "sync.aligned.m8n8.x[124]<trans=(?:.trans)?>(.shared(::cta)?)?.b16"
_PADDED_MATRICES = "sync.aligned.m8n16.x[124](.shared(::cta)?)?.b8x16.b4x16_p64"
_TRANSPOSED_BYTES = "trans(.shared(::cta)?)?.b8"
_ADDRESS_LANES = {matrices: np.arange(32) < 8 * matrices for matrices in (1, 2, 4)}
# Global memory is always in order here. In shared memory these qualifiers order nothing; barriers do.
ORDER = "(.(volatile|weak|relaxed|acquire|release|acq_rel))?(.(cta|cluster|gpu|sys))?"


def _read_shared(warp: Warp, source: Address, nbytes: int, space: str | None) -> Data:
    addresses = effective_address(warp, source, 32)
    parts = []
    for cta, chosen, offsets in locate_shared(warp, addresses, space):
        note_visit(warp, cta)
        parts.append((chosen, cta.shared.read(warp, byte_addresses(offsets, nbytes))))
    if len(parts) == 1:
        return parts[0][1]
    values, marks = np.empty((len(addresses), nbytes), np.uint8), np.empty((len(addresses), nbytes), np.int32)
    for chosen, part in parts:
        values[chosen], marks[chosen] = part.bytes, 0 if part.marks is None else part.marks
    return Data.marked(values, marks)


@instruction(f"ld.(param(::entry)?|const){_TYPE}", flow=Flow.OWN)
def load_constant(lanes: Lanes, d: Any, source: Address, sign: str, width: str) -> None:
    registers, dtype = as_vector(d), DTYPES[f"{'s' if sign == 's' else 'u'}{min(int(width), 64)}"]
    lanes.require_defined(source.base, "decides an address")
    addresses = (lanes.get(source.base, "s64") + source.offset) * lanes.active
    nbytes = dtype.itemsize * len(registers)
    check_alignment(addresses, nbytes)
    if (last := addresses.view(np.uint64).max()) > len(lanes.constants) - nbytes:
        raise EmulationError(f"out of bounds: byte {last} of {len(lanes.constants)} in the constant bank")
    items = np.frombuffer(lanes.constants, dtype, len(lanes.constants) // dtype.itemsize)
    for index, register in enumerate(registers):
        lanes.set(register, items[index:].take(addresses // dtype.itemsize))


@instruction(f"ld{ORDER}{SPACE}{_HINTS}{_TYPE}", flow=Flow.OWN)
def load(
    warp: Warp, d: Any, source: Address, policy: Any = None, *, space: str | None, sign: str, width: str
) -> None:
    registers = as_vector(d)
    item = min(int(width), 64) // 8
    nbytes = item * len(registers)
    if is_shared(warp, source, space):
        data = _read_shared(warp, source, nbytes, space)
    else:
        data = read_global(warp, byte_addresses(generic_address(warp, source, space), nbytes))
    if len(data.bytes) != 32:
        data = data.placed((32, nbytes), warp.active)
    warp.scatter(registers, data.rearranged(lambda array: array.reshape(32, -1, item)), sign)


@instruction("discard(.global)?.L2", needs=since(80))
def discard(warp: Warp, target: Address, nbytes: int) -> None:
    """Leaves a line uninitialised, since a card may or may not have written it back."""
    if nbytes != 128:
        raise EmulationError(f"a discarded line has 128 bytes, not {nbytes}")
    addresses = byte_addresses(generic_address(warp, target, "global"), nbytes)
    warp.launch.memory.write(addresses, np.full(addresses.shape, GARBAGE, np.uint8), defined=False)


@instruction(f"st{ORDER}{SPACE}{_HINTS}{_TYPE}", flow=Flow.OWN)
def store(
    warp: Warp, target: Address, a: Any, policy: Any = None, *, space: str | None, sign: str, width: str
) -> None:
    data = warp.gather(as_vector(a), min(int(width), 64)).rearranged(
        lambda array: array.reshape(32, -1)[warp.active]
    )
    nbytes = data.bytes.shape[1]
    if not is_shared(warp, target, space):
        write_global(warp, byte_addresses(generic_address(warp, target, space), nbytes), data)
        return
    for cta, chosen, offsets in locate_shared(warp, effective_address(warp, target, 32), space):
        note_visit(warp, cta)
        cta.shared.write(warp, byte_addresses(offsets, nbytes), data[chosen])


def _matrix_rows(warp: Warp, rows: Address, registers: int, per_matrix: int = 1) -> np.ndarray:
    """Returns the shared offset of each [row, byte]. For each register, 8 lanes give a row's address."""
    warp.require_all_lanes()
    if registers % per_matrix or f".x{registers // per_matrix}" not in warp.instruction.opcode:
        raise EmulationError(f"this instruction does not take {registers} registers")
    everyone = warp.active
    warp.active = _ADDRESS_LANES[registers]
    starts = own_offsets(warp, rows)
    warp.active = everyone
    return byte_addresses(starts, 16)


def _matrix_offsets(warp: Warp, rows: Address, matrices: int, trans: str) -> np.ndarray:
    """Returns the shared offset of each [lane, register, byte] that ldmatrix or stmatrix moves."""
    return _matrix_rows(warp, rows, matrices)[matrix_coordinates(matrices, bool(trans))]


@instruction(f"ldmatrix.{_MATRICES}", convergent=True, flow=Flow.OWN, needs=since(75))
def load_matrices(warp: Warp, d: Any, rows: Address, trans: str) -> None:
    warp.scatter(
        as_vector(d), warp.cta.shared.read(warp, _matrix_offsets(warp, rows, len(as_vector(d)), trans))
    )


@instruction(f"ldmatrix.{_PADDED_MATRICES}", convergent=True, flow=Flow.OWN, needs=BYTE_MATRICES)
def load_nibbles(warp: Warp, d: Any, rows: Address) -> None:
    """Loads each code into bits 3:0 of a byte. The other bits are zero even if the code is uninitialised."""
    registers = as_vector(d)
    offsets = _matrix_rows(warp, rows, len(registers))[padded_matrix_coordinates(len(registers))]
    warp.scatter(registers, warp.cta.shared.read(warp, offsets).nibbles())
    for register in registers:
        if register is not None and (found := warp.undefined.get(register.name)):
            warp.mark(register, found.mask & 0x0F0F_0F0F, found.origin)


@instruction(f"stmatrix.{_MATRICES}", convergent=True, flow=Flow.OWN, needs=since(90))
def store_matrices(warp: Warp, rows: Address, a: Any, trans: str) -> None:
    offsets = _matrix_offsets(warp, rows, len(as_vector(a)), trans)
    warp.cta.shared.write(warp, offsets, warp.gather(as_vector(a), 32))


@instruction(
    f"ldmatrix.sync.aligned.m16n16.x[12].{_TRANSPOSED_BYTES}",
    convergent=True,
    flow=Flow.OWN,
    needs=BYTE_MATRICES,
)
def load_bytes_transposed(warp: Warp, d: list[Any], rows: Address) -> None:
    offsets = _matrix_rows(warp, rows, len(d), per_matrix=2)[byte_matrix_coordinates(len(d), False)]
    warp.scatter(d, warp.cta.shared.read(warp, offsets))


@instruction(
    f"stmatrix.sync.aligned.m16n8.x[124].{_TRANSPOSED_BYTES}",
    convergent=True,
    flow=Flow.OWN,
    needs=BYTE_MATRICES,
)
def store_bytes_transposed(warp: Warp, rows: Address, a: Any) -> None:
    registers = as_vector(a)
    offsets = _matrix_rows(warp, rows, len(registers))[byte_matrix_coordinates(len(registers), True)]
    warp.cta.shared.write(warp, offsets, warp.gather(registers, 32))


@instruction("movmatrix.sync.aligned.m8n8.trans.b16", convergent=True, flow=Flow.OWN, needs=since(75))
def transpose_matrix(warp: Warp, d: Any, a: Any) -> None:
    warp.require_all_lanes()
    matrix = warp.gather([a], 32).placed((8, 16), matrix_coordinates(1, False))
    warp.scatter([d], matrix[matrix_coordinates(1, True)])
