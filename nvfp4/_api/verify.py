"""Checks a call against the oracle."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nvfp4._api.checks import check_call
from nvfp4._api.plan import Plan, plan_of
from nvfp4._backends.run import job_of, run
from nvfp4._backends.wait import wait_for
from nvfp4._core.call import Call
from nvfp4._core.interop import adopt
from nvfp4._core.weights import PackedWeights
from nvfp4.reference.arrays import dtype_name, to_numpy
from nvfp4.reference.formats import BLOCK, unpack_nibbles
from nvfp4.reference.operations import GEMM
from nvfp4.reference.products import pick
from nvfp4.reference.tensor import QuantizedTensor

_PRODUCTS = 1 << 29  # The oracle's modelled adder takes a few seconds for this many.
_SAMPLED_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The outcome of `verify`. It is true when every compared bit matched.

    Attributes:
        plan: the call's plan.
        checked: how many values were compared.
        total: how many the result has.
        mismatches: how many of those compared differ in any bit.
        first_mismatch: its position and both values, in words; None if there is none.
    """

    plan: Plan
    checked: int
    total: int
    mismatches: int
    first_mismatch: str | None

    @property
    def ok(self) -> bool:
        """Whether every compared value has the oracle's bits."""
        return self.mismatches == 0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        scope = f"{self.checked:,} values" + (
            f" (sampled from {self.total:,})" if self.checked < self.total else ""
        )
        op = self.plan.op
        if op == GEMM.function and self.plan.activation:
            op += f" with {self.plan.activation}"
        call = f"{op} on {self.plan.backend}" + (" (emulated)" if self.plan.emulated else "")
        if self.ok:
            return f"{call}: all {scope} equal the oracle's bits"
        count = f"{self.mismatches:,} of {scope}"
        return f"{call}: {count} differ from the oracle; the first is {self.first_mismatch}"


def _spread(count: int, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """Picks both ends, and an index from each of `wanted` equal parts, so that no wide fault is missed."""
    if wanted >= count:
        return np.arange(count)
    edges = np.arange(wanted + 1) * count // wanted
    return np.unique([0, count - 1, *rng.integers(edges[:-1], edges[1:])])


def _sample(m: int, w: PackedWeights, rows: Any, cols: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
    (n, k), rng = w.shape[-2:], np.random.default_rng(seed)
    budget = max(_PRODUCTS // (k * (1 + w.paired)), _SAMPLED_TOKENS)
    cols = None if cols is None else pick(cols, n, "cols")
    if rows is None:
        rows = _spread(m, max(budget // max(n if cols is None else len(cols), 1), _SAMPLED_TOKENS), rng)
    rows = pick(rows, m, "rows")
    return rows, _spread(n, max(budget // max(len(rows), 1), 1), rng) if cols is None else cols


def _comparable(result: Any) -> np.ndarray:
    """Returns a result on the host. An NVFP4 value becomes its block's scale byte above its code."""
    if not isinstance(result, QuantizedTensor):
        return to_numpy(adopt(result, "result")[0])
    scales = np.repeat(to_numpy(result.scales), BLOCK, -1).astype(np.uint16)
    return scales << 4 | unpack_nibbles(to_numpy(result.codes))


def _to_host(results: list[Any], call: Call) -> list[np.ndarray]:
    wait_for(call.origin, call.stream, "verify")
    arrays = list(map(_comparable, results))
    kinds = [
        r.format if isinstance(r, QuantizedTensor) else dtype_name(a.dtype)
        for r, a in zip(results, arrays, strict=True)
    ]
    found = [f"{kind} {array.shape}" for kind, array in zip(kinds, arrays, strict=True)]
    if found != [f"{call.output.dtype} {call.out_shape}"] * call.op.results:
        raise ValueError(
            f"result is {', '.join(found)}, but {call.op.function} gives {call.op.results} of "
            f"{call.output.dtype} {call.out_shape}; pass the op and out_dtype that it was made with"
        )
    return arrays


def verify(
    x: Any,
    w: PackedWeights,
    *,
    op: str | None = None,
    result: Any = None,
    rows: Any = None,
    cols: Any = None,
    seed: int = 0,
    **options: Any,
) -> Verification:
    """Runs `op(x, w, **options)` and compares its bits with the oracle's.

    Up to about 500 million products it compares everything, and beyond that a spread of rows and columns.

    Args:
        x: the operation's input.
        w: the operation's packed weights.
        op: the operation's name. The default is "gate_up_swiglu" for a pair, and else "gemm".
        result: a result that you already have, to check in place of running the call.
        rows: the tokens to compare, counted over all leading axes of x. `slice(None)` is all.
        cols: the columns to compare; of an NVFP4 result, their whole blocks.
        seed: the seed that picks the sample.
        **options: the operation's own options.
    """
    call = check_call(op, x, w, **options)
    plan, n = plan_of(call, w), w.shape[-2]
    rows, cols = _sample(call.m, w, rows, cols, seed)
    if call.output.request is not None:
        rows, cols = np.sort(rows), (np.unique(cols // BLOCK)[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    if result is None:
        results = run(job_of(call, w))
    else:
        results = list(result) if isinstance(result, tuple | list) else [result]
    actual = [array.reshape(call.m, n)[np.ix_(rows, cols)] for array in _to_host(results, call)]
    expected = w._oracle(call, w._host_parts(), summation=plan.summation, rows=rows, cols=cols)

    got, wanted = np.stack(actual), np.stack(list(map(_comparable, expected)))
    got_bits, wanted_bits = (array.view(f"u{array.itemsize}") for array in (got, wanted))
    wrong, first = got_bits != wanted_bits, None
    if wrong.any():
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        name = ("gate", "up")[at[0]] if call.op.results == 2 else "result"
        first = (
            f"{name}[{rows[at[1]]}, {cols[at[2]]}] = {got[at]!s} ({got_bits[at]:#x}), "
            f"not {wanted[at]!s} ({wanted_bits[at]:#x})"
        )
    total = call.op.results * call.m * n
    return Verification(
        plan=plan, checked=wrong.size, total=total, mismatches=int(wrong.sum()), first_mismatch=first
    )
