"""Defines the `MLP` and `MoE` modules, which hold a feed-forward block's packed weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import nvfp4
from nvfp4 import QuantizedTensor
from nvfp4.reference.activation import check_gating
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.feed_forward import check_activations, check_chain
from nvfp4.reference.operations import check_pair
from nvfp4.reference.tensor import check_quantized, check_weight_format, checked_globals
from nvfp4.torch import _functions
from nvfp4.torch._handles import pack
from nvfp4.torch._state import State, merge, to_tensors
from nvfp4.torch._stored import check_storable


def as_tensor(array: Any) -> Tensor:
    """Returns a torch tensor detached, or copies another library's array to a CPU tensor."""
    if isinstance(array, Tensor):
        return array.detach()
    host = np.array(to_numpy(array), order="C")  # This copies, as a checkpoint's arrays may be read-only.
    return torch.from_numpy(host.view(f"i{host.itemsize}")).view(getattr(torch, host.dtype.name))


def _moved(q: QuantizedTensor, device: torch.device | str) -> QuantizedTensor:
    codes, scales = as_tensor(q.codes).to(device), as_tensor(q.scales).to(device)
    return replace(q, codes=codes, scales=scales, global_scale=to_numpy(q.global_scale))


class _Packed:
    """A module's weights on one device. It never changes, so copies of the module share it."""

    def __init__(self, state: State, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"4-bit weights cannot be put on {device}; use the CPU or a CUDA GPU")
        x_scale, _, hidden_scale = (
            None if scale is None else checked_globals(scale, state.experts, "input scale")
            for scale in state.input_scales
        )
        self._rest = state._replace(weights=(), input_scales=(x_scale, x_scale, hidden_scale))
        # Packing tensors that are on the GPU already takes the memory from torch's allocator.
        gate, up, down = (_moved(q, device) for q in state.weights)
        self.device = gate.codes.device
        self.kind = state.input_kind
        calibrated_to_divide = self.kind == "divide" and x_scale is not None
        self.recipe = "compressed_tensors" if calibrated_to_divide and gate.format == "nvfp4" else None
        self.gate_up = pack(gate, up, bias=state.biases[:2], device=self.device)
        self.down = pack(down, bias=state.biases[2], device=self.device)
        # As tensors these are inputs of a compiled graph. As numbers they would compile each layer anew.
        self.x_scale, self.hidden_scale = (
            None if scale is None else torch.tensor(scale, device=self.device)
            for scale in (x_scale, hidden_scale)
        )

    def state(self, device: torch.device | str = "cpu") -> State:
        weights = *nvfp4.unpack(self.gate_up), nvfp4.unpack(self.down)
        return self._rest._replace(weights=tuple(_moved(q, device) for q in weights))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the device as a tensor, so that `torch.load(map_location=...)` can move the weights."""
        return _unpickle, (self.state(), torch.zeros(1, device=self.device))


def _unpickle(state: State, marker: Tensor) -> _Packed:
    return _Packed(state, marker.device)


class _Block(torch.nn.Module):
    _DIMENSIONS: int

    def __init__(
        self,
        gate: QuantizedTensor,
        up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        bias: Any = None,
        down_bias: Any = None,
        limit: float | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        activation_format: str | None = None,
        x_global_scale: Any = None,
        hidden_global_scale: Any = None,
        global_kind: str = "multiply",
        recipe: str | None = None,
        split_k: int | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        biases = *check_pair(gate, up, bias), down_bias
        check_quantized(down, "down")
        if len(gate.shape) != self._DIMENSIONS:
            raise ValueError(
                f"gate has shape {gate.shape}; MLP takes matrices [N, K], and MoE stacks [E, N, K]"
            )
        check_chain(gate.shape, down.shape)
        for q in gate, up, down:
            check_weight_format(q)
            check_storable(q)
        formats = gate.format, down.format
        check_activations(None, formats, activation_format, global_kind=global_kind, recipe=recipe)
        check_gating(limit, alpha, beta)
        self.limit, self.alpha, self.beta = float(limit) if limit else None, float(alpha), float(beta)
        self.activation_format = activation_format
        self.recipe = recipe
        self.split_k = split_k
        scales = x_global_scale, x_global_scale, hidden_global_scale
        state = State(
            (gate, up, down),
            tuple(None if b is None else as_tensor(b).to("cpu", copy=True) for b in biases),
            tuple(None if scale is None else to_numpy(scale) for scale in scales),
            global_kind,
        )
        if device is None:
            device = gate.codes.device if isinstance(gate.codes, Tensor) else "cpu"
        self._packed = _Packed(state, torch.device(device))

    @property
    def device(self) -> torch.device:
        """Where the packed weights are."""
        return self._packed.device

    def _options(self) -> dict[str, Any]:
        options = {"limit": self.limit, "alpha": self.alpha, "beta": self.beta, "split_k": self.split_k}
        if self.activation_format is None:
            return options
        return {
            **options,
            "activation_format": self.activation_format,
            "x_global_scale": self._packed.x_scale,
            "hidden_global_scale": self._packed.hidden_scale,
            "global_kind": self._packed.kind,
            "recipe": self.recipe or self._packed.recipe,
        }

    def extra_repr(self) -> str:
        w = self._packed.gate_up
        return (
            f"shape={w.shape}, format={w.format!r}, activation_format={self.activation_format!r}, "
            f"backend={w.backend!r}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Packs the weights again if `fn` changes the device. `to`, `cuda` and `half` all call this."""
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        if device != self.device:
            self._packed = _Packed(self._packed.state(self.device), device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # The tensors go to the CPU, or saving a model would need room for a second copy on the GPU.
        destination.update((prefix + key, t) for key, t in to_tensors(self._packed.state()).items())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {key.removeprefix(prefix): t for key, t in state_dict.items() if key.startswith(prefix)}
        try:
            state, missing, unexpected = merge(self._packed.state(), given)
            if len(unexpected) < len(given):
                self._packed = _Packed(state, self.device)
        except (ValueError, TypeError) as error:
            error_msgs.append(f"{prefix[:-1] or 'the module'} keeps its old weights, since {error}")
            return
        missing_keys.extend(prefix + key for key in missing)
        unexpected_keys.extend(prefix + key for key in unexpected)


class MLP(_Block):
    """A module that runs a SwiGLU feed-forward block on quantized weights, as `nvfp4.mlp` does.

    It has no parameters, and is for inference.

    Args:
        gate, up, down: QuantizedTensors [N, K], [N, K] and [any, N]. It keeps its own packed copy.
        bias: `(gate_bias, up_bias)`.
        down_bias: the bias of the down projection.
        x_global_scale, hidden_global_scale: the calibrated global scales of x and of the hidden values. They
            are always stored, and are used if there is an `activation_format`.
        recipe: the recipe that quantizes the activations. The default is that of the exporter whose global
            kind `x_global_scale` has.
        device: where to keep the weights. The default is their own device if they are torch tensors, and
            otherwise the CPU.

    The other options are those of `nvfp4.mlp`.
    """

    _DIMENSIONS = 2

    def forward(self, x: Tensor) -> Tensor:
        return _functions.mlp(x, self._packed.gate_up, self._packed.down, **self._options())


class MoE(_Block):
    """A module that runs a mixture of SwiGLU experts on quantized weights, as `nvfp4.moe` does.

    It takes the arguments of `MLP`, with stacks [E, N, K] in place of matrices. It has no router.
    """

    _DIMENSIONS = 3

    @property
    def num_experts(self) -> int:
        """How many experts the module holds."""
        return self._packed.down.shape[0]

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        packed = self._packed
        return _functions.moe(x, packed.gate_up, packed.down, topk_ids, topk_weights, **self._options())
