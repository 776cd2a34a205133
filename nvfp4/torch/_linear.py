"""Defines the `Linear` module, which is one projection with 4-bit weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from nvfp4 import QuantizedTensor
from nvfp4.reference.feed_forward import ActivationFormat
from nvfp4.reference.tensor import check_quantized
from nvfp4.torch import _functions
from nvfp4.torch._state import State
from nvfp4.torch._unit import PackedModule

_NO_VALUES = "a 4-bit layer's weight has no float values; call the layer, or leave it in floats with skip="


@dataclass(frozen=True)
class _Weight:
    """Answers the questions that models ask of a linear layer's weight, other than its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NO_VALUES)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NO_VALUES}")


class Linear(PackedModule, nn.Linear):
    """A module that multiplies by one quantized matrix, as `nvfp4.gemm` does.

    It is a `torch.nn.Linear`, with `in_features` and `out_features`, but has no parameters and is for
    inference.

    Args:
        weight: a QuantizedTensor [N, K]. The module keeps its own packed copy.
        bias: [N].
        activation_format: None for 16-bit activations, or the format to quantize x to.

    The other options are those of `MLP`.
    """

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Any = None,
        *,
        activation_format: str | None = None,
        x_global_scale: Any = None,
        global_kind: str = "multiply",
        recipe: str | None = None,
        split_k: int | None = None,
        device: Any = None,
    ) -> None:
        check_quantized(weight, "weight")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {weight.shape}, but Linear takes a matrix [N, K]")
        state = State((weight,), (bias,), (x_global_scale,), global_kind)
        super().__init__(state, activation_format, recipe, split_k, device)
        self.out_features, self.in_features = weight.shape
        self._dtype = torch.bfloat16

    @property
    def weight(self) -> Any:
        """The weight's `shape`, `device` and `dtype`, without its values.

        The dtype is the last that the module was cast to, since models cast a layer's input to it.
        """
        return _Weight(torch.Size((self.out_features, self.in_features)), self._dtype, self.device)

    @property
    def bias(self) -> Tensor | None:
        """A copy of the bias, or None."""
        (bias,) = self._packed.rest.biases
        return None if bias is None else bias.to(self.device, copy=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.device)).dtype
        return super()._apply(fn, recurse)

    def forward(self, x: Tensor) -> Tensor:
        packed = self._packed
        w, scale = packed.units[0]
        if self.activation_format is None:
            return _functions.gemm(x, w, split_k=self.split_k)
        held = ActivationFormat(
            self.activation_format, scale, None, packed.kind, self.recipe or packed.recipe
        )
        codes = _functions.quantize(x, **held.options(scale))
        return _functions.gemm(codes, w, out_dtype=x.dtype, split_k=self.split_k)
