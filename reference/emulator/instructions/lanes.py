"""Exchanges between the lanes of a warp."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.floats import extreme_of, set_float
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import Wait, Warp
from nvfp4.reference.emulator.registers import LANES, Lanes
from nvfp4.reference.emulator.targets import FLOAT_REDUX, since

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _members(lanes: Lanes, mask: Any) -> np.ndarray:
    members = (lanes.uniform(mask, "u32") >> lanes.bits("%laneid", 32).astype(np.int64) & 1).astype(bool)
    if (lanes.active & ~members).any():
        raise EmulationError("a lane runs this instruction without being in its member mask")
    return members


def _check_members(lanes: Lanes, mask: Any) -> None:
    if (_members(lanes, mask) & lanes.living & ~lanes.active).any():
        raise EmulationError("a lane in the member mask skips this instruction")


def _teams(warp: Warp, mask: Any) -> Iterator[np.ndarray]:
    """Makes active, in turn, each set of lanes that gives the same member mask."""
    lanes, whole, masks = warp.active, warp.whole, warp.bits(mask, 32)
    for value in (distinct := np.unique(masks[lanes])):
        warp.active, warp.whole = lanes & (masks == value), whole and len(distinct) == 1
        _check_members(warp, mask)
        yield warp.active
    warp.active, warp.whole = lanes, whole


def _as_mask(chosen: np.ndarray) -> np.ndarray:
    return np.full(32, (chosen << LANES).sum())


@instruction("shfl.sync.<mode=idx|bfly|up|down>.b32", members=True, flow=Flow.BITS)
def shuffle(lanes: Lanes, d: Any, a: Any, b: Any, c: Any, members: Any, mode: str) -> None:
    _check_members(lanes, members)
    own, step, control = lanes.get("%laneid", "s32"), lanes.get(b, "s32") & 31, lanes.get(c, "s32")
    segment = control >> 8 & 31
    first = own & segment
    bound = first | control & 31 & ~segment
    source = {"idx": first | step & ~segment, "bfly": own ^ step, "up": own - step, "down": own + step}[mode]
    in_range = source >= bound if mode == "up" else source <= bound
    source = np.arange(lanes.size) + (source - own) * in_range
    if not lanes.active[source[lanes.active]].all():
        raise EmulationError("a lane reads from one that has exited or is not a member")
    value, valid = d if isinstance(d, list) else (d, None)
    lanes.set(value, lanes.bits(a, 32)[source])
    lanes.set(valid, in_range)


@instruction(
    "redux.sync.<op=add|min|max|and|or|xor>.<kind=[bus]32>", members=True, flow=Flow.WARP, needs=since(80)
)
def reduce(warp: Warp, d: Any, a: Any, members: Any, op: str, kind: str) -> None:
    for team in _teams(warp, members):
        warp.set(d, np.full(32, _REDUCTIONS[op].reduce(warp.get(a, kind)[team])))


@instruction(
    "redux.sync.<op=min|max><absolute=(?:.abs)?><nan=(?:.NaN)?>.f32",
    members=True,
    flow=Flow.WARP,
    needs=FLOAT_REDUX,
)
def reduce_floats(warp: Warp, d: Any, a: Any, members: Any, op: str, absolute: str, nan: str) -> None:
    for team in _teams(warp, members):
        values = warp.get(a, "f32")[team]
        set_float(warp, d, np.full(32, extreme_of(np.abs(values) if absolute else values, op, nan)), "f32")


@instruction("vote.sync.<mode=all|any|uni>.pred", members=True, flow=Flow.WARP)
@instruction("vote.sync.<mode=ballot>.b32", members=True, flow=Flow.BITS)
def vote(warp: Warp, d: Any, a: Any, members: Any, mode: str) -> None:
    _check_members(warp, members)
    ayes = warp.bits(a, 1) & warp.active
    everyone, anyone = (ayes == warp.active).all(), ayes.any()
    outcome = {"all": everyone, "any": anyone, "uni": everyone or not anyone}
    warp.set(d, _as_mask(ayes) if mode == "ballot" else np.full(32, outcome[mode]))


@instruction("match.any.sync.b<width=32|64>", members=True, flow=Flow.WARP)
def match(warp: Warp, d: Any, a: Any, members: Any, width: str) -> None:
    values = warp.bits(a, int(width))
    for team in _teams(warp, members):
        warp.set(d, (((values[:, None] == values) & team) << LANES).sum(1))


@instruction("activemask.b32")
def active_mask(warp: Warp, d: Any) -> None:
    warp.set(d, _as_mask(warp.active))


@instruction("elect.sync", members=True, needs=since(90))
def elect(warp: Warp, results: list[Any], members: Any) -> None:
    _check_members(warp, members)
    leader = warp.active.argmax()
    warp.set(results[0], np.full(32, leader))
    warp.set(results[1], leader == LANES)


@instruction("bar.warp.sync")
def synchronise(warp: Warp, mask: Any) -> Wait | None:
    """Waits for the lanes in `mask`, which may arrive at different `bar.warp.sync` instructions."""
    members = _members(warp, mask)
    key = warp.uniform(mask, "u32")

    def is_over(arrived: np.ndarray) -> bool:
        return not (members & warp.living & ~arrived).any()

    if key not in warp.lane_barriers or is_over(warp.lane_barriers[key]):
        warp.lane_barriers[key] = np.zeros(32, bool)
    arrived = warp.lane_barriers[key]
    arrived |= warp.active
    return (
        None if is_over(arrived) and warp.whole else Wait(lambda: "its other lanes", lambda: is_over(arrived))
    )
