"""Makes a case's inputs, of the kinds that a kernel declared, and judges the kernel's results."""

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

WITH_GLOBALS = ("nvfp4", "fp4", "fp8")  # Other formats get a global scale of 1: most kernels take none.
_X_AMAX = 11.0


class NonconformanceError(Exception):
    """A kernel failed a case. `Case.check` adds the case's name and its rule to the message."""


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """The operation, types, shapes and features that a kernel is declared to take."""

    op: str
    x_type: str
    supports: frozenset[str]
    multiples: tuple[int, int, int]  # M, N and K must be multiples of these.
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
        """Rounds M, N and K up to the declared multiples, and caps M at `max_m`."""
        m, n, k = (ceil_div(size, unit) * unit for size, unit in zip((m, n, k), self.multiples, strict=True))
        return min(m, self.max_m or m), n, k


def quantized(values: np.ndarray, format: str, amax: float) -> QuantizedTensor:
    return quantize(values.astype(np.float32), format, amax=amax if format in WITH_GLOBALS else None)


def require_same_bits(actual: Any, expected: Any, context: str) -> None:
    if lines := differences(actual, expected):
        raise NonconformanceError("\n".join([f"{context}:", *lines]))


class Trial:
    """One run of a case on a kernel, with its own seeded random numbers."""

    def __init__(self, declared: Declaration, kernel: Callable[..., Any], pack: Any) -> None:
        self.declared = declared
        self.kernel = kernel
        self._pack = pack
        self.library = Library(declared.library)
        self.rng = np.random.default_rng(0)

    def values(self, rows: int, k: int) -> np.ndarray:
        """Returns random values of about 1. Neighbouring blocks differ in size, so a wrong scale shows."""
        sizes = 2 ** self.rng.uniform(-2, 1, (rows, k // 16)).repeat(16, 1)
        return self.rng.standard_normal((rows, k)) * sizes

    def x(self, values: np.ndarray) -> Any:
        """Converts values to the declared type of x.

        Quantized x always has the same global scale, and float32 x holds only values that bfloat16 can.
        """
        if self.declared.quantized:
            return quantized(values, self.declared.x_type, _X_AMAX)
        x_type = self.declared.x_type
        return values.astype(x_type if x_type == "float16" else "bfloat16").astype(x_type)

    def weight(self, n: int, k: int, size: float = 1.0) -> QuantizedTensor:
        """Returns a random weight whose dot products with x are about `size`.

        `size` and K also set its global scale.
        """
        return quantized(self.values(n, k) * size / k**0.5, self.declared.format, 7 * size / k**0.5)

    def both(self, gate: QuantizedTensor, up: QuantizedTensor) -> Weights:
        """Returns the weights that the kernel takes: gate and up, or only up for a plain GEMM."""
        return [gate, up] if self.declared.paired else [up]

    def inputs(self, m: int, n: int, k: int, sizes: tuple[float, float] = (1, 1)) -> tuple[Any, Weights]:
        m, n, k = self.declared.fit(m, n, k)
        return self.x(self.values(m, k)), self.both(*(self.weight(n, k, size) for size in sizes))

    def grouped(
        self, counts: Sequence[int], n: int, k: int, sizes: Any = 1
    ) -> tuple[Any, Weights, np.ndarray]:
        """Returns x, the stacked weights and the expert offsets, for experts with `counts` rows each.

        `sizes` gives each weight's `size`, and broadcasts to [gate and up, expert].
        """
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
        """Returns the kernel as a function of x and the options, which must be in its library already."""
        move = self.library.move
        given = [move(q, padding) for q in weights]
        biased = {}
        if bias is not None:
            biased = {"bias": tuple(map(move, bias)) if self.declared.paired else move(bias)}
        if self._pack is not None:
            given = [self._pack(*given, **biased)]
            biased = {}
        return lambda x, **options: self.kernel(x, *given, **biased, **options)

    def judge(self, got: Any, x: Any, weights: Weights, context: str = "", **options: Any) -> None:
        """Raises NonconformanceError, with `explain`'s diagnosis, unless `got` is a right result."""
        try:
            if report := explain(got, x, *weights, **options):
                return
            found = report.summary
        except (TypeError, ValueError) as error:  # The inputs are ours, so the result is at fault.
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
