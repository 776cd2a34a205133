"""Saves a transformers model that has packed modules as a standard checkpoint."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.modeling_utils import PreTrainedModel, remove_tied_weights_from_state_dict

from nvfp4._checkpoints import conventions, exports, loaders, namings
from nvfp4._checkpoints.conventions import Convention
from nvfp4._checkpoints.ignore import ignore_list
from nvfp4._checkpoints.model import join
from nvfp4._checkpoints.sources import MODELOPT_CONFIG
from nvfp4._checkpoints.writer import write_json
from nvfp4.reference.formats import FORMATS
from nvfp4.torch import _stored
from nvfp4.torch._layout import Layout
from nvfp4.torch._origins import keeps_rows
from nvfp4.torch._state import State, fuse, layers_of, merge
from nvfp4.torch._unit import PackedModule, as_tensor


class Namer:
    """Gives the names under which transformers saves a model's float weights."""

    def __init__(self, model: Any) -> None:
        self._model = copy.copy(model)
        transforms = getattr(model, "_weight_conversions", None)
        if transforms is None:
            transforms = get_model_conversion_mapping(model, add_legacy=False)
            transforms = [each for each in transforms if not isinstance(each, PrefixChange)]
        self._model._weight_conversions = transforms
        self._converters = [each.reverse_transform() for each in transforms if hasattr(each, "operations")]

    def layers(self, parameter: str, shape: Sequence[int]) -> list[str]:
        """Returns the stored layers of a weight: gate's before up's, and experts in order.

        The list is empty if the weight is stored in a way that 4-bit bytes cannot follow.
        """
        for converter in self._converters:
            if converter.rename_source_key(parameter)[1]:
                if not keeps_rows(converter.reverse_transform(), len(shape)):
                    return []
                break
        weight = torch.empty(shape, device="meta")
        self._model.get_parameter = lambda _: weight  # A conversion may ask for it, and it has been replaced.
        return [
            key.removesuffix(".weight") for key in revert_weight_conversion(self._model, {parameter: weight})
        ]


class _Layer(NamedTuple):
    """One quantized layer of the checkpoint. A convention of None stands for one that no exporter has."""

    name: str
    convention: Convention | None
    format: str
    tensors: dict[str, Tensor]  # by the suffix that follows the name


def _convention(state: State) -> Convention | None:
    q = state.weights[0]
    if q.format == "nvfp4":
        return conventions.MODELOPT if q.global_kind == "multiply" else conventions.COMPRESSED_TENSORS
    return {"mxfp4": conventions.COMPRESSED_TENSORS, "nf4": conventions.BITSANDBYTES}.get(q.format)


def _matrices(state: State, names: list[str]) -> Iterator[_Layer]:
    """Yields a layer for each expert of one projection."""
    for name, (_, tensors) in zip(names, layers_of(state), strict=True):
        suffixed = {f".{key}": tensor for key, tensor in tensors.items()}
        yield _Layer(name, _convention(state), state.weights[0].format, suffixed)


def _stack(state: State, name: str, own: Convention) -> _Layer:
    """Returns all the experts of one projection as one layer, in ModelOpt's or gpt-oss's convention."""
    (q,), (bias,), (input_scale,), _ = state
    if own == conventions.GPT_OSS:
        block_bytes = FORMATS[q.format].block // 2
        found = {own.weight: q.codes.unflatten(-1, (-1, block_bytes)), own.scales: q.scales}
    else:
        found = {own.weight: q.codes.mT, own.scales: q.scales.mT.view(torch.float8_e4m3fn)}
        for suffix, scale in (own.weight_global, q.global_scale), (own.input_global, input_scale):
            if scale is not None:
                found[suffix] = as_tensor(
                    np.ravel(scale)[0] if len(np.unique(scale)) == 1 else scale
                ).squeeze()
    found[own.bias] = bias
    return _Layer(
        name, own, q.format, {str(key): t.contiguous() for key, t in found.items() if t is not None}
    )


def _stack_convention(state: State, layout: Layout, only_experts: bool) -> Convention | None:
    """Returns the convention that stores these experts whole, if their exporter has one."""
    if layout.transposed and _convention(state) == conventions.MODELOPT:
        return conventions.MODELOPT_STACK
    gpt_oss = layout.interleaved and state.weights[0].format == "mxfp4"
    return conventions.GPT_OSS if gpt_oss and only_experts else None


def _layers(
    name: str, state: State, layout: Layout | None, namer: Namer, only_experts: bool
) -> Iterator[_Layer]:
    """Yields a module's layers, under the names and in the form that the float module is published in."""
    parts = [State((q,), (b,), (scale,), state.input_kind) for q, b, scale in zip(*state[:3], strict=True)]
    experts = state.experts or 1
    if layout is not None:
        stored = [namer.layers(join(name, key), shape) for key, shape in layout.shapes.items()]
        names = [layer for layers in stored for layer in layers]
        if len(names) == len(parts) * experts:
            for index, part in enumerate(parts):
                yield from _matrices(part, names[index * experts :][:experts])
            return
        whole = _stack_convention(state, layout, only_experts) if layout.stacked else None
        if (
            layout.fused
            and len(names) == 2
            and (whole or not layout.stacked)
            and (pair := fuse(state, layout))
        ):
            for layer, part in zip(names, (pair, parts[-1]), strict=True):
                yield from [_stack(part, layer, whole)] if whole else _matrices(part, [layer])
            return
    # Exporters store any other stack as ordinary layers for each expert.
    lasts = namings.SEPARATE[-len(parts) :] if len(parts) > 1 else [""]
    for last, part in zip(lasts, parts, strict=True):
        key = join(name, f"{'0.' if state.experts else ''}{last}").removesuffix(".")
        (first,) = namer.layers(f"{key}.weight", part.weights[0].shape[-2:]) or [key]
        start, _, end = first.rpartition(".0.")
        yield from _matrices(
            part, [f"{start}.{e}.{end}" for e in range(experts)] if state.experts else [first]
        )


def _settings(
    model: Any, layers: list[_Layer], kept: list[str]
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Returns the quantization_config and any hf_quant_config.json. It warns of loaders that misread."""
    modelopt = {conventions.MODELOPT_STACK: conventions.MODELOPT, None: None}
    kinds = {
        (
            modelopt.get(layer.convention, layer.convention),
            layer.format,
            _stored.has_input_scale(layer.tensors),
        )
        for layer in layers
    }
    convention, format, calibrated = kinds.pop()
    if kinds or convention is None:
        warnings.warn(
            "no quantization_config describes plain FP4, or a mixture of formats or conventions, so none is "
            "written; other loaders than nvfp4's may fill this model's layers with random numbers",
            stacklevel=4,
        )
        return None
    quantized, config = [layer.name for layer in layers], model.config.to_dict()
    misreadings = loaders.misreadings(convention, quantized, kept, model.config.model_type)
    for message in misreadings if format == "nvfp4" else ():
        warnings.warn(message, stacklevel=4)
    ignore = ignore_list(convention, kept, quantized, config)
    side = exports.modelopt_config(ignore, calibrated) if convention == conventions.MODELOPT else {}
    return exports.quantization_config(convention, ignore, format, calibrated), side


def save_pretrained(model: Any, *arguments: Any, **options: Any) -> None:
    """Runs transformers' `save_pretrained` with the tensors and the config of a quantized checkpoint."""
    save = type(model).save_pretrained
    call = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *arguments, **options)
    modules = {n: m for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, PackedModule)}
    if any(getattr(module, "_share", None) for module in modules.values()):
        raise ValueError("each process holds only a part of this model; load it without parallel to save it")
    # With an adapter transformers saves only that, and another quantizer writes its own config.
    if not modules or getattr(model, "_hf_peft_config_loaded", False) or hasattr(model, "hf_quantizer"):
        return save(*call.args, **call.kwargs)

    given = call.arguments.get("state_dict")
    floats = {}
    own: dict[str, dict[str, Tensor]] = {name: {} for name in modules}
    for key, tensor in (model.state_dict() if given is None else given).items():
        parents = (key[:end] for end, char in enumerate(key) if char == ".")
        if (owner := next((name for name in parents if name in modules), None)) is None:
            floats[key] = tensor
        elif given is not None:
            own[owner][key.removeprefix(f"{owner}.")] = tensor

    plain = copy.copy(model)
    plain.config = copy.deepcopy(model.config)
    if not call.arguments.get("save_original_format", True):
        plain._weight_conversions = []
    namer = Namer(plain)
    only_experts = all(module._packed.first.experts for module in modules.values())
    layers: list[_Layer] = []
    for name, module in modules.items():
        state = merge(module._packed.state(), own[name]).state if own[name] else module._packed.state()
        layers += _layers(name, state, module._layout, namer, only_experts)
    tensors = revert_weight_conversion(plain, remove_tied_weights_from_state_dict(floats, model))
    kept = [
        name
        for name, own in conventions.find_layers(tensors).items()
        if tensors[name + own.weight].ndim == (3 if own.stacked else 2)
    ]
    settings, side = _settings(model, layers, kept) or (None, {})
    if settings:
        plain.config.quantization_config = settings

    tensors |= {layer.name + suffix: t for layer in layers for suffix, t in layer.tensors.items()}
    call.arguments |= {"self": plain, "state_dict": tensors, "save_original_format": False}
    # ModelOpt has a second config file, and one from an earlier save would mislead.
    if call.arguments.get("is_main_process", True):
        folder = Path(call.arguments["save_directory"])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MODELOPT_CONFIG).unlink(missing_ok=True)
        if side:
            write_json(folder / MODELOPT_CONFIG, side)
    return save(*call.args, **call.kwargs)
