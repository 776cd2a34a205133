"""Finds the projections of a float module, and says how it arranges them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nvfp4._checkpoints import namings
from nvfp4.torch._activations import activate

_FUSED = namings.FUSED, namings.GRANITE


class Layout(NamedTuple):
    """How a linear layer or a feed-forward block keeps its projections.

    Attributes:
        shapes: the shape of each weight parameter by its name in the module, in the order gate, up, down.
        fused: whether the first parameter holds both gate and up.
        stacked: whether the parameters are stacks of experts.
        transposed: whether a stack is [E, K, N].
        interleaved: whether the rows of a fused gate and up alternate.
    """

    shapes: dict[str, tuple[int, ...]]
    fused: bool = False
    stacked: bool = False
    transposed: bool = False
    interleaved: bool = False

    @property
    def projections(self) -> int:
        """The number of projections: 1 for a linear layer, 2 for a block with no gate, and otherwise 3."""
        return len(self.shapes) + self.fused

    def halves(self, rows: int) -> tuple[slice, slice]:
        """Returns gate's and up's rows, among those of both."""
        if self.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(rows // 2), slice(rows // 2, None)

    def join(self, parts: Sequence[Any], axis: int) -> Tensor:
        """Puts gate's and up's rows together along a negative axis, which undoes `halves`."""
        if self.interleaved:
            return torch.stack(parts, axis).flatten(axis - 1, axis)
        return torch.cat(parts, axis)


class Floats(NamedTuple):
    """Views of a module's own parameters for each projection. Each weight is [N, K] or [E, N, K]."""

    weights: list[Tensor]
    biases: list[Tensor | None]

    def project(self, x: Tensor, index: int, expert: Any) -> Tensor:
        """Applies one projection of one expert. A dense block's `expert` is `...`."""
        weight, bias = self.weights[index][expert], self.biases[index]
        return nn.functional.linear(x.to(weight.dtype), weight, None if bias is None else bias[expert])

    def hidden(self, x: Tensor, expert: Any, **options: Any) -> Tensor:
        """Returns a block's hidden values, given the options of its activation."""
        return activate([self.project(x, i, expert) for i in range(len(self.weights) - 1)], **options)


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias" if weight.endswith("weight") else f"{weight}_bias"


def linear_names(module: nn.Module) -> tuple[str, ...] | None:
    """Returns the names of a dense block's layers, or None if it is no such block."""
    choices = namings.SEPARATE, namings.NUMBERED, *_FUSED, *namings.UNGATED
    return next((names for names in choices if all(name in module._modules for name in names)), None)


def stack_names(module: nn.Module) -> tuple[str, ...] | None:
    """Returns the names of a module's stacks of experts, or None if it has none."""
    stacks = {name for name, parameter in module._parameters.items() if getattr(parameter, "ndim", 0) == 3}
    return next((names for names in (namings.FUSED, *namings.UNGATED) if stacks.issuperset(names)), None)


def has_projections(module: nn.Module) -> bool:
    return (linear_names(module) or stack_names(module)) is not None


def layout_of(module: nn.Module) -> Layout:
    """Describes a linear layer, or a block whose projections are linear layers or stacks."""
    if isinstance(module, nn.Linear):
        return Layout({"weight": tuple(module.weight.shape)})
    if names := linear_names(module):
        shapes = {f"{name}.weight": tuple(getattr(module, name).weight.shape) for name in names}
        return Layout(shapes, fused=names in _FUSED)
    shapes = {name: tuple(getattr(module, name).shape) for name in stack_names(module) or ()}
    first, down = shapes.values()
    fused = namings.GATE_UP in shapes
    # Llama 4 does not state its order, but a fused stack's shape shows it.
    transposed = first[2] == 2 * down[1] if fused else getattr(module, "is_transposed", False)
    return Layout(shapes, fused, True, transposed, fused and not getattr(module, "is_concatenated", True))


def floats_of(module: nn.Module) -> Floats:
    layout, parameters = layout_of(module), dict(module.named_parameters(remove_duplicate=False))
    weights = [parameters[name].mT if layout.transposed else parameters[name] for name in layout.shapes]
    biases = [parameters.get(bias_name(name)) for name in layout.shapes]
    if layout.fused:
        halves = layout.halves(weights[0].shape[-2])
        weights[:1] = [weights[0][..., half, :] for half in halves]
        biases[:1] = [None if biases[0] is None else biases[0][..., half] for half in halves]
    return Floats(weights, biases)
