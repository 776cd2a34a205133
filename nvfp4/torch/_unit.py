"""Defines what `Linear`, `MLP` and `MoE` share: packed projections that move, copy and load like a module."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

import nvfp4
from nvfp4 import PackedWeights, QuantizedTensor
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.feed_forward import check_activations
from nvfp4.reference.tensor import check_weight_format, checked_globals
from nvfp4.torch._handles import handle_and_n, pack
from nvfp4.torch._layout import Layout
from nvfp4.torch._parallel import Share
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


class Unit(NamedTuple):
    """What one GEMM needs: a projection, or gate and up together, and the calibrated scale of its input."""

    weights: PackedWeights
    # As a tensor this is an input of a compiled graph. As a number it would compile each layer anew.
    input_scale: Tensor | None


def _unit(
    weights: Sequence[QuantizedTensor], biases: Any, scale: Any, device: torch.device, compute: str | None
) -> Unit:
    # Packing tensors that are on the GPU already takes the memory from torch's allocator.
    parts = [_moved(q, device) for q in weights]
    device = parts[0].codes.device
    packed = pack(*parts, bias=biases if len(parts) == 2 else biases[0], compute=compute, device=device)
    # Whatever keeps the weights alive for a kernel or a graph then keeps this too.
    vars(packed)["_input_scale"] = tensor = None if scale is None else torch.tensor(scale, device=device)
    return Unit(packed, tensor)


class Packed:
    """A module's units on one device. It never changes, so copies of the module share it.

    Attributes:
        units: the one unit of a `Linear`, or the two of a block.
        first, last: the weights of the first and last unit.
        rest: the module's state, less the weights.
    """

    def __init__(self, state: State, device: torch.device, compute: str | None) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"4-bit weights cannot be put on {device}; use the CPU or a CUDA GPU")
        scales = tuple(
            None if scale is None else checked_globals(scale, state.experts, "input scale")
            for scale in state.input_scales
        )
        self.rest = state._replace(weights=(), input_scales=scales)
        self.device = torch.empty(0, device=device).device
        self.kind = state.input_kind
        calibrated_to_divide = self.kind == "divide" and scales[0] is not None
        self.recipe = (
            "compressed_tensors" if calibrated_to_divide and state.weights[0].format == "nvfp4" else None
        )
        self.units = tuple(
            _unit(state.weights[part], state.biases[part], scales[part][0], self.device, compute)
            for part in (slice(-1), slice(-1, None))
            if state.weights[part]
        )
        self.first, self.last = self.units[0].weights, self.units[-1].weights

    def state(self, device: torch.device | str = "cpu") -> State:
        weights = []
        for w, _ in self.units:
            weights += [_moved(q, device) for q in (nvfp4.unpack(w) if w.paired else [nvfp4.unpack(w)])]
        return self.rest._replace(weights=tuple(weights))

    @property
    def count(self) -> int:
        """The number of weights and biases."""
        weights = sum(math.prod(w.shape) * (1 + w.paired) for w, _ in self.units)
        return weights + sum(bias.numel() for bias in self.rest.biases if bias is not None)

    @property
    def nbytes(self) -> int:
        """The size of the codes, the block scales and the biases, which are packed as float32."""
        biases = sum(4 * bias.numel() for bias in self.rest.biases if bias is not None)
        return sum(w.nbytes for w, _ in self.units) + biases

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the device as a tensor, so that `torch.load(map_location=...)` can move the weights."""
        return unpickle, (self.state(), torch.zeros(1, device=self.device), self.first.compute)


def unpickle(state: State, marker: Tensor, compute: str | None = None) -> Packed:
    return Packed(state, marker.device, compute)


class PackedModule(nn.Module):
    """A module whose weights are packed, and so are neither parameters nor buffers.

    Before every step, a compiled model checks each attribute that its trace read, which can take a tenth of
    the step. So all that the usual call needs is repeated in three attributes, which follow the others.

    Attributes:
        _first, _last: the handles of the first and last unit.
        _usual: the N of both and the values of `_OPTIONS`, or None if the call takes more than those.
    """

    _OPTIONS: tuple[str, ...] = ("split_k",)
    _layout: Layout | None = None  # that of the float module which this one replaced, for saving it alike
    _share: Share | None = None  # the part of the block that this is, if other processes have the rest

    def __init__(
        self,
        state: State,
        activation_format: str | None,
        recipe: str | None,
        split_k: int | None,
        device: Any,
        compute: str | None,
    ) -> None:
        nn.Module.__init__(self)  # The next class may be torch's Linear, which would allocate a float weight.
        for q in state.weights:
            check_weight_format(q)
            check_storable(q)
        formats = state.weights[0].format, state.weights[-1].format
        check_activations(
            None, formats, activation_format, global_kind=state.input_kind, recipe=recipe, compute=compute
        )
        self.activation_format = activation_format
        self.recipe = recipe
        self.split_k = split_k
        state = state._replace(
            biases=tuple(None if b is None else as_tensor(b).to("cpu", copy=True) for b in state.biases),
            input_scales=tuple(None if scale is None else to_numpy(scale) for scale in state.input_scales),
        )
        if device is None:
            codes = state.weights[0].codes
            device = codes.device if isinstance(codes, Tensor) else "cpu"
        self._packed = Packed(state, torch.device(device), compute)

    def _follow(self) -> None:
        (first, hidden), (last, n) = (handle_and_n(w, "w") for w in (self._packed.first, self._packed.last))
        values = hidden, n, *(getattr(self, name) for name in self._OPTIONS)
        is_usual = self.activation_format is None and self._share is None
        self.__dict__.update(_first=first, _last=last, _usual=values if is_usual else None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_packed" in vars(self):
            self._follow()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("_first", "_last", "_usual")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow()

    @property
    def device(self) -> torch.device:
        """Where the packed weights are."""
        return self._packed.device

    @property
    def compute(self) -> str | None:
        """The arithmetic that the weights were packed for."""
        return self._packed.first.compute

    def extra_repr(self) -> str:
        w = self._packed.first
        arithmetic = (
            f"compute={w.compute!r}" if w.compute else f"activation_format={self.activation_format!r}"
        )
        return f"shape={w.shape}, format={w.format!r}, {arithmetic}, backend={w.backend!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Packs the weights again if `fn` changes the device. `to`, `cuda` and `half` all call this."""
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        if device != self.device:
            self._packed = Packed(self._packed.state(self.device), device, self.compute)
        return super()._apply(fn, recurse)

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
        # torch gives the children what is left here, which must be only the tensors of their adapters.
        theirs = {
            key
            for name, child in self.named_children()
            for key in child.state_dict(prefix=f"{prefix}{name}.")
        }
        own = [key for key in state_dict if key.startswith(prefix) and key not in theirs]
        given = {key.removeprefix(prefix): state_dict.pop(key) for key in own}
        try:
            state, missing, unexpected = merge(self._packed.state(), given)
            if len(unexpected) < len(given):
                self._packed = Packed(state, self.device, self.compute)
        except (ValueError, TypeError) as error:
            error_msgs.append(f"{prefix[:-1] or 'the module'} keeps its old weights, since {error}")
            return
        # peft loads with strict=False, and would drop these without a word.
        if lost := [key for key in unexpected if "lora_" in key and state.experts]:
            error_msgs.append(
                f"{prefix}{lost[0]} adapts 4-bit experts, which take no adapter; name them in skip"
            )
        missing_keys.extend(prefix + key for key in missing)
        unexpected_keys.extend(prefix + key for key in unexpected)
