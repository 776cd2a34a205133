"""Shows a fused block's projections as linear layers, which is how peft finds them and wraps them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4.torch._linear import FrozenLinear, project


class Projection(FrozenLinear):
    """One layer of an `MLP`. The block gives it its packed weights and options, and stores them.

    Attributes:
        places: which of the block's projections it computes. A fused gate and up are two.
    """

    def __init__(self, places: tuple[int, ...], shape: tuple[int, ...]) -> None:
        nn.Module.__init__(self)
        self.places, self.out_features, self.in_features = places, shape[0] * len(places), shape[1]

    def _load_from_state_dict(self, *_: Any) -> None:
        pass

    def pick(self, results: Sequence[Tensor]) -> Tensor:
        """Returns its own result, given those of the GEMM that it is part of."""
        return torch.cat(results, -1) if len(self.places) == 2 else results[max(self.places[0], 0)]

    def forward(self, x: Tensor, known: tuple[Tensor, Sequence[Tensor]] | None = None) -> Tensor:
        """Projects x. `known` is an input for which gate and up have been computed together, and both."""
        if known is not None and known[0] is x:  # Some adapters change x before they pass it on.
            return self.pick(known[1])
        return self.pick(project(self, -1 if self.places == (-1,) else 0, x))


def is_adapted(layer: nn.Module) -> bool:
    """Returns whether a block's layer has been wrapped, replaced or hooked, so that it must be called."""
    return not isinstance(layer, Projection) or bool(layer._forward_hooks or layer._forward_pre_hooks)


def call(layer: nn.Module, x: Tensor, results: Sequence[Tensor]) -> Tensor:
    """Calls gate or up, whose frozen part is among `results`. peft's wrappers hand keywords on to it."""
    inner = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    return layer(x, known=(x, results)) if type(inner) is Projection else layer(x)
