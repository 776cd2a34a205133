"""`wgmma` on 16-bit types, with A in registers and B K-major in shared memory. Each warp does its 16 rows."""

from typing import Any

import numpy as np

from nvfp4.reference.adders import Terms, nominal_exponents, sum_products
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.floats import DTYPES, halves
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import LANES, AsyncGroup, InFlight, Warp
from nvfp4.reference.emulator.tensor_maps import swizzle
from nvfp4.reference.rounding import round_result

_GROUP, _THREAD = LANES >> 2, LANES & 3
_SWIZZLE_WIDTHS = (0, 128, 64, 32)
_DESCRIPTOR_FIELDS = (
    0xC000_3FFF_3FFF_3FFF  # the base offset, for tiles off their swizzle's period, is left out
)


def a_coordinates() -> tuple[np.ndarray, np.ndarray]:
    """Row and k of each [register, lane, half]."""
    register, half = np.arange(4)[:, None, None], np.arange(2)
    row, k = _GROUP[:, None] + 8 * (register & 1), 2 * _THREAD[:, None] + half + 8 * (register >> 1)
    return np.broadcast_to(row, k.shape), k


def d_coordinates(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Row and column of each [register, lane]."""
    register = np.arange(n // 2)[:, None]
    return _GROUP + 8 * (register >> 1 & 1), 8 * (register >> 2) + 2 * _THREAD + (register & 1)


def operand_addresses(descriptor: int, rows: int) -> np.ndarray:
    """The shared address of each [row, byte] of one instruction's 32 bytes of K."""
    if descriptor & ~_DESCRIPTOR_FIELDS:
        raise EmulationError(f"illegal descriptor {descriptor:#018x}: reserved bits or a base offset are set")
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width, row, byte = _SWIZZLE_WIDTHS[descriptor >> 62], np.arange(rows)[:, None], np.arange(32)
    if width == 0:
        return start + row // 8 * stride + row % 8 * 16 + byte // 16 * leading + byte % 16
    if start % (8 * width) > width - 32:
        raise EmulationError(
            f"illegal descriptor: address {start} is not in the first row of a swizzle pattern"
        )
    return swizzle(start + row // 8 * stride + row % 8 * width + byte, width)


def _terms(values: np.ndarray, kind: str) -> Terms:
    by_k = np.ascontiguousarray(values.T, np.float64)
    return Terms(by_k, nominal_exponents(by_k, DTYPES[kind]))


@instruction(r"wgmma.mma_async.sync.aligned.m64n<columns=\d+>k16.f32.<kind=b?f16>.(?P=kind)", convergent=True)
def multiply(
    warp: Warp, d: list[Any], a: Any, descriptor: Any, accumulate: Any, *options: int, columns: str, kind: str
) -> None:
    if not isinstance(a, list) or options != (1, 1, 0):
        raise EmulationError("only A in registers, with no negation or transposition, is modelled")
    if not warp.active.all():
        raise EmulationError("wgmma needs every lane of the warp")
    if stale := warp.unfenced.intersection(register.name for register in d + a):
        raise EmulationError(f"{min(stale).split('#')[0]} was written with no wgmma.fence after")
    n, group = int(columns), warp.open_group
    left, sums = np.empty((16, 16), np.float32), np.zeros((16, n), np.float32)
    left[a_coordinates()] = halves(np.stack([warp.bits(register, 32) for register in a]), kind)
    if warp.uniform(accumulate, "pred"):
        old = [value.value if isinstance(value, InFlight) else value for value in map(warp.raw, d)]
        sums[d_coordinates(n)] = np.stack(old).view(np.float32)
    offsets = operand_addresses(warp.uniform(descriptor, "u64"), n)
    right = warp.block.shared.begin_async_read(warp, offsets).view(DTYPES[kind])
    group.shared_reads.append(offsets)

    sums = round_result(sum_products(_terms(left, kind), _terms(right, kind), sums), "float32")
    for register, values in zip(d, sums.view(np.uint32)[d_coordinates(n)], strict=True):
        warp.set_in_flight(register, InFlight(values, group))


@instruction("wgmma.fence.sync.aligned", convergent=True)
def fence(warp: Warp) -> None:
    warp.unfenced.clear()


@instruction("wgmma.commit_group.sync.aligned", convergent=True)
def commit(warp: Warp) -> None:
    warp.committed_groups.append(warp.open_group)
    warp.open_group = AsyncGroup()


@instruction("wgmma.wait_group.sync.aligned", convergent=True)
def wait(warp: Warp, may_remain: int) -> None:
    """A group ends only here, which is as late as hardware could leave it."""
    while len(warp.committed_groups) > may_remain:
        group = warp.committed_groups.popleft()
        group.done = True
        for offsets in group.shared_reads:
            warp.block.shared.end_async_read(warp, offsets)
