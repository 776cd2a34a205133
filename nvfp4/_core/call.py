"""The checked arguments of one operation, which are the same for every backend."""

from typing import Any, NamedTuple

from nvfp4._core.interop import Origin, deliver
from nvfp4.reference.activation import Parameters
from nvfp4.reference.arrays import Array
from nvfp4.reference.operations import Operation, Output
from nvfp4.reference.tensor import QuantizedTensor


class Call(NamedTuple):
    """One call of an operation.

    Attributes:
        x: an adopted array, or a QuantizedTensor.
        origin: x's library and device, which the results have too.
        m: how many tokens x has, over all its leading axes.
        parameters: those of the operation's activation.
        outs: the caller's arrays for the results, if any.
        offsets: each expert's end row, or None for a dense call.
        fills_tail: whether to write zeros in the rows after the last expert's.
        sources: for a GEMM that gathers its own m rows, the address of the token of x that each one is.
        follows_gemm: whether it is the second GEMM of a block.
    """

    op: Operation
    x: Any
    origin: Origin
    m: int
    parameters: Parameters
    out_shape: tuple[int, ...]
    output: Output
    outs: list[Array] | None
    split_k: int | None
    stream: int | None
    offsets: Array
    fills_tail: bool = True
    sources: int = 0
    follows_gemm: bool = False

    def deliver(self, results: list[Any]) -> list[Any]:
        return deliver(results, self.origin, self.outs)

    def tensor(self, codes: Array, scales: Array) -> QuantizedTensor:
        """Returns an NVFP4 result with these codes and block scales."""
        request = self.output.request
        assert request is not None
        return QuantizedTensor(
            codes, scales, request.global_scale, global_kind=request.global_kind, expert_offsets=self.offsets
        )
