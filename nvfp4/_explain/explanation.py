"""Defines `explain` and what it returns."""

import importlib.util
import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from nvfp4._explain.faults import UNKNOWN
from nvfp4._explain.layer import check_layer
from nvfp4._explain.result import check_result
from nvfp4._explain.search import fairest_verdict, find_fault
from nvfp4._explain.words import summarize
from nvfp4.reference.tensor import QuantizedTensor


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation:
    """The outcome of `explain`. It is true when the result is right, and in Jupyter it draws a wrong one.

    Attributes:
        cause: None if the result is right. Otherwise "gate_up_swapped", "shared_global_scale",
            "inverted_global_scale", "nibble_order", "scale_layout", "scale_not_advanced", "k_tail_dropped",
            "clamp_ignored" or "unknown".
        summary: the form that the fault takes and where the errors lie, in words that may change.
        wrong: a NumPy mask, of the result's shape, of the values outside the bound.
        expected: the right values as NumPy float32, before rounding to the result's type.
    """

    cause: str | None
    summary: str
    wrong: np.ndarray
    expected: np.ndarray
    _got: np.ndarray  # [M, N]

    @property
    def ok(self) -> bool:
        """Whether every value is within the bound."""
        return self.cause is None

    def plot(self) -> Any:
        """Returns a matplotlib Figure of the summary, the map of errors, and the values themselves."""
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("plot needs matplotlib; install nvfp4[notebooks], or read .wrong and .summary")
        from nvfp4._explain.picture import draw

        shape = self._got.shape
        return draw(self.summary, self._got, self.expected.reshape(shape), self.wrong.reshape(shape))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.summary

    def _repr_png_(self) -> bytes | None:
        if self.ok or importlib.util.find_spec("matplotlib") is None:
            return None
        file = io.BytesIO()
        self.plot().savefig(file, format="png")
        return file.getvalue()


def explain(
    got: Any,
    x: Any,
    gate: QuantizedTensor,
    up: QuantizedTensor | None = None,
    *,
    bias: Any = None,
    activation: str | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    expert_offsets: Any = None,
) -> Explanation:
    """Says whether any kernel's gated activation or `gemm` is right, and if not, which known fault fits.

    Every value is held to a derived bound, which allows any order of summation in float32, a fast `exp` or
    `tanh`, and rounding to 16 bits between steps. The faults are tried on a sample. It all runs on the CPU.

    Args:
        got: the kernel's result, [..., N]: floats of any array library, or an NVFP4 QuantizedTensor.
        x: [..., K] floats, or a QuantizedTensor.
        gate: [N, K] or [E, N, K], as it was before any packing or swizzling. With no `up`, it is the
            weight of a `gemm`.
        up: the up weight, of the same shape.
        bias: the bias or biases, as for `pack`.
        activation: its name, as for `mlp`. The default is "swiglu" for a pair, and none for one weight.
        limit: SwiGLU's clamp, as for `gate_up_swiglu`.
        alpha: SwiGLU's factor in the sigmoid's argument.
        beta: the number that SwiGLU adds to up.
        expert_offsets: each expert's end row, for weights [E, N, K].
    """
    layer = check_layer(
        x,
        gate,
        up,
        bias=bias,
        activation=activation,
        limit=limit,
        alpha=alpha,
        beta=beta,
        expert_offsets=expert_offsets,
    )
    result = check_result(got, layer)
    verdict = fairest_verdict(result, layer)
    if verdict.judged.size and not verdict.judged.any():
        raise ValueError(
            "NaN or Inf enters every sum, so no value can be judged; check x, the bias and the block scales"
        )
    fit, cause = find_fault(result, layer, verdict), None
    if verdict.wrong.any():
        cause = fit.fault.cause if fit and fit.everywhere else UNKNOWN
    return Explanation(
        cause=cause,
        summary=summarize(result, layer, verdict, fit),
        wrong=verdict.wrong.reshape(layer.out_shape),
        expected=verdict.expected.reshape(layer.out_shape),
        _got=result.values.copy(),
    )
