"""Says what a call will do, without running it."""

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
        op: the name of the operation's function.
        activation: the activation that it applies, or None.
        backend: the backend that runs it.
        kernel: the kernel family: the backend's own, a further one such as "sm90_fp8", or "sm80", which
            reads every layout. It is None for the "reference" backend.
        emulated: whether that backend's kernel runs on the CPU.
        tile: the (tokens, weight rows, k for each pipeline stage), or None with no kernel.
        split_k: how many parts K is summed in.
        summation: the order and rounding of the sums, with which the oracle gives this call's bits.
        tuned: whether the tile and the split were chosen by the times that `warm_up` measured on this card.
    """

    op: str
    activation: str | None = None
    backend: str
    kernel: str | None
    emulated: bool
    tile: tuple[int, int, int] | None
    split_k: int
    summation: Summation
    tuned: bool = False


def plan_of(call: Call, w: PackedWeights) -> Plan:
    (schedule, tuned), summation = w._schedule(call), w._summation(call)
    tile = (schedule.tile.tokens, schedule.tile.rows, schedule.tile.stage_k) if schedule else None
    return Plan(
        op=call.op.function,
        activation=call.op.activation,
        backend=w.backend,
        kernel=schedule.tile.family if schedule else None,
        emulated=w.emulated,
        tile=tile,
        split_k=len(summation.k_splits) + 1,
        summation=summation,
        tuned=tuned,
    )


def plan(x: Any, w: PackedWeights, *, op: str | None = None, **options: Any) -> Plan:
    """Returns the plan of `op(x, w, **options)`. `op` is by default "gate_up_swiglu" or "gemm", to suit w."""
    return plan_of(check_call(op, x, w, **options), w)
