"""Defines the `Linear` module, which is one projection with 4-bit weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from nvfp4 import QuantizedTensor
from nvfp4._api import operations
from nvfp4.reference.feed_forward import ActivationFormat
from nvfp4.reference.tensor import check_quantized
from nvfp4.torch import _functions
from nvfp4.torch._autograd import projected
from nvfp4.torch._eager import functions_for, is_plain
from nvfp4.torch._handles import Handle
from nvfp4.torch._state import State
from nvfp4.torch._unit import PackedModule

_NO_VALUES = (
    "a 4-bit layer's weight has no float values; call the layer, or leave it in floats with skip=. "
    "To merge an adapter, load it on the float model, and quantize that afterwards"
)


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


def project(module: Any, unit: int, x: Tensor, functions: Any = None) -> Sequence[Tensor]:
    """Multiplies x by one of a module's units, and returns the result of each weight in it."""
    packed = module._packed
    w = packed.last if unit else packed.first
    if functions is None and module.activation_format is None and is_plain(packed, (x,), True):
        trains = x.requires_grad and torch.is_grad_enabled()
        return (projected if trains else operations.project)(x, w, module.split_k)
    functions, given, dtype = functions or functions_for(packed, x), x, None
    if module.activation_format is not None:
        scale = packed.units[unit].input_scale
        held = ActivationFormat(
            module.activation_format, scale, None, packed.kind, module.recipe or packed.recipe
        )
        given, dtype = functions.quantize(x, **held.options(scale)), x.dtype
    if w.paired:
        return functions.gate_up(given, w, out_dtype=dtype, split_k=module.split_k)
    return (functions.gemm(given, w, out_dtype=dtype, split_k=module.split_k),)


class FrozenLinear(nn.Linear):
    """A linear layer whose weight and bias are packed, and can only be looked at."""

    places: tuple[int, ...] = (0,)
    _dtype = torch.bfloat16

    @property
    def weight(self) -> Any:
        """The weight's `shape`, `device` and `dtype`, without its values.

        The dtype is the last that the module was cast to, since models cast a layer's input to it.
        """
        return _Weight(torch.Size((self.out_features, self.in_features)), self._dtype, self._packed.device)

    @property
    def bias(self) -> Tensor | None:
        """A copy of the bias, or None."""
        biases = [self._packed.rest.biases[place] for place in self.places]
        return None if any(bias is None for bias in biases) else torch.cat(biases).to(self._packed.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self._packed.device)).dtype
        return super()._apply(fn, recurse)


class Linear(PackedModule, FrozenLinear):
    """A module that multiplies by one quantized matrix, as `nvfp4.gemm` does.

    It is a `torch.nn.Linear`, with `in_features` and `out_features`, but has no parameters. A gradient
    passes through it to x.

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
        compute: str | None = None,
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
        super().__init__(state, activation_format, recipe, split_k, device, compute)
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and self._usual:
            n, _, split_k = self._usual
            w: Any = Handle(self._first, n)
            return _functions.gemm(x, w, split_k=split_k)
        return project(self, 0, x)[0]
