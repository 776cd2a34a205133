"""The tcgen05 instructions that one thread issues: cp, the block-scaled FP4 mma, and commit."""

from functools import partial
from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data, trace_product
from nvfp4.reference.emulator.descriptors import ScaledProduct, operand_addresses
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.fragments import scale_cells
from nvfp4.reference.emulator.instructions.mbarriers import find_mbarrier, mbarrier_at
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import block_of_rank, uniform_address
from nvfp4.reference.emulator.instructions.tcgen05_memory import GROUP, fence_before, group_blocks
from nvfp4.reference.emulator.machine import Block, Signal, Warp
from nvfp4.reference.emulator.parser import Address
from nvfp4.reference.emulator.targets import TCGEN05, Target
from nvfp4.reference.emulator.tensor_cores import multiply_scaled
from nvfp4.reference.emulator.tensor_memory import COPY, LANE_COUNT, Access, Region

_MMA = f"tcgen05.mma.{GROUP}.kind::"
_COLLECTOR = "(.collector::a::(fill|use|lastuse|discard))?"  # a cache of A, which the hardware may ignore
_BLOCK_SIZES = {"block16": 16, "scale_vec::4X": 16, "block32": 32, "scale_vec::2X": 32}


def _has_scale_vec(target: Target) -> bool:
    return TCGEN05(target) and target.suffix == "a"


def _check_issuer(warp: Warp) -> int:
    """A commit covers only its own thread's operations."""
    lane, earlier = warp.only_lane(), warp.tensor.lane
    if earlier not in (None, lane):
        raise EmulationError(
            f"lane {lane} issues this, but lane {earlier} has operations that it has not committed"
        )
    return lane


def _issue(warp: Warp, group: str, kind: int) -> tuple[Access, list[Block]]:
    warp.tensor.lane, blocks = _check_issuer(warp), group_blocks(warp, group)
    if warp.block is not blocks[0]:
        raise EmulationError("with cta_group::2, only issue from the block of even rank is modelled")
    return warp.tensor.begin(warp, warp.tensor.pipe, kind), blocks


def _region(warp: Warp, operand: Address, columns: int, what: str, unit: int = 4) -> Region:
    """The ISA gives no alignment. These are the ones that published kernels keep to."""
    address = uniform_address(warp, operand)
    if address >> 16 or address % unit:
        raise EmulationError(
            f"misaligned: {what} at {address:#x} must start in lane 0, at a multiple of {unit} columns"
        )
    return Region.at(address, LANE_COUNT, columns)


def _read_shared(
    access: Access, blocks: list[Block], descriptor: Any, rows: int, row_bytes: int = 32
) -> list[Data]:
    offsets = operand_addresses(access.warp.uniform(descriptor, "u64"), rows, row_bytes, tcgen05=True)
    return [block.shared.read_as(access.warp, offsets, access.agent, access.time) for block in blocks]


def _concatenate(parts: list[Data]) -> Data:
    marks = [np.zeros(part.bytes.shape, np.int32) if part.marks is None else part.marks for part in parts]
    return Data.marked(np.concatenate([part.bytes for part in parts]), np.concatenate(marks))


@instruction(f"tcgen05.cp.{GROUP}.32x128b.warpx4", needs=TCGEN05)
def copy(warp: Warp, target: Address, descriptor: Any, group: str) -> None:
    """32 rows of 16 bytes go to each quarter of the lanes."""
    (access, blocks), region = _issue(warp, group, COPY), _region(warp, target, 4, "a copy")
    for block, rows in zip(blocks, _read_shared(access, blocks, descriptor, 32, 16), strict=True):
        data = rows.rearranged(lambda array: np.tile(array.reshape(32, 4, 4), (4, 1, 1)))
        block.tensor_memory.write(access, region, data)


def _scales(
    access: Access, blocks: list[Block], operand: Address, rows: int, chosen: slice, side: str
) -> Data:
    """[row, scale]. Which copy the hardware reads is not documented, so all in `blocks` must agree."""
    region = _region(access.warp, operand, -(-rows // 32), f"{side}'s scales", 4 if side == "A" else 2)
    copies = _concatenate(
        [block.tensor_memory.read(access, region)[*scale_cells(rows), chosen] for block in blocks]
    )
    for values in (copies.filled(0), copies.filled(0xFF)):
        if (unequal := values != values[0]).any():
            copy, row, _ = np.argwhere(unequal)[0]
            raise EmulationError(
                f"the copies of {side}'s scales for row {row} are unequal:"
                f" see lane {32 * (copy % 4) + row % 32}, column {region.columns.start + row // 32}"
                f" of block {blocks[copy // 4].position}"
            )
    return copies[0]


@instruction(f"{_MMA}mxf4nvf4.block_scale.<size=block16|block32>{_COLLECTOR}", needs=TCGEN05)
@instruction(f"{_MMA}mxf4nvf4.block_scale.<size=scale_vec::[24]X>{_COLLECTOR}", needs=_has_scale_vec)
@instruction(f"{_MMA}mxf4.block_scale.<size=block32>{_COLLECTOR}", needs=TCGEN05)
@instruction(f"{_MMA}mxf4.block_scale.<size=scale_vec::2X>{_COLLECTOR}", needs=_has_scale_vec)
def multiply(
    warp: Warp,
    d: Address,
    a: Any,
    b: Any,
    descriptor: Any,
    a_scales: Address,
    b_scales: Address,
    accumulate: Any,
    group: str,
    size: str,
) -> None:
    """In a pair each block has 128 rows of A, of its scales and of D, half of B, and all of B's scales."""
    if isinstance(a, Address):
        raise EmulationError("only A in shared memory is modelled")
    shape = ScaledProduct.decode(warp.uniform(descriptor, "u32"), _BLOCK_SIZES[size], int(group))
    region, count = _region(warp, d, shape.n, "the accumulator"), 64 // _BLOCK_SIZES[size]
    access, blocks = _issue(warp, group, shape.n << 16 | region.columns.start)
    a_bytes, b_bytes = (slice(first, first + count) for first in (shape.a_scale_byte, shape.b_scale_byte))
    right = _concatenate(_read_shared(access, blocks, b, shape.n // len(blocks)))
    right_scales = _scales(access, blocks, b_scales, shape.n, b_bytes, "B")
    for block, left in zip(blocks, _read_shared(access, blocks, a, LANE_COUNT), strict=True):
        left_scales = _scales(access, [block], a_scales, LANE_COUNT, a_bytes, "A")
        if shape.negated:
            left = Data(left.bytes ^ 0x88, left.marks)
        sums = Data(np.zeros((LANE_COUNT, shape.n, 4), np.uint8))
        if warp.uniform(accumulate, "pred"):
            sums = block.tensor_memory.read(access, region, note=False)
        product = partial(multiply_scaled, scale_format=shape.scale_format)
        result = trace_product(product, [left, right, sums, left_scales, right_scales])
        block.tensor_memory.write(access, region, result)


@instruction(
    f"tcgen05.commit.{GROUP}.mbarrier::arrive::one(.shared::cluster)?<multicast=(?:.multicast::cluster)?>.b64",
    needs=TCGEN05,
)
def commit(warp: Warp, signal: Address, mask: Any = None, *, group: str, multicast: str) -> None:
    """One arrival, at a time drawn from the seed. A thread's commits arrive in order."""
    _check_issuer(warp)
    group_blocks(warp, group)
    cluster, barriers = (
        warp.block.cluster,
        [find_mbarrier(warp, uniform_address(warp, signal), "shared::cluster")],
    )
    if multicast:
        bits, offset = warp.uniform(mask, "u16"), barriers[0].address
        barriers = [
            mbarrier_at(warp, block_of_rank(warp, rank), offset) for rank in range(16) if bits >> rank & 1
        ]
    fence_before(warp)
    warp.tensor.lane, clock = None, np.maximum(warp.release(), warp.tensor.next_commit)
    warp.launch.rng.shuffle(barriers)
    for barrier in barriers:
        cluster.in_flight.append(
            Signal(barrier.block, "tcgen05.commit", partial(barrier.arrive, clock), warp)
        )
