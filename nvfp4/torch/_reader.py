"""Reads a model's modules and parameters from a checkpoint, as 4-bit weights or as floats."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import nvfp4
from nvfp4 import Checkpoint, QuantizedTensor
from nvfp4._checkpoints import namings, projections
from nvfp4._checkpoints.blocks import _input_scales as read_input_scales
from nvfp4._checkpoints.faults import Fault
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.model import join
from nvfp4.reference.formats import WEIGHT_FORMATS
from nvfp4.torch._layout import Layout, bias_name, floats_of, layout_of, stack_names
from nvfp4.torch._origins import find_origins
from nvfp4.torch._parallel import WHOLE, Share
from nvfp4.torch._recognize import NotReplaceableError
from nvfp4.torch._sites import check_k
from nvfp4.torch._state import State
from nvfp4.torch._unit import as_tensor

NOT_QUANTIZED = "in the checkpoint, the layer is not quantized"
_SINGLE = tuple(f".{name}" for name in (*namings.SEPARATE, *namings.NUMBERED))  # These are never fused.


def _described(shape: Sequence[int], bias: bool) -> str:
    return f"{list(shape)}{' with a bias' if bias else ''}"


class Reader:
    """A checkpoint's layers under the names of a model's modules and parameters."""

    def __init__(self, checkpoint: Checkpoint, model: nn.Module, transforms: Sequence[Any]) -> None:
        self.files = checkpoint._model
        self.origins = find_origins(model, self.files, transforms)
        self._model = model

    def layers(self, parameter: str) -> list[Layer]:
        return [layer for name in self.origins[parameter].projections for layer in self.files.members(name)]

    def _shape(self, projection: str) -> tuple[int, ...]:
        members = self.files.members(projection)
        return members[0].shape if projection in self.files.layers else (len(members), *members[0].shape)

    def _rows(self, name: str, module: nn.Module) -> list[tuple[str, range]]:
        """Returns the stored projection that holds each of a module's, and the rows that are its own."""
        layout = layout_of(module)
        origins = [self.origins[key] for each in layout.shapes if (key := join(name, each)) in self.origins]
        if not origins:
            raise NotReplaceableError("the checkpoint has nothing of its name")
        if any(origin.converter for origin in origins):
            raise NotReplaceableError("transformers rearranges its weights as it loads them")
        found = [(each, range(self._shape(each)[-2])) for origin in origins for each in origin.projections]
        if len(found) > layout.projections:
            raise NotReplaceableError("it joins several stored layers, each with its own scales")
        first, rows = found[0]
        if (len(found), layout.projections) == (2, 3) and not first.endswith(_SINGLE):
            found[:1] = [(first, rows[half]) for half in layout.halves(len(rows))]
        if len(found) < layout.projections:
            raise ValueError(
                f"of the {layout.projections} projections of {name}, the checkpoint has only "
                f"{' and '.join(dict(found))}; download or export it again"
            )
        return found

    def formats(self, name: str, module: nn.Module) -> list[str]:
        """Returns the 4-bit format of each of a module's projections, or raises NotReplaceableError."""
        found = [{layer.format for layer in self.files.members(each)} for each, _ in self._rows(name, module)]
        for format in sorted(set().union(*found) - set(WEIGHT_FORMATS), key=str):
            raise NotReplaceableError(f"it is stored as {format.upper()}" if format else NOT_QUANTIZED)
        if len(found[-1]) > 1 or len(set().union(*found[:-1])) > 1:
            raise NotReplaceableError("its experts, or its gate and up, are stored in different formats")
        return [str(*formats) for formats in found]

    def check(self, name: str, module: nn.Module) -> None:
        """Raises NotReplaceableError unless the module is stored in 4 bits. Only headers are read."""
        try:
            formats, stored = self.formats(name, module), []
            for projection, rows in self._rows(name, module):
                *experts, _, k = self._shape(projection)
                first = self.files.members(projection)[0]
                stored.append(_described((*experts, len(rows), k), first.has(first.convention.bias)))
        except Fault as fault:
            if fault.kind != "unsupported":
                raise
            raise NotReplaceableError(f"in the checkpoint, {fault.detail.partition(';')[0]}") from None
        floats = floats_of(module)
        own = [_described(w.shape, bias is not None) for w, bias in zip(*floats, strict=True)]
        if stored != own:
            raise ValueError(
                f"the checkpoint's {name} is {stored}, but the model calls for {own}; load the matching one"
            )
        for w, format in zip(floats.weights, formats, strict=True):
            check_k(w.shape[-1], format)

    def _quantized(self, projection: str, part: tuple[slice, slice, slice]) -> Any:
        members: list[Any] = self.files.members(projection)
        if projection in self.files.layers:
            return members[0].weight(part)
        return nvfp4.stack([layer.weight(part) for layer in members[part[0]]])

    def state(self, name: str, module: nn.Module, share: Share = Share()) -> State:  # noqa: B008
        """Reads the 4-bit weights of a module that `check` has passed, or one process's share of them."""
        found = self._rows(name, module)
        weights, biases = [], []
        for index, (projection, rows) in enumerate(found):
            last = index == len(found) - 1
            rows = rows if last else rows[share.hidden]
            part = share.experts, slice(rows.start, rows.stop, rows.step), share.hidden if last else WHOLE
            weights.append(self._quantized(projection, part))
            bias = projections.read_bias(self.files, projection) if share.has_down_bias or not last else None
            biases.append(None if bias is None else as_tensor(bias[part[2 - bias.ndim : 2]]))
        names = [projection for projection, _ in found]
        scales = read_input_scales(self.files, [names[0], *names])  # It expects at least two.
        x, hidden = (
            scale[share.experts] if np.ndim(scale) else scale
            for scale in (scales["x_global_scale"], scales["hidden_global_scale"])
        )
        inputs = *[x] * (len(found) - 1), hidden
        return State(tuple(weights), tuple(biases), inputs, scales["global_kind"])

    def _decoded(self, projection: str, dtype: torch.dtype) -> Tensor:
        """Decodes one expert at a time, since float32 copies of a whole stack may not fit."""
        parts = []
        for layer in self.files.members(projection):
            weight = layer.weight()
            values = nvfp4.dequantize(weight) if isinstance(weight, QuantizedTensor) else weight
            parts.append(as_tensor(values).to(dtype))
        return parts[0] if projection in self.files.layers else torch.stack(parts)

    def floats(self, parameter: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns a weight and any bias of it, decoded, by the names that the model has for them."""
        origin = self.origins[parameter]
        parts = [self._decoded(projection, dtype) for projection in origin.projections]
        if origin.converter:
            converter = copy.deepcopy(origin.converter)
            for layer, pattern, values in zip(origin.projections, origin.patterns, parts, strict=True):
                converter.add_tensor(parameter, layer, pattern, values)
            converted = converter.convert(parameter, model=self._model, config=self._model.config)
            return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
        owner = self._model.get_submodule(parameter.rpartition(".")[0])
        layout = layout_of(owner) if stack_names(owner) else Layout({})
        weight = layout.join(parts, -2)
        tensors = {parameter: weight.mT.contiguous() if layout.transposed else weight}
        biases = [projections.read_bias(self.files, projection) for projection in origin.projections]
        if all(bias is not None for bias in biases):
            tensors[bias_name(parameter)] = layout.join([as_tensor(bias).to(dtype) for bias in biases], -1)
        return tensors
