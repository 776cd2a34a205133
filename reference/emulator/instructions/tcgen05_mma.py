"""The tcgen05 instructions that one thread issues: cp, mma and commit."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.adders import ADDER_16BIT
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.emulator.data import Data, concatenate, trace_product
from nvfp4.reference.emulator.descriptors import InstructionDescriptor, tile_addresses
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.fragments import scale_cells
from nvfp4.reference.emulator.instructions.mbarriers import find_mbarrier, mbarrier_at
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import cta_of_rank, uniform_address
from nvfp4.reference.emulator.instructions.tcgen05_memory import (
    CTA_GROUP,
    cta_group_members,
    fence_before,
    tensor_address,
)
from nvfp4.reference.emulator.machine import Cta, Signal, Warp
from nvfp4.reference.emulator.program import Address
from nvfp4.reference.emulator.targets import TCGEN05, Target
from nvfp4.reference.emulator.tensor_cores import multiply_bytes, multiply_halves, multiply_scaled, negated
from nvfp4.reference.emulator.tensor_memory import COPY, LANE_COUNT, Access, Region

_MMA = f"tcgen05.mma.{CTA_GROUP}.kind::"
_COLLECTOR = "(.collector::a::(fill|use|lastuse|discard))?"  # a cache of A, which the hardware may ignore
_PADDED_DATA = np.flatnonzero(np.arange(32) % 16 < 8)  # the bytes of a row that hold e2m1 when K = 32


class _Piece(NamedTuple):
    """A rectangle of a CTA's share of D, which has a row in each of some consecutive lanes."""

    lane: int
    lanes: int
    row: int
    column: int
    columns: int

    def within(self, first: Region) -> Region:
        """Returns where the piece lies, given where the first piece does."""
        start = first.lanes.start + self.lane
        return Region(slice(start, start + self.lanes), first.columns)


def _pieces(m: int, n: int, cta_group: int) -> list[_Piece]:
    """Returns the layout of D in tensor memory (PTX ISA 9.7.16.10.5)."""
    if m == LANE_COUNT * cta_group:
        return [_Piece(0, LANE_COUNT, 0, 0, n)]
    if cta_group == 1:
        return [_Piece(32 * quarter, 16, 16 * quarter, 0, n) for quarter in range(4)]
    return [_Piece(64 * half, 64, 0, half * n // 2, n // 2) for half in range(2)]


def _has_scale_vec(target: Target) -> bool:
    return TCGEN05(target) and target.suffix == "a"


def _check_issuer(warp: Warp) -> int:
    """Returns the issuing lane, which must not change until a commit: that covers only one thread's work."""
    lane, earlier = warp.only_lane(), warp.tensor.lane
    if earlier not in (None, lane):
        raise EmulationError(
            f"lane {lane} issues this, but lane {earlier} has operations that it has not committed"
        )
    return lane


def _issue(warp: Warp, cta_group: str, kind: int) -> tuple[Access, list[Cta]]:
    warp.tensor.lane = _check_issuer(warp)
    ctas = cta_group_members(warp, cta_group)
    if warp.cta is not ctas[0]:
        raise EmulationError("with cta_group::2, only issue from the CTA of even rank is modelled")
    return warp.tensor.begin(warp, warp.tensor.pipe, kind), ctas


def _region(warp: Warp, operand: Address, columns: int, what: str, unit: int = 4, lanes: int = 128) -> Region:
    """Returns the columns at an address. The ISA gives no alignment; `unit` is that of published kernels."""
    address = tensor_address(warp, operand)
    if address >> 16 not in ((0, 16) if lanes == 16 else (0,)) or address % unit:
        raise EmulationError(
            f"misaligned: {what} at {address:#x} must start in lane 0, at a multiple of {unit} columns"
        )
    return Region.at(address, lanes, columns)


def _read_shared(access: Access, ctas: list[Cta], offsets: np.ndarray) -> list[Data]:
    return [cta.shared.read_as(access.warp, offsets, access.agent, access.time) for cta in ctas]


@instruction(f"tcgen05.cp.{CTA_GROUP}.<rows=32>x<bits=128>b.warpx4", needs=TCGEN05)
@instruction(f"tcgen05.cp.{CTA_GROUP}.<rows=128>x<bits=128|256>b", needs=TCGEN05)
def copy(warp: Warp, target: Address, descriptor: Any, cta_group: str, rows: str, bits: str) -> None:
    """Copies rows from shared memory to tensor memory's lanes. 32 rows go to each quarter alike."""
    access, ctas = _issue(warp, cta_group, COPY)
    height, columns = int(rows), int(bits) // 32
    region = _region(warp, target, columns, "a copy")
    offsets = tile_addresses(warp, descriptor, height, 4 * columns, tcgen05=True)
    offsets = np.tile(offsets.reshape(height, columns, 4), (LANE_COUNT // height, 1, 1))
    for cta, data in zip(ctas, _read_shared(access, ctas, offsets), strict=True):
        cta.tensor_memory.write(access, region, data)


def _scales(
    warp: Warp, access: Access, ctas: list[Cta], operand: Address, rows: int, chosen: slice, side: str
) -> Data:
    """Returns an operand's block scales as [row, scale].

    Which copy the hardware reads is not documented, so all the copies in `ctas` must agree.
    """
    region = _region(warp, operand, ceil_div(rows, 32), f"{side}'s scales", 4 if side == "A" else 2)
    copies = concatenate([cta.tensor_memory.read(access, region)[*scale_cells(rows), chosen] for cta in ctas])
    for values in (copies.filled(0), copies.filled(0xFF)):
        if (unequal := values != values[0]).any():
            copy, row, _ = np.argwhere(unequal)[0]
            raise EmulationError(
                f"the copies of {side}'s scales for row {row} are unequal:"
                f" see lane {32 * (copy % 4) + row % 32}, column {region.columns.start + row // 32}"
                f" of CTA {ctas[copy // 4].position}"
            )
    return copies[0]


def _operand(
    warp: Warp, access: Access, ctas: list[Cta], descriptor: Any, fields: InstructionDescriptor, side: int
) -> list[Data]:
    """Reads each CTA's share of A (side 0) or B (side 1) from shared memory, as 32 bytes a row.

    The padding of e2m1 in byte containers is not read, and its codes are unpacked to one a byte.
    """
    rows, item = (fields.m, fields.n)[side] // len(ctas), 32 // fields.k * fields.transposed[side]
    offsets = tile_addresses(warp, descriptor, rows, tcgen05=True, transposed_item=item)
    if fields.k == 32 and fields.types[side] == "e2m1":
        return [part.nibbles() for part in _read_shared(access, ctas, offsets[:, _PADDED_DATA])]
    return _read_shared(access, ctas, offsets)


def _a_in_tensor_memory(
    warp: Warp, access: Access, cta: Cta, a: Address, fields: InstructionDescriptor, piece: _Piece
) -> Data:
    """Reads the rows of A that lie in the same lanes as a piece of D."""
    if fields.transposed[0] or (fields.k == 32 and fields.types[0] == "e2m1"):
        raise EmulationError("A in tensor memory is modelled only if it is K-major and not padded")
    region = piece.within(_region(warp, a, 8, "A", lanes=piece.lanes))
    return cta.tensor_memory.read(access, region).rearranged(lambda array: array.reshape(-1, 32))


def _product(fields: InstructionDescriptor) -> Callable[..., np.ndarray]:
    if fields.k == 16:
        return partial(multiply_halves, kind=fields.types[0], adder=ADDER_16BIT)
    if fields.k == 32:
        return partial(multiply_bytes, types=fields.types)
    return partial(multiply_scaled, scale_format=str(fields.scale_format))


def _multiply(
    warp: Warp,
    d: Address,
    a: Any,
    b: Any,
    descriptor: Any,
    scales: list[Address],
    accumulate: Any,
    cta_group: str,
    kind: str,
    block_size: int,
) -> None:
    """Runs one `tcgen05.mma`.

    In a pair, each CTA holds half the rows of A, of A's scales and of D, half of B, and all of B's scales.
    """
    fields = InstructionDescriptor.decode(warp.uniform(descriptor, "u32"), kind, block_size, int(cta_group))
    pieces = _pieces(fields.m, fields.n, int(cta_group))
    first = _region(warp, d, pieces[0].columns, "the accumulator", lanes=pieces[0].lanes)
    access, ctas = _issue(warp, cta_group, fields.k // 16 << 25 | fields.n << 16 | first.columns.start)
    count = fields.k // block_size if scales else 0
    a_bytes, b_bytes = (slice(start, start + count) for start in (fields.a_scale_byte, fields.b_scale_byte))
    right = concatenate(_operand(warp, access, ctas, b, fields, 1))
    right_scales = [_scales(warp, access, ctas, scales[1], fields.n, b_bytes, "B")] if scales else []
    lefts = [] if isinstance(a, Address) else _operand(warp, access, ctas, a, fields, 0)
    for (rank, cta), piece in itertools.product(enumerate(ctas), pieces):
        if lefts:
            left = lefts[rank][piece.row : piece.row + piece.lanes]
        else:
            left = _a_in_tensor_memory(warp, access, cta, a, fields, piece)
        left_scales = [_scales(warp, access, [cta], scales[0], LANE_COUNT, a_bytes, "A")] if scales else []
        acc = Data(np.zeros((piece.lanes, piece.columns, 4), np.uint8))
        if warp.uniform(accumulate, "pred"):
            acc = cta.tensor_memory.read(access, piece.within(first), note=False)
        left = negated(left, fields.types[0]) if fields.negated else left
        operands = [
            left,
            right[piece.column : piece.column + piece.columns],
            acc,
            *left_scales,
            *right_scales,
        ]
        cta.tensor_memory.write(access, piece.within(first), trace_product(_product(fields), operands))


@instruction(f"{_MMA}<kind=mxf4nvf4>.block_scale.<size=block16|block32>{_COLLECTOR}", needs=TCGEN05)
@instruction(f"{_MMA}<kind=mxf4nvf4>.block_scale.<size=scale_vec::[24]X>{_COLLECTOR}", needs=_has_scale_vec)
@instruction(f"{_MMA}<kind=mxf4|mxf8f6f4>.block_scale(.block32)?{_COLLECTOR}", needs=TCGEN05)
@instruction(f"{_MMA}<kind=mxf4>.block_scale.scale_vec::2X{_COLLECTOR}", needs=_has_scale_vec)
@instruction(f"{_MMA}<kind=mxf8f6f4>.block_scale.scale_vec::1X{_COLLECTOR}", needs=_has_scale_vec)
def multiply_blocks(
    warp: Warp,
    d: Address,
    a: Any,
    b: Any,
    descriptor: Any,
    a_scales: Address,
    b_scales: Address,
    accumulate: Any,
    cta_group: str,
    kind: str,
    size: str = "block32",
) -> None:
    block_size = 16 if size in ("block16", "scale_vec::4X") else 32
    _multiply(warp, d, a, b, descriptor, [a_scales, b_scales], accumulate, cta_group, kind, block_size)


@instruction(f"{_MMA}<kind=f8f6f4|f16>{_COLLECTOR}", needs=TCGEN05)
def multiply_unscaled(
    warp: Warp, d: Address, a: Any, b: Any, descriptor: Any, *rest: Any, cta_group: str, kind: str
) -> None:
    """Multiplies with no scales. `rest` is an optional mask of D's lanes to skip, then the predicate."""
    *masks, accumulate = rest
    for mask in masks:
        if not isinstance(mask, list) or len(mask) != 4 * int(cta_group):
            raise EmulationError(f"the mask of disabled lanes needs {4 * int(cta_group)} words")
        if any(warp.uniform(word, "u32") for word in mask):
            raise EmulationError("disabled output lanes are not modelled")
    _multiply(warp, d, a, b, descriptor, [], accumulate, cta_group, kind, 0)


@instruction(
    f"tcgen05.commit.{CTA_GROUP}.mbarrier::arrive::one(.shared::cluster)?<multicast=(?:.multicast::cluster)?>.b64",
    needs=TCGEN05,
)
def commit(warp: Warp, signal: Address, mask: Any = None, *, cta_group: str, multicast: str) -> None:
    """Arrives once on the mbarrier, at a time drawn from the seed. A thread's commits arrive in order."""
    _check_issuer(warp)
    cta_group_members(warp, cta_group)
    cluster = warp.cta.cluster
    barriers = [find_mbarrier(warp, uniform_address(warp, signal), "shared::cluster")]
    if multicast:
        bits = warp.uniform(mask, "u16")
        offset = barriers[0].address
        barriers = [
            mbarrier_at(warp, cta_of_rank(warp, rank), offset) for rank in range(16) if bits >> rank & 1
        ]
    fence_before(warp)
    warp.tensor.lane = None
    clock = np.maximum(warp.release(), warp.tensor.next_commit)
    cluster.rng.shuffle(barriers)
    for barrier in barriers:
        cluster.in_flight.append(Signal(barrier.cta, "tcgen05.commit", partial(barrier.arrive, clock), warp))
