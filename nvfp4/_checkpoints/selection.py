"""Chooses which layers a conversion quantizes, and which of them share a global scale."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from nvfp4._checkpoints import namings, roles
from nvfp4._checkpoints.files import FLOATS
from nvfp4._checkpoints.layers import FOUR_BIT, Layer
from nvfp4._checkpoints.model import Model
from nvfp4._checkpoints.pieces import usual_name
from nvfp4.reference.formats import BLOCK

# These families keep their matrices as [K, N], in Conv1D modules and not in linear layers.
_CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")


class Selection(NamedTuple):
    """The division of a model's matrices into those that are quantized and those that are not.

    Attributes:
        groups: the layers to quantize; those of a group share a global scale.
        kept: the names of the matrices that stay as floats.
        forced: the reason for each name in `kept` that was selected, but cannot be quantized.
    """

    groups: list[list[Layer]]
    kept: list[str]
    forced: dict[str, str]


def _matches(model: Model, layer: Layer, pattern: str) -> bool:
    names = {layer.name, usual_name(layer, model.model_type)}
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in names)


def _is_matrix(layer: Layer) -> bool:
    """Returns whether a layer is a float or FP8 matrix, or a stack of them."""
    entry = layer.entry(layer.convention.weight)
    if layer.convention.stacked:
        axes = [3]
    else:  # Any other weight that has three axes is a convolution.
        axes = [2, 3] if layer.name.endswith(("_proj", *namings.GRANITE)) else [2]
    return bool(layer.format or entry.dtype in FLOATS) and len(entry.shape) in axes and all(entry.shape)


def _obstacle(model: Model, layer: Layer) -> str | None:
    known = layer.convention.stacked or usual_name(layer, model.model_type) != layer.name
    if len(layer.shape) == 3 and not known:
        return "it has three axes, and is not a known stack of experts"
    return f"its K is not a multiple of {BLOCK}" if layer.shape[-1] % BLOCK else None


def _check_source(model: Model) -> None:
    for layer in model.layers.values():
        if layer.format in FOUR_BIT:
            raise ValueError(
                f"{model.label} is quantized already, as {layer.name} is {layer.format.upper()}; "
                "convert the float or FP8 model that it came from"
            )
        if layer.format is None and layer.entry(layer.convention.weight).dtype.startswith(("F8", "F4")):
            layer.floats()  # It raises the fault of a weight that has no scales.
    if (family := model.model_type) in _CONV1D_FAMILIES:
        raise ValueError(f"{model.label} is a {family} model, which has Conv1D in place of linear layers")


def _wanted(model: Model, linear: list[Layer], include: Sequence[str]) -> list[Layer]:
    """Returns the layers that `include` asks for.

    A pattern takes in towers and MTP layers only if it matches nothing else, so '*.mlp' leaves them out.
    """
    sides = {layer.name for layer in linear if roles.side_module(layer.name, model.config)}
    wanted: set[str] = set()
    for pattern in include or ["*"]:
        matched = {layer.name for layer in linear if _matches(model, layer, pattern)}
        wanted |= matched - sides or matched
    return [layer for layer in linear if layer.name in wanted]


def select(model: Model, include: Sequence[str], exclude: Sequence[str]) -> Selection:
    _check_source(model)
    matrices = [layer for layer in model.layers.values() if _is_matrix(layer)]
    linear = [layer for layer in matrices if roles.is_linear(layer.name)]
    if not linear:
        raise ValueError(
            f"{model.label} has no linear layers to quantize; name a transformer's float weights"
        )
    for patterns, among in ((include, linear), (exclude, matrices)):
        for pattern in patterns:
            if not any(_matches(model, layer, pattern) for layer in among):
                raise ValueError(
                    f"{pattern!r} matches no layer that can be quantized; "
                    f"patterns are for whole names such as {linear[0].name}, so try '*.mlp'"
                )
    groups: dict[tuple[str, str], list[Layer]] = {}
    forced = {}
    for layer in _wanted(model, linear, include):
        if any(_matches(model, layer, pattern) for pattern in exclude):
            continue
        if obstacle := _obstacle(model, layer):
            forced[layer.name] = obstacle
        else:
            groups.setdefault(roles.fused_group(layer.name, model.layers), []).append(layer)
    if not groups:
        reason = "{} is left, but {}".format(*min(forced.items())) if forced else "the patterns leave none"
        raise ValueError(f"there are no layers to quantize in {model.label}: {reason}")
    chosen = {layer.name for group in groups.values() for layer in group}
    return Selection(list(groups.values()), [m.name for m in matrices if m.name not in chosen], forced)
