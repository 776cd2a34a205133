"""Defines `PackedWeights`, which each backend subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from nvfp4 import reference
from nvfp4._core.call import Call
from nvfp4._core.interop import Origin, origin_of
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.reference.arrays import Array, to_numpy
from nvfp4.reference.formats import E4M3_NAN
from nvfp4.reference.operations import misfit, run
from nvfp4.reference.tensor import QuantizedTensor


class PackedWeights(ABC):
    """One weight matrix, or a gate and up pair, in a backend's own layout. Made by `nvfp4.pack`.

    It holds its own copy of the weights and never changes.

    Attributes:
        backend: the backend that runs calls on these weights.
        device: the GPU's index, or None on the CPU.
        emulated: whether a GPU backend's kernels run on the CPU.
        shape: (N, K) of each matrix, or (E, N, K) of each stack.
        experts: E, or None.
        paired: whether it holds gate and up.
        format: the weights' format, such as "nvfp4".
        compute: "fp8" if calls round both operands to FP8, and otherwise None.
        nbytes: the size of the codes and block scales, padding included.
    """

    nbytes: int
    _repeats: Any = None  # A GPU backend keeps its replayable calls here.
    _expands = False  # whether one kernel can turn a matrix into floats, with no unpacking

    def __init__(
        self,
        backend: str,
        device: int | None,
        parts: Sequence[QuantizedTensor],
        biases: list[Any],
        compute: str | None = None,
    ) -> None:
        self.backend = backend
        self.device = device
        self.emulated = device is None and backend != "reference"
        self.shape = parts[0].shape
        self.format = parts[0].format
        self.compute = compute
        self.paired = len(parts) == 2
        self.experts = self.shape[0] if len(self.shape) == 3 else None
        self._biases = biases  # Each part has float32 on the host, or None.
        self._origin = origin_of(parts[0])
        self._float16_misfit = None if compute else misfit(parts, "float16")
        if self._float16_misfit and (reason := misfit(parts, "bfloat16")):
            raise ValueError(reason)
        # The first and last rows are kept as they were given. See `_host_parts`.
        self._ends = ..., slice(None, None, max(self.shape[-2] - 1, 1)), slice(None)
        self._witnesses = [
            (to_numpy(q.codes[self._ends]).copy(), to_numpy(q.scales[self._ends]).copy()) for q in parts
        ]

    @abstractmethod
    def _unpack(self, origin: Origin) -> list[QuantizedTensor]: ...

    def _open(self, origin: Origin, stream: int | None) -> Any:
        """Returns the Memory for a call on arrays from there, or None if the backend needs none."""
        return None

    @abstractmethod
    def _run(self, memory: Any, call: Call) -> list[Array]:
        """Returns the call's results in x's library. They are `call.outs` if it has them."""

    def _schedule(self, call: Call) -> tuple[Schedule | None, bool]:
        """Returns the schedule of the call's kernel, and whether tuning chose it."""
        return None, False

    def _summation(self, call: Call) -> reference.Summation:
        return reference.Summation("exact", compute=self.compute)

    def _host_parts(self) -> list[QuantizedTensor]:
        """Returns the weights for a check, with two rows as the caller gave them.

        Otherwise a GPU that returned only zeros, for the weights too, would agree with itself.
        """
        parts = self._unpack(Origin("numpy"))
        for part, witness in zip(parts, self._witnesses, strict=True):
            part.codes[self._ends], part.scales[self._ends] = witness
        return parts

    def _oracle(self, call: Call, parts: list[QuantizedTensor], **options: Any) -> list[Any]:
        """Returns the oracle's results for a call on these weights."""
        if request := call.output.request:
            options |= {
                "out_global_scale": request.global_scale,
                "out_global_kind": request.global_kind,
                "out_recipe": request.recipe,
            }
        options |= {"expert_offsets": call.offsets, "out_dtype": call.output.dtype, "compute": self.compute}
        return run(call.op, call.parameters, call.x, parts, self._biases, **options)

    def __repr__(self) -> str:
        compute = f", compute={self.compute!r}" if self.compute else ""
        return (
            f"PackedWeights(shape={self.shape}, paired={self.paired}, format={self.format!r}, "
            f"backend={self.backend!r}, device={self.device}, emulated={self.emulated}{compute})"
        )

    def __copy__(self) -> "PackedWeights":
        return self

    def __deepcopy__(self, memo: Any) -> "PackedWeights":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "packed layouts are private and cannot be stored; store nvfp4.unpack(w), and pack it again"
        )


def check_scale_signs(parts: Sequence[QuantizedTensor]) -> None:
    for part, name in zip(parts, ("gate", "up") if len(parts) == 2 else ("weight",), strict=True):
        scales = to_numpy(part.scales)
        if part.format == "nvfp4" and scales.max(initial=0) > E4M3_NAN:
            where = tuple(map(int, np.unravel_index((scales > E4M3_NAN).argmax(), scales.shape)))
            raise ValueError(
                f"{name}.scales{list(where)} is {scales[where]:#04x}, but NVFP4 block scales have no sign; "
                "clear bit 7 and flip the signs of that block's codes"
            )


def check_packed(w: Any, argument: str = "w") -> PackedWeights:
    if not isinstance(w, PackedWeights):
        raise TypeError(
            f"{argument} is a {type(w).__name__}, not PackedWeights; call nvfp4.pack once and pass its result"
        )
    return w
