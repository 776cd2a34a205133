"""`cp.async`, with which each lane copies a few bytes from global to shared memory."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import byte_addresses
from nvfp4.reference.emulator.instructions.mbarriers import find_mbarrier
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import (
    effective_address,
    own_offsets,
    read_global,
    uniform_address,
)
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Address, Register
from nvfp4.reference.emulator.targets import since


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
