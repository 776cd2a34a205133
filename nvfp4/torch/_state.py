"""Holds a module's weights in unpacked form, and converts them to and from a state_dict."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import nvfp4
from nvfp4 import QuantizedTensor
from nvfp4._checkpoints import namings
from nvfp4.reference.tensor import GLOBAL_KINDS
from nvfp4.torch import _stored
from nvfp4.torch._layout import Layout


class State(NamedTuple):
    """The unpacked contents of a module.

    The first three fields each have an item for every projection: the only one of a `Linear`, or a block's
    gate, if it has one, up and down. Everything but the weights is on the host.
    """

    weights: tuple[QuantizedTensor, ...]
    biases: tuple[Tensor | None, ...]
    input_scales: tuple[Any, ...]  # Each is a float32 scalar, [E] or None. Gate and up have the same one.
    input_kind: str

    @property
    def experts(self) -> int | None:
        shape = self.weights[0].shape
        return shape[0] if len(shape) == 3 else None


def _layer_names(state: State) -> list[list[str]]:
    """Returns, for each projection, the prefix of each expert's keys."""
    starts = [""] if state.experts is None else [f"{expert}." for expert in range(state.experts)]
    if len(state.weights) == 1:
        return [starts]
    return [[f"{start}{name}." for start in starts] for name in namings.SEPARATE[-len(state.weights) :]]


def layers_of(state: State) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields the prefix of each layer's keys, and its tensors."""
    stacked = state.experts is not None
    for starts, q, bias, scale in zip(_layer_names(state), *state[:3], strict=True):
        for expert, start in enumerate(starts):
            tensors = _stored.write_weight(q[expert] if stacked else q)
            if bias is not None:
                tensors["bias"] = (bias[expert] if stacked else bias).clone()
            if scale is not None:
                tensors |= _stored.write_input_scale(scale[expert] if scale.ndim else scale, state.input_kind)
            yield start, tensors


def to_tensors(state: State) -> dict[str, Tensor]:
    return {start + name: tensor for start, tensors in layers_of(state) for name, tensor in tensors.items()}


def fuse(state: State, layout: Layout) -> State | None:
    """Returns a block's gate and up as one projection, or None if they differ in more than their rows."""
    gate, up, _ = state.weights
    same_scale = gate.global_kind == up.global_kind and np.all(gate.global_scale == up.global_scale)
    if not same_scale or (state.biases[0] is None) != (state.biases[1] is None):
        return None
    codes, scales = layout.join([gate.codes, up.codes], -2), layout.join([gate.scales, up.scales], -2)
    bias = None if state.biases[0] is None else layout.join(state.biases[:2], -1)
    return State(
        (replace(gate, codes=codes, scales=scales),), (bias,), state.input_scales[:1], state.input_kind
    )


class Merged(NamedTuple):
    state: State
    missing: list[str]
    unexpected: list[str]


def _merge_layer(own: dict[str, Tensor], given: dict[str, Tensor], q: QuantizedTensor) -> tuple[dict, str]:
    """Returns a layer's tensors after loading `given`, and the global kind of its weight.

    A weight whose tensors are all given may have the other exporter's convention.
    """
    names = {kind: _stored.weight_names(q.format, kind) for kind in (q.global_kind, *GLOBAL_KINDS)}
    kind = next((kind for kind in names if names[kind] <= given.keys()), q.global_kind)
    scales = _stored.INPUT_SCALES & given.keys() or _stored.INPUT_SCALES & own.keys()
    # FP4 has NVFP4's names, less the block scales. Any that are given are kept, so that an FP4 module refuses
    # an NVFP4 layer.
    wanted = names[kind] | scales | {"bias"} & own.keys() | {_stored.SCALES} & given.keys()
    return {name: given.get(name, own.get(name)) for name in wanted}, kind


def _input_scales(found: list[list[tuple[float, str] | None]], stacked: bool) -> tuple[tuple[Any, ...], str]:
    if len(found) == 3 and found[0] != found[1]:
        raise ValueError("gate and up have different input scales, but share their input; give them the same")
    kinds = {scale[1] for scales in found for scale in scales if scale}
    if len(kinds) > 1 or any(any(scales) and not all(scales) for scales in found):
        raise ValueError("input scales must be of one kind, and given for all experts or none")
    values = [np.array([scale[0] for scale in scales if scale], np.float32) for scales in found]
    kind = kinds.pop() if kinds else "multiply"
    return tuple(None if not v.size else v if stacked else v[0] for v in values), kind


def merge(state: State, tensors: dict[str, Tensor]) -> Merged:
    """Returns `state` with these tensors in place of its own, and the missing and unexpected keys.

    The tensors may be only some of the module's, as they are in one shard of a checkpoint.
    """
    own = dict(layers_of(state))
    stacked = state.experts is not None
    given: dict[str, dict[str, Tensor]] = {start: {} for start in own}
    depth = next(iter(own)).count(".")
    for key, tensor in tensors.items():
        *path, name = key.split(".", depth)
        given.get("".join(f"{part}." for part in path), {})[name] = tensor.detach().cpu()

    weights, biases, scales, keys = [], [], [], set()
    for q, starts in zip(state.weights, _layer_names(state), strict=True):
        parts, layers = [], []
        for start in starts:
            layer, kind = _merge_layer(own[start], given[start], q)
            label = start[:-1] or "what is given"
            try:
                parts.append(_stored.read_weight(layer, q.format, kind))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{label} is not a {q.format} layer: {error}") from None
            if parts[-1].shape != q.shape[-2:]:
                raise ValueError(f"{label} has shape {parts[-1].shape}, but the module's is {q.shape[-2:]}")
            layers.append(layer)
            keys |= {start + name for name in layer}
        weights.append(nvfp4.stack(parts) if stacked else parts[0])
        bias = [layer["bias"] for layer in layers if "bias" in layer]
        biases.append(None if not bias else torch.stack(bias) if stacked else bias[0].clone())
        scales.append([_stored.read_input_scale(layer) for layer in layers])
    merged = State(tuple(weights), tuple(biases), *_input_scales(scales, stacked))
    return Merged(merged, sorted(keys - tensors.keys()), sorted(tensors.keys() - keys))
