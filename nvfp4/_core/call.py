"""The checked arguments of one operation, which are the same for every backend."""

from typing import Any, NamedTuple

from nvfp4._core.interop import Origin, deliver
from nvfp4.reference.activation import Gating
from nvfp4.reference.arrays import Array
from nvfp4.reference.operations import Output
from nvfp4.reference.tensor import QuantizedTensor


class Call(NamedTuple):
    op: str
    x: Any  # an adopted array, or a QuantizedTensor
    origin: Origin
    m: int
    gating: Gating
    out_shape: tuple[int, ...]
    output: Output
    outs: list[Array] | None
    split_k: int | None
    stream: int | None
    offsets: Array  # None for a dense call
    fills_tail: bool = True  # with zeros, after the last expert's rows

    @property
    def results(self) -> int:
        return 2 if self.op == "gate_up" else 1

    def deliver(self, results: list[Any]) -> list[Any]:
        return deliver(results, self.origin, self.outs)

    def tensor(self, codes: Array, scales: Array) -> QuantizedTensor:
        """An NVFP4 result."""
        request = self.output.request
        assert request is not None
        return QuantizedTensor(
            codes, scales, request.global_scale, global_kind=request.global_kind, expert_offsets=self.offsets
        )
