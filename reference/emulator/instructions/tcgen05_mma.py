"""The tcgen05 instructions that one thread issues: cp, the mma on FP4 and FP8, and commit."""

from functools import partial
from typing import Any

import numpy as np

from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.emulator.data import Data, trace_product
from nvfp4.reference.emulator.descriptors import InstructionDescriptor, operand_addresses
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.fragments import scale_cells
from nvfp4.reference.emulator.instructions.mbarriers import find_mbarrier, mbarrier_at
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import cta_of_rank, uniform_address
from nvfp4.reference.emulator.instructions.tcgen05_memory import CTA_GROUP, cta_group_members, fence_before
from nvfp4.reference.emulator.machine import Cta, Signal, Warp
from nvfp4.reference.emulator.parser import Address
from nvfp4.reference.emulator.targets import TCGEN05, Target
from nvfp4.reference.emulator.tensor_cores import multiply_bytes, multiply_scaled
from nvfp4.reference.emulator.tensor_memory import COPY, LANE_COUNT, Access, Region

_MMA = f"tcgen05.mma.{CTA_GROUP}.kind::"
_COLLECTOR = "(.collector::a::(fill|use|lastuse|discard))?"  # a cache of A, which the hardware may ignore
_PADDED_DATA = np.flatnonzero(np.arange(32) % 16 < 8)  # the bytes of a row that hold e2m1 when K = 32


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


def _region(warp: Warp, operand: Address, columns: int, what: str, unit: int = 4) -> Region:
    """Returns the columns at an address. The ISA gives no alignment; `unit` is that of published kernels."""
    address = uniform_address(warp, operand)
    if address >> 16 or address % unit:
        raise EmulationError(
            f"misaligned: {what} at {address:#x} must start in lane 0, at a multiple of {unit} columns"
        )
    return Region.at(address, LANE_COUNT, columns)


def _read_shared(access: Access, ctas: list[Cta], offsets: np.ndarray) -> list[Data]:
    return [cta.shared.read_as(access.warp, offsets, access.agent, access.time) for cta in ctas]


def _concatenate(parts: list[Data]) -> Data:
    marks = [np.zeros(part.bytes.shape, np.int32) if part.marks is None else part.marks for part in parts]
    return Data.marked(np.concatenate([part.bytes for part in parts]), np.concatenate(marks))


@instruction(f"tcgen05.cp.{CTA_GROUP}.32x128b.warpx4", needs=TCGEN05)
def copy(warp: Warp, target: Address, descriptor: Any, cta_group: str) -> None:
    """Copies the same 32 rows of 16 bytes from shared memory to each quarter of tensor memory's lanes."""
    access, ctas = _issue(warp, cta_group, COPY)
    region = _region(warp, target, 4, "a copy")
    offsets = operand_addresses(warp.uniform(descriptor, "u64"), 32, 16, tcgen05=True)
    for cta, rows in zip(ctas, _read_shared(access, ctas, offsets), strict=True):
        data = rows.rearranged(lambda array: np.tile(array.reshape(32, 4, 4), (4, 1, 1)))
        cta.tensor_memory.write(access, region, data)


def _scales(
    warp: Warp, access: Access, ctas: list[Cta], operand: Address, rows: int, chosen: slice, side: str
) -> Data:
    """Returns an operand's block scales as [row, scale].

    Which copy the hardware reads is not documented, so all the copies in `ctas` must agree.
    """
    region = _region(warp, operand, ceil_div(rows, 32), f"{side}'s scales", 4 if side == "A" else 2)
    copies = _concatenate(
        [cta.tensor_memory.read(access, region)[*scale_cells(rows), chosen] for cta in ctas]
    )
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
    warp: Warp, access: Access, ctas: list[Cta], descriptor: Any, rows: int, padded: bool
) -> list[Data]:
    """Reads an operand from each CTA's shared memory, as 32 bytes a row.

    If it is `padded`, the padding is not read, and the codes are unpacked to one a byte.
    """
    offsets = operand_addresses(warp.uniform(descriptor, "u64"), rows, tcgen05=True)
    if padded:
        return [part.nibbles() for part in _read_shared(access, ctas, offsets[:, _PADDED_DATA])]
    return _read_shared(access, ctas, offsets)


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

    In a pair, each CTA holds 128 rows of A, of A's scales and of D, half of B, and all of B's scales.
    """
    if isinstance(a, Address):
        raise EmulationError("only A in shared memory is modelled")
    fields = InstructionDescriptor.decode(warp.uniform(descriptor, "u32"), kind, block_size, int(cta_group))
    region = _region(warp, d, fields.n, "the accumulator")
    access, ctas = _issue(warp, cta_group, fields.k // 32 << 25 | fields.n << 16 | region.columns.start)
    if fields.k == 32:
        product = partial(multiply_bytes, types=fields.types)
    else:
        product = partial(multiply_scaled, scale_format=str(fields.scale_format))
    a_padded, b_padded = (fields.k == 32 and name == "e2m1" for name in fields.types)
    count = fields.k // block_size if scales else 0
    a_bytes, b_bytes = (slice(first, first + count) for first in (fields.a_scale_byte, fields.b_scale_byte))
    right = _concatenate(_operand(warp, access, ctas, b, fields.n // len(ctas), b_padded))
    right_scales = [_scales(warp, access, ctas, scales[1], fields.n, b_bytes, "B")] if scales else []
    for cta, left in zip(ctas, _operand(warp, access, ctas, a, LANE_COUNT, a_padded), strict=True):
        left_scales = [_scales(warp, access, [cta], scales[0], LANE_COUNT, a_bytes, "A")] if scales else []
        if fields.negated:
            left = Data(left.bytes ^ (0x80 if fields.types[0] == "e4m3" else 0x88), left.marks)
        acc = Data(np.zeros((LANE_COUNT, fields.n, 4), np.uint8))
        if warp.uniform(accumulate, "pred"):
            acc = cta.tensor_memory.read(access, region, note=False)
        result = trace_product(product, [left, right, acc, *left_scales, *right_scales])
        cta.tensor_memory.write(access, region, result)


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


@instruction(f"{_MMA}f8f6f4{_COLLECTOR}", needs=TCGEN05)
def multiply_unscaled(
    warp: Warp, d: Address, a: Any, b: Any, descriptor: Any, *rest: Any, cta_group: str
) -> None:
    """Multiplies with no scales. `rest` is an optional mask of D's lanes to skip, then the predicate."""
    *masks, accumulate = rest
    for mask in masks:
        if not isinstance(mask, list) or len(mask) != 4 * int(cta_group):
            raise EmulationError(f"the mask of disabled lanes needs {4 * int(cta_group)} words")
        if any(warp.uniform(word, "u32") for word in mask):
            raise EmulationError("disabled output lanes are not modelled")
    _multiply(warp, d, a, b, descriptor, [], accumulate, cta_group, "f8f6f4", 0)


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
