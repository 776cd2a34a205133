"""The `reference` backend, which runs the oracle on the CPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nvfp4._core.call import Call
from nvfp4._core.interop import Origin, tensor_from_numpy
from nvfp4._core.weights import PackedWeights, check_scale_signs
from nvfp4.reference.arrays import Array
from nvfp4.reference.tensor import QuantizedTensor, tensor_to_numpy


class HostWeights(PackedWeights):
    """Weights that stay as they were given, in NumPy arrays."""

    def __init__(self, parts: Sequence[QuantizedTensor], biases: list[Any], compute: str | None) -> None:
        super().__init__("reference", None, parts, biases, compute)
        self._parts = [_copy(tensor_to_numpy(part)) for part in parts]
        check_scale_signs(self._parts)
        self.nbytes = sum(part.codes.nbytes + part.scales.nbytes for part in self._parts)

    def _unpack(self, origin: Origin) -> list[QuantizedTensor]:
        return [tensor_from_numpy(_copy(part), origin) for part in self._parts]

    @staticmethod
    def check_stream(origin: Origin, stream: int | None) -> None:
        if origin.device is not None and stream is not None:
            raise ValueError(
                "the 'reference' backend runs on the CPU, and takes no stream for GPU arrays; leave it out"
            )

    def _run(self, memory: None, call: Call) -> list[Array]:
        self.check_stream(call.origin, call.stream)
        return call.deliver(self._oracle(call, self._parts))


def _copy(q: QuantizedTensor) -> QuantizedTensor:
    return replace(q, codes=q.codes.copy(), scales=q.scales.copy())
