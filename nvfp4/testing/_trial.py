"""One run of a case: inputs of the kinds that a kernel declared, and the verdicts on its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nvfp4._api.stack import stack
from nvfp4._explain import explain
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.quantization import quantize
from nvfp4.reference.tensor import QuantizedTensor
from nvfp4.testing._arrays import Library
from nvfp4.testing._bits import differences

Weights = Sequence[QuantizedTensor]

WITH_GLOBALS = ("nvfp4", "fp4", "fp8")  # the others' is always 1, since most kernels take none
_X_AMAX = 11.0


class NonconformanceError(Exception):
    """What a case found. `Case.check` says which case it was."""


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """What a kernel takes."""

    op: str
    x_type: str
    supports: frozenset[str]
    multiples: tuple[int, int, int]  # of M, N and K
    library: str
    max_m: int | None = None
    format: str = "nvfp4"
    recipe: str | None = None

    @property
    def paired(self) -> bool:
        return self.op == "gate_up_swiglu"

    @property
    def quantized(self) -> bool:
        return self.x_type in FORMATS

    def fit(self, m: int, n: int, k: int) -> tuple[int, int, int]:
        """The nearest shape that is allowed."""
        m, n, k = (ceil_div(size, unit) * unit for size, unit in zip((m, n, k), self.multiples, strict=True))
        return min(m, self.max_m or m), n, k


def quantized(values: np.ndarray, format: str, amax: float) -> QuantizedTensor:
    return quantize(values.astype(np.float32), format, amax=amax if format in WITH_GLOBALS else None)


def require_same_bits(actual: Any, expected: Any, context: str) -> None:
    if lines := differences(actual, expected):
        raise NonconformanceError("\n".join([f"{context}:", *lines]))


class Trial:
    def __init__(self, declared: Declaration, kernel: Callable[..., Any], pack: Any) -> None:
        self.declared, self.kernel, self._pack = declared, kernel, pack
        self.library, self.rng = Library(declared.library), np.random.default_rng(0)

    def values(self, rows: int, k: int) -> np.ndarray:
        """About 1 in size. Neighbouring blocks differ, so that a wrong scale shows."""
        sizes = 2 ** self.rng.uniform(-2, 1, (rows, k // 16)).repeat(16, 1)
        return self.rng.standard_normal((rows, k)) * sizes

    def x(self, values: np.ndarray) -> Any:
        """Quantized x always has the same global scale, and wide floats hold what bfloat16 can."""
        if self.declared.quantized:
            return quantized(values, self.declared.x_type, _X_AMAX)
        x_type = self.declared.x_type
        return values.astype(x_type if x_type == "float16" else "bfloat16").astype(x_type)

    def weight(self, n: int, k: int, size: float = 1.0) -> QuantizedTensor:
        """Its sums are about `size`, which with K also sets its global scale."""
        return quantized(self.values(n, k) * size / k**0.5, self.declared.format, 7 * size / k**0.5)

    def both(self, gate: QuantizedTensor, up: QuantizedTensor) -> Weights:
        """A plain product takes up as its weight."""
        return [gate, up] if self.declared.paired else [up]

    def inputs(self, m: int, n: int, k: int, sizes: tuple[float, float] = (1, 1)) -> tuple[Any, Weights]:
        m, n, k = self.declared.fit(m, n, k)
        return self.x(self.values(m, k)), self.both(*(self.weight(n, k, size) for size in sizes))

    def grouped(
        self, counts: Sequence[int], n: int, k: int, sizes: Any = 1
    ) -> tuple[Any, Weights, np.ndarray]:
        """x, the stacks and the offsets. `sizes` broadcasts to [gate and up, expert]."""
        unit = self.declared.multiples[0]
        ends = np.cumsum([ceil_div(count, unit) * unit for count in counts])
        m, n, k = self.declared.fit(int(ends[-1]), n, k)
        pair = (stack(self.weight(n, k, s) for s in row) for row in np.broadcast_to(sizes, (2, len(counts))))
        return self.x(self.values(m, k)), self.both(*pair), np.minimum(ends, m).astype(np.int32)

    def bias(self, weights: Weights) -> Any:
        biases = [
            self.rng.standard_normal(q.shape[:-1]).astype("bfloat16").astype("float32") for q in weights
        ]
        return tuple(biases) if self.declared.paired else biases[0]

    def bind(self, weights: Weights, bias: Any = None, padding: int | None = None) -> Callable[..., Any]:
        """The kernel as a function of x and the options, which are in its library already."""
        move = self.library.move
        given, biased = [move(q, padding) for q in weights], {}
        if bias is not None:
            biased = {"bias": tuple(map(move, bias)) if self.declared.paired else move(bias)}
        if self._pack is not None:
            given, biased = [self._pack(*given, **biased)], {}
        return lambda x, **options: self.kernel(x, *given, **biased, **options)

    def judge(self, got: Any, x: Any, weights: Weights, context: str = "", **options: Any) -> None:
        try:
            if report := explain(got, x, *weights, **options):
                return
            found = report.summary
        except (TypeError, ValueError) as error:  # the inputs are ours, so it is the result's shape or type
            found = str(error)
        shown = "".join(
            f", {k}={v}" if isinstance(v, float) else f", {k}" for k, v in options.items() if v is not None
        )
        shape = f"M={x.shape[0]}, N={weights[0].shape[-2]}, K={x.shape[1]}"
        raise NonconformanceError(f"With {shape}{shown}{context and ', ' + context}:\n{found}")

    def run(
        self, x: Any, weights: Weights, bias: Any = None, padding: int | None = None, **options: Any
    ) -> Any:
        """Calls the kernel, and requires a right result."""
        moved = {k: self.library.move(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        got = self.bind(weights, bias, padding)(self.library.move(x, padding), **moved)
        context = "" if padding is None else f"and bytes {padding:#04x} after each array"
        self.judge(got, x, weights, context, bias=bias, **options)
        return got
