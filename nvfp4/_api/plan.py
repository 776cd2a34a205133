"""What a call will do, without running it."""

from dataclasses import dataclass
from typing import Any

from nvfp4._api.checks import check_call
from nvfp4._core.call import Call
from nvfp4._core.weights import PackedWeights
from nvfp4.reference import Summation


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a call runs. The tile and the default split may change between releases.

    Attributes:
        op: the operation.
        backend: that runs it.
        kernel: the backend's own, or "sm80", which reads every backend's weights; None on the CPU.
        emulated: whether that backend's kernel runs on the CPU.
        tile: the (tokens, weight rows, k for each pipeline stage); None on the CPU.
        split_k: how many parts K is summed in.
        summation: with which the oracle gives this call's bits.
    """

    op: str
    backend: str
    kernel: str | None
    emulated: bool
    tile: tuple[int, int, int] | None
    split_k: int
    summation: Summation


def plan_of(call: Call, w: PackedWeights) -> Plan:
    schedule, summation = w._schedule(call), w._summation(call)
    tile = (schedule.tile.tokens, schedule.tile.rows, schedule.tile.stage_k) if schedule else None
    return Plan(
        op=call.op,
        backend=w.backend,
        kernel=schedule.tile.kernel if schedule else None,
        emulated=w.emulated,
        tile=tile,
        split_k=len(summation.k_splits) + 1,
        summation=summation,
    )


def plan(x: Any, w: PackedWeights, *, op: str | None = None, **options: Any) -> Plan:
    """The plan of `op(x, w, **options)`. `op` defaults to "gate_up_swiglu" for a pair, else "gemm"."""
    return plan_of(check_call(op, x, w, **options), w)
