"""Bulk copies, of a run of bytes or of a tensor's box, and the stores that signal an mbarrier as they do."""

from functools import partial
from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.atomics import DTYPES_IN_MEMORY, combine
from nvfp4.reference.emulator.instructions.mbarriers import Mbarrier, find_mbarrier, mbarrier_at
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.instructions.spaces import (
    cta_of_rank,
    effective_address,
    locate_shared,
    read_global,
    uniform_address,
    write_global,
)
from nvfp4.reference.emulator.machine import Cta, Signal, Warp
from nvfp4.reference.emulator.program import Address, as_vector
from nvfp4.reference.emulator.targets import TCGEN05, Target, since
from nvfp4.reference.emulator.tensor_maps import TensorMap, swizzle, with_gaps

_HINT = "(.L2::cache_hint)?"
_MULTICAST = "<multicast=(?:.multicast::cluster)?>"
_SIGNAL = "mbarrier::complete_tx::bytes"
_LOAD = f"<space=shared::cta|shared::cluster>.global(.tile)?.{_SIGNAL}"
_GATHER = f"global.tile::<rows=gather4>.{_SIGNAL}{_MULTICAST}"
_STORE = f"global.shared::cta(.tile)?.bulk_group{_HINT}"
_PAIRED = f".cta_group::<cta_group=[12]>{_HINT}"
_REDUCTION = "<op=add|min|max|inc|dec|and|or|xor>"
# A tensor's type is in its map, so ptxas cannot check that the operation takes it.
_REDUCIBLE = {
    "add": "uint32 int32 uint64 float16 bfloat16 float32",
    **dict.fromkeys(("min", "max"), "uint32 int32 uint64 int64 float16 bfloat16"),
    **dict.fromkeys(("inc", "dec"), "uint32"),
    **dict.fromkeys(("and", "or", "xor"), "uint32 int32 uint64 int64"),
}


def _aligned(value: int, unit: int, what: str) -> int:
    if value % unit:
        raise EmulationError(f"misaligned: {what}, {value:#x}, must be a multiple of {unit}")
    return value


def _shared_start(warp: Warp, operand: Address, space: str, unit: int) -> tuple[Cta, int]:
    ((cta, _, offsets),) = locate_shared(warp, effective_address(warp, operand, 32), space)
    return cta, _aligned(int(offsets[0]), unit, "this copy's shared address")


def _linear(warp: Warp, operand: Address, size: Any) -> np.ndarray:
    nbytes = _aligned(warp.uniform(size, "u32"), 16, "a bulk copy's size")
    if not 0 < nbytes < 1 << 20:
        raise EmulationError(f"a bulk copy cannot move {nbytes} bytes")
    return _aligned(uniform_address(warp, operand, 64), 16, "a bulk copy's global address") + np.arange(
        nbytes
    )


def _box(warp: Warp, operand: Address, rank: str, rows: str = "") -> tuple[np.ndarray, np.ndarray, TensorMap]:
    """Returns a box's global addresses, which of them are inside the tensor, and the tensor's map.

    With `rows`, the coordinates are a column and four rows, whose boxes follow one another.
    """
    tensor = TensorMap.load(warp.launch.memory, uniform_address(warp, operand, 64))
    if len(operand.coordinates) != (5 if rows else int(rank)):
        raise EmulationError(
            f"{len(operand.coordinates)} coordinates were given to a {rank}d {rows or 'copy'}"
        )
    corner = [warp.uniform(coordinate, "s32") for coordinate in operand.coordinates]
    if not rows:
        return *tensor.box_addresses(corner), tensor
    if tensor.box[1:] != (1,):
        raise EmulationError(f"{rows} needs a 2d tensor map whose box has one row, not {tensor.box[::-1]}")
    addresses, inside = zip(*(tensor.box_addresses([corner[0], row]) for row in corner[1:]), strict=True)
    return np.concatenate(addresses), np.concatenate(inside), tensor


def _check_padded_load(target: Target, space: str) -> None:
    if target.number < 100:
        raise EmulationError(f"{target} does not have tensor maps of padded nibbles")
    if target.number >= 120 and space == "shared::cluster":
        raise EmulationError(f"{target} copies padded nibbles only to a .shared::cta destination")


def _land(cta: Cta, offsets: np.ndarray, barrier: Mbarrier, nbytes: int) -> None:
    cta.shared.end_async_write(offsets, barrier.time + 1)
    barrier.credit(nbytes)


def send(
    warp: Warp,
    cta: Cta,
    offsets: np.ndarray,
    data: Data,
    nbytes: int,
    signal: Address,
    space: str,
    mask: Any,
    pair: bool,
) -> None:
    """Starts a bulk copy of `data` into `cta`, or into each CTA of a multicast `mask`.

    With `pair`, the mbarrier may be in the peer CTA. The mbarrier counts the `nbytes` that were read, and so
    not the gaps between padded nibbles.
    """
    named = find_mbarrier(warp, uniform_address(warp, signal), "shared::cluster" if pair else space)
    deliveries = [(cta, named)]
    if mask is not None:
        bits = warp.uniform(mask, "u16")
        ranks = [
            (rank, rank & ~1 | named.cta.rank & 1 if pair else rank) for rank in range(16) if bits >> rank & 1
        ]
        deliveries = [
            (cta_of_rank(warp, rank), mbarrier_at(warp, cta_of_rank(warp, signalled), named.address))
            for rank, signalled in ranks
        ]
    for receiver, barrier in deliveries:
        if receiver.rank >> pair != barrier.cta.rank >> pair:
            raise EmulationError(
                f"a copy into CTA {receiver.position} cannot signal an mbarrier of CTA {barrier.cta.position}"
            )
        receiver.shared.begin_async_write(warp, offsets, data, barrier.agent)
        receiver.cluster.in_flight.append(
            Signal(receiver, "copy", partial(_land, receiver, offsets, barrier, nbytes))
        )


@instruction(f"cp.async.bulk.{_LOAD}{_MULTICAST}{_HINT}", needs=since(90))
def load_bytes(
    warp: Warp,
    target: Address,
    source: Address,
    size: Any,
    signal: Address,
    *options: Any,
    space: str,
    multicast: str,
) -> None:
    for _ in warp.each_lane():
        cta, start = _shared_start(warp, target, space, 16)
        addresses = _linear(warp, source, size)
        offsets = start + np.arange(len(addresses))
        mask = options[0] if multicast else None
        send(warp, cta, offsets, read_global(warp, addresses), len(offsets), signal, space, mask, False)


@instruction(f"cp.async.bulk.tensor.<rank=[1-5]>d.{_LOAD}{_MULTICAST}{_HINT}", needs=since(90))
@instruction(f"cp.async.bulk.tensor.<rank=[1-5]>d.{_LOAD}{_MULTICAST}{_PAIRED}", needs=TCGEN05)
@instruction(f"cp.async.bulk.tensor.<rank=2>d.<space=shared::cta>.{_GATHER}{_HINT}", needs=since(100))
@instruction(f"cp.async.bulk.tensor.<rank=2>d.<space=shared::cluster>.{_GATHER}{_HINT}", needs=TCGEN05)
@instruction(
    f"cp.async.bulk.tensor.<rank=2>d.<space=shared::cta|shared::cluster>.{_GATHER}{_PAIRED}", needs=TCGEN05
)
def load_box(
    warp: Warp,
    target: Address,
    source: Address,
    signal: Address,
    *options: Any,
    rank: str,
    space: str,
    multicast: str,
    cta_group: str = "1",
    rows: str = "",
) -> None:
    """Starts a TMA load of one box. The part of the box that lies beyond the tensor arrives as zeros."""
    for _ in warp.each_lane():
        cta, start = _shared_start(warp, target, space, 128)
        addresses, inside, tensor = _box(warp, source, rank, rows)
        data = read_global(warp, addresses[inside]).placed(inside.shape, inside)
        if tensor.padded_nibbles:
            _check_padded_load(warp.launch.target, space)
            data = with_gaps(data)
        offsets = swizzle(start + np.arange(len(data.bytes)), tensor.swizzle_bytes)
        mask = options[0] if multicast else None
        send(warp, cta, offsets, data, len(inside), signal, space, mask, cta_group == "2")


@instruction(f"cp.async.bulk.shared::cluster.shared::cta.{_SIGNAL}", needs=since(90))
def share_bytes(warp: Warp, target: Address, source: Address, size: Any, signal: Address) -> None:
    for _ in warp.each_lane():
        places = np.arange(_aligned(warp.uniform(size, "u32"), 16, "a bulk copy's size"))
        barrier = find_mbarrier(warp, uniform_address(warp, signal), "shared::cluster")
        offsets = _shared_start(warp, source, "shared::cta", 16)[1] + places
        data = warp.cta.shared.read_as(warp, offsets, barrier.agent, barrier.time + 1)
        cta, start = _shared_start(warp, target, "shared::cluster", 16)
        send(warp, cta, start + places, data, len(places), signal, "shared::cluster", None, False)


@instruction(
    f"st.async(.weak)?(.shared::cluster)?.{_SIGNAL}(.v[24])?.[busf]<width=32|64>",
    flow=Flow.OWN,
    needs=since(90),
)
def store_and_signal(warp: Warp, target: Address, a: Any, signal: Address, width: str) -> None:
    values = warp.gather(as_vector(a), int(width))
    for lane in warp.each_lane():
        data = values[lane].rearranged(np.ravel)
        cta, start = _shared_start(warp, target, "shared::cluster", nbytes := len(data.bytes))
        send(warp, cta, start + np.arange(nbytes), data, nbytes, signal, "shared::cluster", None, False)


def _read_for_store(warp: Warp, offsets: np.ndarray) -> Data:
    warp.stores.open.append(offsets)
    return warp.cta.shared.begin_async_read(warp, offsets)


def _reduced(warp: Warp, addresses: np.ndarray, data: Data, op: str, dtype: Any, flush: bool) -> Data:
    old = read_global(warp, addresses)
    warp.refuse(old.origin or data.origin, "is an operand of a reduction")
    return combine(op, old.bytes.view(dtype), data.bytes.view(dtype), flush=flush)


@instruction(f"cp.async.bulk.{_STORE}", needs=since(90))
@instruction(
    f"cp.reduce.async.bulk.{_STORE}.{_REDUCTION}(.noftz)?.<kind=[busf](?:32|64)|b?f16>", needs=since(90)
)
def store_bytes(
    warp: Warp, target: Address, source: Address, size: Any, policy: Any = None, op: str = "", kind: str = ""
) -> None:
    for _ in warp.each_lane():
        start = _shared_start(warp, source, "shared::cta", 16)[1]
        addresses = _linear(warp, target, size)
        data = _read_for_store(warp, start + np.arange(len(addresses)))
        if op:
            data = _reduced(warp, addresses, data, op, DTYPES_IN_MEMORY[kind], flush=kind == "f32")
        write_global(warp, addresses, data)


@instruction(f"cp.async.bulk.tensor.<rank=[1-5]>d.{_STORE}", needs=since(90))
@instruction(f"cp.reduce.async.bulk.tensor.<rank=[1-5]>d.{_STORE}.{_REDUCTION}", needs=since(90))
@instruction(f"cp.async.bulk.tensor.<rank=2>d.{_STORE}.tile::<rows=scatter4>", needs=TCGEN05)
def store_box(
    warp: Warp,
    target: Address,
    source: Address,
    policy: Any = None,
    *,
    rank: str,
    op: str = "",
    rows: str = "",
) -> None:
    """Starts a TMA store of one box. The part of the box that lies beyond the tensor is dropped."""
    for _ in warp.each_lane():
        start = _shared_start(warp, source, "shared::cta", 128)[1]
        addresses, inside, tensor = _box(warp, target, rank, rows)
        if tensor.padded_nibbles:
            raise EmulationError("a tensor map of padded nibbles can only be loaded from")
        data = _read_for_store(warp, swizzle(start + np.arange(len(inside)), tensor.swizzle_bytes))[inside]
        if op:
            if tensor.dtype not in _REDUCIBLE[op].split():
                raise EmulationError(f"a tensor map of {tensor.dtype} cannot be reduced with .{op}")
            data = _reduced(warp, addresses[inside], data, op, tensor.dtype, flush=False)
        write_global(warp, addresses[inside], data)


@instruction("cp.async.bulk.commit_group", needs=since(90))
def commit_stores(warp: Warp) -> None:
    warp.stores.commit()


@instruction("cp.async.bulk.wait_group(.read)?", needs=since(90))
def wait_for_stores(warp: Warp, may_remain: int) -> None:
    for offsets in warp.stores.end(may_remain):
        warp.cta.shared.end_async_read(warp, offsets)
