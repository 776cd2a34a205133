"""Defines the `MLP` and `MoE` modules, which hold a feed-forward block's packed weights."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

import nvfp4
from nvfp4 import QuantizedTensor
from nvfp4._api.feed_forward import plain_mlp
from nvfp4._checkpoints import namings
from nvfp4.reference.activation import ACTIVATIONS, check_parameters
from nvfp4.reference.feed_forward import check_chain
from nvfp4.reference.operations import check_pair
from nvfp4.reference.tensor import check_choice, check_quantized
from nvfp4.torch import _functions
from nvfp4.torch._autograd import Refusing, activated
from nvfp4.torch._eager import functions_for
from nvfp4.torch._handles import Handle
from nvfp4.torch._linear import project
from nvfp4.torch._projections import Projection, call, is_adapted
from nvfp4.torch._state import State
from nvfp4.torch._unit import PackedModule, unpickle

_unpickle = unpickle  # Modules that 0.1.0 pickled have this name in them.

_BLOCK_OPTIONS = "activation", "limit", "alpha", "beta", "split_k"
_DIVIDED = "a block that is divided among processes {}; load the model without parallel"


def _first_projections(gate: Any, up: Any, bias: Any, activation: str) -> tuple[list[Any], list[Any]]:
    """Checks a block's gate and up against its activation, and returns their weights and biases."""
    check_choice("activation", activation, ACTIVATIONS)
    if ACTIVATIONS[activation].inputs == 2:
        return [gate, up], list(check_pair(gate, up, bias))
    check_quantized(up, "up")
    gate_bias, up_bias = check_pair(up, up, bias)
    if gate is not None or gate_bias is not None:
        raise ValueError(f"activation={activation!r} has no gate; pass None for the gate and for its bias")
    return [up], [up_bias]


class _Block(PackedModule):
    _DIMENSIONS: int
    _OPTIONS = _BLOCK_OPTIONS
    activation = "swiglu"

    def __init__(
        self,
        gate: QuantizedTensor | None,
        up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        bias: Any = None,
        down_bias: Any = None,
        activation: str = "swiglu",
        limit: float | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        compute: str | None = None,
        activation_format: str | None = None,
        x_global_scale: Any = None,
        hidden_global_scale: Any = None,
        global_kind: str = "multiply",
        recipe: str | None = None,
        split_k: int | None = None,
        device: Any = None,
    ) -> None:
        weights, biases = _first_projections(gate, up, bias, activation)
        check_quantized(down, "down")
        if len(up.shape) != self._DIMENSIONS:
            raise ValueError(f"up has shape {up.shape}; MLP takes matrices [N, K], and MoE stacks [E, N, K]")
        check_chain(up.shape, down.shape)
        check_parameters(activation, limit, alpha, beta)
        scales = *[x_global_scale] * len(weights), hidden_global_scale
        state = State((*weights, down), (*biases, down_bias), scales, global_kind)
        self.activation = activation
        self.limit, self.alpha, self.beta = float(limit) if limit else None, float(alpha), float(beta)
        super().__init__(state, activation_format, recipe, split_k, device, compute)
        self._show_layers(namings.SEPARATE[-len(state.weights) :])

    def _show_layers(self, names: Sequence[str]) -> None:
        """Gives the block layers of these names for adapters to wrap, if it is of a kind that has any."""

    def _call(self, functions: Any, x: Tensor, *routing: Tensor) -> Tensor:
        packed = self._packed
        options = {name: getattr(self, name) for name in _BLOCK_OPTIONS}
        if functions is nvfp4 and self._usual and not routing:
            return plain_mlp(x, packed.first, packed.last, options)
        if self.activation_format is not None:
            options |= {
                "activation_format": self.activation_format,
                "x_global_scale": packed.units[0].input_scale,
                "hidden_global_scale": packed.units[1].input_scale,
                "global_kind": packed.kind,
                "recipe": self.recipe or packed.recipe,
            }
        if self._share is not None:  # The parts are added in float32, so that the result is rounded once.
            options["out_dtype"] = torch.float32
        function = functions.moe if routing else functions.mlp
        return function(x, packed.first, packed.last, *routing, **options)

    def _run(self, x: Tensor, *routing: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and self._usual:
            hidden, n, *values = self._usual
            function: Any = _functions.moe if routing else _functions.mlp
            options = dict(zip(_BLOCK_OPTIONS, values, strict=True))
            return function(x, Handle(self._first, hidden), Handle(self._last, n), *routing, **options)
        functions = functions_for(self._packed, x, *routing)
        if self._share is None:
            return self._call(functions, x, *routing)
        part = self._call(functions, x, *self._share.route(routing))
        torch.distributed.all_reduce(part.detach())
        # Each process would have only its own part of the gradient.
        return Refusing.apply(part.to(x.dtype), _DIVIDED.format("has no backward"))


class MLP(_Block):
    """A module that runs a feed-forward block on quantized weights, as `nvfp4.mlp` does.

    It has no parameters, and a gradient passes through it to x. Its children `gate_proj`, `up_proj` and
    `down_proj` are linear layers that peft can adapt. Until one is adapted, the block stays fused.

    Args:
        gate, up, down: QuantizedTensors [N, K], [N, K] and [any, N]. It keeps its own packed copy. The gate
            is None for "relu2".
        bias: `(gate_bias, up_bias)`.
        down_bias: the bias of the down projection.
        activation: "swiglu", "geglu" or "relu2".
        compute: as in `nvfp4.pack`. A `state_dict` does not record it.
        x_global_scale, hidden_global_scale: the calibrated global scales of x and of the hidden values. They
            are always stored, and are used if there is an `activation_format`.
        recipe: the recipe that quantizes the activations. The default is that of the exporter whose global
            kind `x_global_scale` has.
        device: where to keep the weights. The default is their own device if they are torch tensors, and
            otherwise the CPU.

    The other options are those of `nvfp4.mlp`.
    """

    _DIMENSIONS = 2

    def _show_layers(self, names: Sequence[str]) -> None:
        first, second = self._packed.first, self._packed.last
        places = [(0, 1)] if first.paired and len(names) == 2 else [(0,), (1,)][: len(names) - 1]
        self._modules.clear()
        for name, own in zip(names, [*places, (-1,)], strict=True):
            self.add_module(name, Projection(own, (second if own == (-1,) else first).shape))
        self._packed = self._packed

    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps the layers in step. A reference from them to the block would keep it from being freed."""
        super().__setattr__(name, value)
        shared = "_packed", "activation_format", "recipe", "split_k"
        for layer, key in product(self.modules(), shared) if name in shared else ():
            if isinstance(layer, Projection):
                setattr(layer, key, getattr(self, key))

    def forward(self, x: Tensor) -> Tensor:
        layers = [*self._modules.values()]
        if not any(map(is_adapted, layers)):
            return self._run(x)
        if self._share is not None:
            raise RuntimeError(_DIVIDED.format("takes no adapter or hook on its layers"))
        gating = {"limit": self.limit, "alpha": self.alpha, "beta": self.beta}
        return layers[-1](activated(self._adapted_inputs(x, layers[:-1]), self.activation, **gating))

    def _adapted_inputs(self, x: Tensor, layers: list[Any]) -> Sequence[Tensor]:
        results = project(self, 0, x)
        inputs = [call(layer, x, results) for layer in layers]
        return inputs[0].chunk(2, -1) if len(inputs) < len(results) else inputs


class MoE(_Block):
    """A module that runs a mixture of experts on quantized weights, as `nvfp4.moe` does.

    It takes the arguments of `MLP`, with stacks [E, N, K] in place of matrices. It has no router.
    """

    _DIMENSIONS = 3

    @property
    def num_experts(self) -> int:
        """How many experts the module holds."""
        return self._packed.first.shape[0]

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self._run(x, topk_ids, topk_weights)


class PreroutedMoE(MoE):
    """Experts with no biases that take x as Llama 4's do: a copy for each, scaled by its routing weight."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        assert self._layout is not None
        experts = next(iter(self._layout.shapes.values()))[0]
        x = x.reshape(-1, x.shape[-1])
        owners = torch.arange(len(x), device=x.device)[:, None] // (len(x) // experts)
        # A row that was not routed is zero, and so is its result. Skipping it spares that expert's weights.
        ids = torch.where((x != 0).any(-1, keepdim=True), owners, -1)
        return self._run(x, ids, torch.ones_like(ids, dtype=torch.float32))
