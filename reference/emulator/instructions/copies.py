"""Asynchronous copies between global and shared memory: `cp.async`, and its bulk and tensor forms."""

from functools import partial
from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import Data
from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import byte_addresses
from nvfp4.reference.emulator.instructions.mbarriers import Mbarrier, find_mbarrier, mbarrier_at
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.instructions.spaces import (
    cta_of_rank,
    effective_address,
    locate_shared,
    own_offsets,
    read_global,
    uniform_address,
    write_global,
)
from nvfp4.reference.emulator.machine import Cta, Signal, Warp
from nvfp4.reference.emulator.program import Address, Register, as_vector
from nvfp4.reference.emulator.targets import TCGEN05, Target, since
from nvfp4.reference.emulator.tensor_maps import TensorMap, swizzle, with_gaps

_HINT = "(.L2::cache_hint)?"
_LOAD = "<space=shared::cta|shared::cluster>.global(.tile)?.mbarrier::complete_tx::bytes"
_MULTICAST = "<multicast=(?:.multicast::cluster)?>"
_STORE = f"global.shared::cta(.tile)?.bulk_group{_HINT}"


@instruction(
    "cp.async.<cache=c[ag]>.shared(::cta)?.global<hinted=(?:.L2::cache_hint)?>(.L2::(64|128|256)B)?",
    needs=since(80),
)
def copy(
    warp: Warp, target: Address, source: Address, nbytes: int, *options: Any, cache: str, hinted: str
) -> None:
    """Starts a `cp.async`. `options` may begin with the bytes to read, or a predicate to read none."""
    if nbytes not in ((16,) if cache == "cg" else (4, 8, 16)):
        raise EmulationError(f"cp.async.{cache} cannot copy {nbytes} bytes")
    offsets = byte_addresses(own_offsets(warp, target), nbytes)
    starts = effective_address(warp, source, 64)
    if len(options) == bool(hinted):
        data = read_global(warp, byte_addresses(starts, nbytes))
    else:
        is_predicate = isinstance(options[0], Register) and options[0].bits == 1
        sizes = (nbytes * ~warp.bits(options[0], 1) if is_predicate else warp.bits(options[0], 32))[
            warp.active
        ]
        if sizes.max() > nbytes:
            raise EmulationError(f"a source size of {sizes.max()} exceeds the copy's {nbytes} bytes")
        wanted = np.arange(nbytes) < sizes[:, None]
        data = read_global(warp, byte_addresses(starts, nbytes)[wanted]).placed(wanted.shape, wanted)
    warp.cta.shared.begin_async_write(warp, offsets, data, warp.agent)
    lanes = np.flatnonzero(warp.active)
    warp.copies.append((lanes, warp.copy_commits[lanes], offsets))


@instruction("cp.async.commit_group", needs=since(80))
def commit_copies(warp: Warp) -> None:
    warp.copy_commits += warp.active


@instruction("cp.async.wait_group", needs=since(80))
def wait_for_copies(warp: Warp, may_remain: int) -> None:
    """Ends each lane's older commit groups. They end only here, as late as hardware could leave them."""
    first_open = np.where(warp.active, warp.copy_commits - may_remain, 0)
    pending = warp.copies
    warp.copies = []
    for lanes, commit_groups, offsets in pending:
        over = commit_groups < first_open[lanes]
        if count := np.count_nonzero(over):
            warp.cta.shared.end_async_write(offsets[over], warp.time)
        if count < len(lanes):
            warp.copies.append(
                (lanes[~over], commit_groups[~over], offsets[~over])
                if count
                else (lanes, commit_groups, offsets)
            )


@instruction("cp.async.mbarrier.arrive<counted=(?:.noinc)?>(.shared(::cta)?)?.b64", needs=since(80))
def arrive_after_copies(warp: Warp, signal: Address, counted: str) -> None:
    """Hands each lane's copies over to an mbarrier, whose present phase then covers them."""
    barrier = find_mbarrier(warp, uniform_address(warp, signal), "shared")
    pending, warp.copies = warp.copies, []
    for lanes, commit_groups, offsets in pending:
        handed = warp.active[lanes]
        warp.cta.shared.hand_over(offsets[handed], barrier.agent, barrier.time + 1)
        if not handed.all():
            warp.copies.append((lanes[~handed], commit_groups[~handed], offsets[~handed]))
    if counted:
        barrier.arrive(np.zeros_like(warp.clock), 0, int(np.count_nonzero(warp.active)))


@instruction("cp.async.wait_all", needs=since(80))
def wait_for_all_copies(warp: Warp) -> None:
    commit_copies(warp)
    wait_for_copies(warp, 0)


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


def _box(warp: Warp, operand: Address, rank: str) -> tuple[np.ndarray, np.ndarray, TensorMap]:
    """Returns a box's global addresses, which of them are inside the tensor, and the tensor's map."""
    tensor = TensorMap.load(warp.launch.memory, uniform_address(warp, operand, 64))
    if len(operand.coordinates) != int(rank):
        raise EmulationError(f"{len(operand.coordinates)} coordinates were given to a {rank}d copy")
    corner = [warp.uniform(coordinate, "s32") for coordinate in operand.coordinates]
    return *tensor.box_addresses(corner), tensor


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
@instruction(
    f"cp.async.bulk.tensor.<rank=[1-5]>d.{_LOAD}{_MULTICAST}.cta_group::<cta_group=[12]>{_HINT}",
    needs=TCGEN05,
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
) -> None:
    """Starts a TMA load of one box. The part of the box that lies beyond the tensor arrives as zeros."""
    for _ in warp.each_lane():
        cta, start = _shared_start(warp, target, space, 128)
        addresses, inside, tensor = _box(warp, source, rank)
        data = read_global(warp, addresses[inside]).placed(inside.shape, inside)
        if tensor.padded_nibbles:
            _check_padded_load(warp.launch.target, space)
            data = with_gaps(data)
        offsets = swizzle(start + np.arange(len(data.bytes)), tensor.swizzle_bytes)
        mask = options[0] if multicast else None
        send(warp, cta, offsets, data, len(inside), signal, space, mask, cta_group == "2")


@instruction("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes", needs=since(90))
def share_bytes(warp: Warp, target: Address, source: Address, size: Any, signal: Address) -> None:
    for _ in warp.each_lane():
        places = np.arange(_aligned(warp.uniform(size, "u32"), 16, "a bulk copy's size"))
        barrier = find_mbarrier(warp, uniform_address(warp, signal), "shared::cluster")
        offsets = _shared_start(warp, source, "shared::cta", 16)[1] + places
        data = warp.cta.shared.read_as(warp, offsets, barrier.agent, barrier.time + 1)
        cta, start = _shared_start(warp, target, "shared::cluster", 16)
        send(warp, cta, start + places, data, len(places), signal, "shared::cluster", None, False)


@instruction(
    "st.async(.weak)?(.shared::cluster)?.mbarrier::complete_tx::bytes(.v[24])?.[busf]<width=32|64>",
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


@instruction(f"cp.async.bulk.{_STORE}", needs=since(90))
def store_bytes(warp: Warp, target: Address, source: Address, size: Any, policy: Any = None) -> None:
    for _ in warp.each_lane():
        start = _shared_start(warp, source, "shared::cta", 16)[1]
        addresses = _linear(warp, target, size)
        write_global(warp, addresses, _read_for_store(warp, start + np.arange(len(addresses))))


@instruction(f"cp.async.bulk.tensor.<rank=[1-5]>d.{_STORE}", needs=since(90))
def store_box(warp: Warp, target: Address, source: Address, policy: Any = None, *, rank: str) -> None:
    for _ in warp.each_lane():
        start = _shared_start(warp, source, "shared::cta", 128)[1]
        addresses, inside, tensor = _box(warp, target, rank)
        if tensor.padded_nibbles:
            raise EmulationError("a tensor map of padded nibbles can only be loaded from")
        data = _read_for_store(warp, swizzle(start + np.arange(len(inside)), tensor.swizzle_bytes))
        write_global(warp, addresses[inside], data[inside])


@instruction("cp.async.bulk.commit_group", needs=since(90))
def commit_stores(warp: Warp) -> None:
    warp.stores.commit()


@instruction("cp.async.bulk.wait_group(.read)?", needs=since(90))
def wait_for_stores(warp: Warp, may_remain: int) -> None:
    for offsets in warp.stores.end(may_remain):
        warp.cta.shared.end_async_read(warp, offsets)
