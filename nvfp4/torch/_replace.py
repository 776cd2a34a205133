"""Defines `quantize_model` and `replace_mlps`, which give a model in memory 4-bit weights."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

import nvfp4
from nvfp4 import Checkpoint, QuantizedTensor
from nvfp4._checkpoints.calibration import Inputs, fallback_warning, input_scale, shortfalls
from nvfp4._checkpoints.model import join
from nvfp4._checkpoints.roles import fused_group, stays_float, tower_of
from nvfp4.reference.encoders import ENCODERS, recipe_name
from nvfp4.reference.feed_forward import check_activations
from nvfp4.reference.formats import WEIGHT_FORMATS
from nvfp4.reference.quantization import check_method
from nvfp4.reference.tensor import check_choice
from nvfp4.torch._calibrate import Seen, calibrate
from nvfp4.torch._layout import floats_of
from nvfp4.torch._methods import is_transformers_model, override_methods
from nvfp4.torch._reader import Reader
from nvfp4.torch._recognize import NotReplaceableError
from nvfp4.torch._sites import (
    SKIPPED,
    Arithmetic,
    Report,
    Site,
    build_all,
    by_reason,
    check_k,
    find_sites,
    install,
)
from nvfp4.torch._state import State
from nvfp4.torch._unit import PackedModule

_BY_CUSTOM = "exporters leave heads, routers, towers and projectors in floats"


class _Quantizing:
    """Quantizes the weights of float modules."""

    def __init__(
        self, format: str, recipe: str | None, arithmetic: Arithmetic, method: str = "nearest"
    ) -> None:
        check_choice("format", format, WEIGHT_FORMATS)
        check_method(method, format)
        check_activations(None, (format, format), arithmetic.activation_format, compute=arithmetic.compute)
        self.format, self.recipe = format, recipe_name(recipe, format)
        self.method = method
        self.seen: dict[str, Seen] = {}  # Calibration puts each site's inputs here, before it is quantized.
        # Each linear layer shares its global scale with these weights.
        self.groups: dict[str, list[Tensor]] = {}

    def check(self, name: str, module: nn.Module) -> None:
        weights = floats_of(module).weights
        if any(w.is_meta for w in weights):
            raise NotReplaceableError("its weights are offloaded, or on the meta device")
        for w in weights:
            check_k(w.shape[-1], self.format)

    def _quantize(self, w: Tensor, group: list[Tensor], inputs: Inputs) -> QuantizedTensor:
        amax = None
        if len(group) > 1 and ENCODERS[self.recipe].global_scale is not None:
            amax = max(float(each.detach().abs().max().nan_to_num(0, 0)) for each in group)
        options = inputs.options(self.method)
        return nvfp4.quantize(
            w.detach(), self.format, recipe=self.recipe, amax=amax, check_finite=True, **options
        )

    def _matrices(self, name: str, weights: list[Tensor], expert: int = 0) -> list[QuantizedTensor]:
        """Gives gate and up one global scale, as exporters do, since some servers read only one."""
        *first, last = weights
        inputs = [each[expert] for each in self.seen.get(name, ())] or [Inputs()]
        parts = [self._quantize(w, first, inputs[0]) for w in first]
        return [*parts, self._quantize(last, self.groups.get(name, []), inputs[-1])]

    def state(self, name: str, module: nn.Module) -> State:
        weights, biases = floats_of(module)
        if weights[0].ndim == 2:
            parts = self._matrices(name, weights)
        else:
            experts = [
                self._matrices(name, list(each), e) for e, each in enumerate(zip(*weights, strict=True))
            ]
            parts = [nvfp4.stack(column) for column in zip(*experts, strict=True)]
        if name not in self.seen:
            return State(tuple(parts), tuple(biases), (None,) * len(parts), "multiply")
        found = [np.array([input_scale([one], self.recipe) for one in each]) for each in self.seen[name]]
        scales = [each if weights[0].ndim == 3 else each[0] for each in found]
        input_scales = *[scales[0]] * (len(parts) - 1), scales[-1]
        return State(tuple(parts), tuple(biases), input_scales, ENCODERS[self.recipe].global_kind)


def _build_calibrated(
    model: nn.Module,
    sites: dict[str, Site],
    source: _Quantizing,
    calibration: Iterable[Any],
    arithmetic: Arithmetic,
    device: Any,
) -> dict[str, PackedModule]:
    """Builds each layer's modules as soon as its inputs are known, and warns of those that saw too few."""
    first_names = {site.module: name for name, site in reversed(sites.items())}
    unique = {name: site for name, site in sites.items() if first_names[site.module] == name}
    built: dict[str, PackedModule] = {}
    short: list[str] = []
    for seen in calibrate(model, unique, calibration, source.method == "hessian", device):
        source.seen = seen
        built |= build_all({name: sites[name] for name in seen}, source.state, arithmetic, device)
        short += dict.fromkeys(
            found for name in seen for each in seen[name] for found in shortfalls(name, each)
        )
        seen.clear()
    if short:
        warnings.warn(fallback_warning(short, source.method), stacklevel=3)
    return {name: built[first_names[site.module]] for name, site in sites.items()}


def _replace(model: nn.Module, built: dict[str, PackedModule]) -> tuple[str, ...]:
    install(model, built)
    override_methods(model)
    return tuple(built)


def _stored_names(model: nn.Module) -> dict[str, str | None]:
    """Returns each linear layer's name in a checkpoint, or None if it is not stored as a layer of its own."""
    shapes = {
        n: m.weight.shape for n, m in model.named_modules(remove_duplicate=False) if type(m) is nn.Linear
    }
    if not is_transformers_model(model):
        return {name: name for name in shapes}
    from nvfp4.torch._save import Namer

    namer = Namer(model)
    found = {name: namer.layers(join(name, "weight"), shape) for name, shape in shapes.items()}
    return {name: layers[0] if layers else None for name, layers in found.items()}


def _has_matrices(module: nn.Module) -> bool:
    """Returns whether a module holds matrices, apart from those of layers that are reported by themselves."""
    parts = (part for part in module.modules() if part is module or not isinstance(part, nn.Linear))
    return any(parameter.ndim > 1 for part in parts for parameter in part.parameters(recurse=False))


def quantize_model(
    model: nn.Module,
    *,
    format: str = "nvfp4",
    recipe: str | None = None,
    method: str = "nearest",
    calibration: Iterable[Any] | None = None,
    compute: str | None = None,
    activation_format: str | None = None,
    skip: str | Iterable[str] = (),
    device: Any = None,
) -> Report:
    """Quantizes a float model in place: its blocks become `MLP` and `MoE`, and its other layers `Linear`.

    It leaves the layers in floats that `nvfp4 convert` does, and warns of any others. The default recipe for
    NVFP4 is "compressed_tensors", as it is there. The other arguments are those of `replace_mlps`.

    Args:
        method: "nearest", "search" or "hessian", as in `nvfp4.quantize`. The last needs `calibration`.
        calibration: batches of token ids [batch, tokens], or dicts of the model's arguments. The float model
            runs on them, one layer at a time on `device`, and every new module gets its input scales.
        compute: "fp8" for Hopper's FP8 tensor cores, as in `nvfp4.pack`.
    """
    if calibration is None and method == "hessian":
        raise ValueError(
            "method='hessian' needs the layers' inputs; pass calibration=batches, or use 'search'"
        )
    if calibration is not None and format != "nvfp4":
        raise ValueError(f"calibration is for NVFP4, but format={format!r}; leave one of them out")
    default = "compressed_tensors" if format == "nvfp4" else None
    arithmetic = Arithmetic(activation_format, compute)
    source = _Quantizing(format, recipe or default, arithmetic, method)
    stored = _stored_names(model) if isinstance(model, nn.Module) else {}

    def by_custom(name: str, module: nn.Module) -> bool:
        if tower_of(name) or not isinstance(module, nn.Linear):
            return tower_of(name) is not None
        # Exporters take only the numbered layers of a transformer, but another model need have no numbers.
        return stays_float(stored.get(name) or name if is_transformers_model(model) else f"0.{name}")

    def check(name: str, module: nn.Module) -> None:
        if stored.get(name, name) is None:
            raise NotReplaceableError("transformers rearranges its weights as it saves them")
        if by_custom(name, module):
            raise NotReplaceableError(_BY_CUSTOM)
        source.check(name, module)

    sites, left_alone = find_sites(model, check, skip, linears=True)
    linears = {str(stored[name]): name for name in sites if name in stored}
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for layer, name in linears.items():
        source.groups[name] = groups[fused_group(layer, linears)]
        source.groups[name].append(sites[name].module.weight)
    if calibration is None:
        built = build_all(sites, source.state, arithmetic, device)
    else:
        built = _build_calibrated(model, sites, source, calibration, arithmetic, device)
    report = Report(_replace(model, built), left_alone)
    floats = {
        name: why
        for name, why in left_alone.items()
        if why != SKIPPED and not by_custom(name, module := model.get_submodule(name))
        if _has_matrices(module)
    }
    if floats:
        warnings.warn(
            "\n".join([f"{len(floats)} modules were left in floats:", *by_reason(floats)]), stacklevel=2
        )
    return report


def replace_mlps(
    model: nn.Module,
    *,
    checkpoint: Any = None,
    format: str | None = None,
    recipe: str | None = None,
    activation_format: str | None = None,
    skip: str | Iterable[str] = (),
    device: Any = None,
) -> Report:
    """Replaces each feed-forward block of a model with an `MLP`, and each set of experts with a `MoE`.

    All are built before any is put in, so after an error the model is as it was.

    Args:
        model: a transformers model, or any other with the same names for its projections.
        checkpoint: a path, or the result of `open_checkpoint`, to take the blocks from by module name.
            Otherwise the model's own weights are quantized.
        format: the format to quantize the weights to; "nvfp4" by default.
        recipe: the recipe to quantize the weights with.
        activation_format: None for 16-bit activations, or "nvfp4" for W4A4, or any other that `mlp` takes.
            A checkpoint's input scales are used if it has them.
        skip: patterns of module names to leave alone, such as "model.layers.0.*".
        device: the device of the new modules. By default each is where the old one was, or on the CPU if
            that was on the meta device.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    arithmetic = Arithmetic(activation_format)
    source: _Quantizing | Reader
    if checkpoint is None:
        source = _Quantizing("nvfp4" if format is None else format, recipe, arithmetic)
    elif format is not None or recipe is not None:
        raise ValueError("a checkpoint's weights are quantized already; leave out format and recipe")
    else:
        transforms = []
        if is_transformers_model(model):
            from transformers.conversion_mapping import get_model_conversion_mapping

            transforms = get_model_conversion_mapping(model)
        opened = checkpoint if isinstance(checkpoint, Checkpoint) else nvfp4.open_checkpoint(checkpoint)
        source = Reader(opened, model, transforms)
    sites, left_alone = find_sites(model, source.check, skip, linears=False)
    return Report(_replace(model, build_all(sites, source.state, arithmetic, device)), left_alone)
