"""Defines `replace_mlps`, which swaps a model's feed-forward blocks for quantized ones."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

import nvfp4
from nvfp4 import Checkpoint, QuantizedTensor
from nvfp4._checkpoints.faults import Fault
from nvfp4.reference.encoders import ENCODERS, recipe_name
from nvfp4.reference.feed_forward import check_activations
from nvfp4.reference.formats import FORMATS, WEIGHT_FORMATS
from nvfp4.reference.tensor import check_choice
from nvfp4.torch._modules import MLP, MoE
from nvfp4.torch._recognize import Floats, NotReplaceableError, floats_of, gating_of, has_projections

_BLOCK_NAMES = ("mlp", "ffn", "feed_forward", "experts", "shared_expert", "shared_experts")


class Report(NamedTuple):
    """A record of the modules that `replace_mlps` replaced, and of why it left the others alone.

    Printing it gives a line for each reason.
    """

    replaced: tuple[str, ...]  # the names of the replaced modules
    left_alone: dict[str, str]  # the reason, for each other module that looks like a feed-forward block

    def __str__(self) -> str:
        lines = [f"replaced {len(self.replaced)} blocks, left {len(self.left_alone)} alone"]
        for reason in dict.fromkeys(self.left_alone.values()):
            names = [name for name, why in self.left_alone.items() if why == reason]
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"  {names[0] or 'the model'}{others}: {reason}")
        return "\n".join(lines)


def _candidates(module: nn.Module, name: str = "") -> list[tuple[str, nn.Module]]:
    """Returns the modules that have a block's projections, or else the innermost with a block's name."""
    if isinstance(module, MLP | MoE):
        return [(name, module)]
    children = [(f"{name}.{key}".lstrip("."), child) for key, child in module._modules.items()]
    inner = [found for path, child in children if child is not None for found in _candidates(child, path)]
    if has_projections(module) or (not inner and name.rpartition(".")[2] in _BLOCK_NAMES):
        return [(name, module), *inner]
    return inner


def _check_sizes(weights: list[Any], formats: list[str]) -> None:
    for w, format in zip(weights, formats, strict=True):
        if w.shape[-1] % FORMATS[format].k_unit:
            raise NotReplaceableError(f"K={w.shape[-1]} is not a multiple of {FORMATS[format].k_unit}")


def _quantize_matrices(weights: list[Tensor], format: str, recipe: str) -> list[QuantizedTensor]:
    """Quantizes gate, up and down.

    Gate and up share a global scale, as they do in exporters' checkpoints, since some servers read only one.
    """
    amax = None
    if ENCODERS[recipe].global_scale is not None:
        amax = max(float(w.abs().max().nan_to_num(0, 0)) for w in weights[:2])
    return [
        nvfp4.quantize(w, format, recipe=recipe, amax=shared, check_finite=True)
        for w, shared in zip(weights, (amax, amax, None), strict=True)
    ]


def _from_floats(floats: Floats, format: str, recipe: str) -> tuple[list[QuantizedTensor], dict[str, Any]]:
    weights = [w.detach() for w in floats.weights]
    if any(w.is_meta for w in weights):
        raise NotReplaceableError("its weights are offloaded, or on the meta device")
    _check_sizes(weights, [format] * 3)
    if weights[0].ndim == 2:
        parts = _quantize_matrices(weights, format, recipe)
    else:
        experts = [_quantize_matrices(list(three), format, recipe) for three in zip(*weights, strict=True)]
        parts = [nvfp4.stack(column) for column in zip(*experts, strict=True)]
    return parts, {"bias": floats.biases[:2], "down_bias": floats.biases[2]}


def _from_checkpoint(
    checkpoint: Checkpoint, name: str, floats: Floats
) -> tuple[list[QuantizedTensor], dict[str, Any]]:
    try:
        block = checkpoint.block(name)
    except KeyError:
        raise NotReplaceableError("the checkpoint has no block of its name") from None
    except Fault as fault:
        if fault.kind != "unsupported":
            raise
        raise NotReplaceableError(f"in the checkpoint, {fault.detail.partition(';')[0]}") from None
    parts, biases = [block.gate, block.up, block.down], [*(block.bias or (None, None)), block.down_bias]
    stored, own = (
        [f"{list(w.shape)}{'' if b is None else ' with a bias'}" for w, b in zip(*three, strict=True)]
        for three in ((parts, biases), floats)
    )
    if stored != own:
        raise ValueError(f"the checkpoint's block is {stored} and the model's {own}; load the matching one")
    _check_sizes(parts, [q.format for q in parts])
    options = ("bias", "down_bias", "x_global_scale", "hidden_global_scale", "global_kind")
    return parts, {option: getattr(block, option) for option in options}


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
    """Puts an `MLP` in place of each SwiGLU block of a model, and a `MoE` in place of each set of experts.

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
    if checkpoint is None:
        format = "nvfp4" if format is None else format
        check_choice("format", format, WEIGHT_FORMATS)
        check_activations(None, (format, format), activation_format)
        recipe = recipe_name(recipe, format)
    elif format is not None or recipe is not None:
        raise ValueError("a checkpoint's weights are quantized already; leave out format and recipe")
    elif not isinstance(checkpoint, Checkpoint):
        checkpoint = nvfp4.open_checkpoint(checkpoint)
    patterns = [skip] if isinstance(skip, str) else list(skip)

    def build(name: str, module: nn.Module) -> nn.Module:
        gating = gating_of(module)
        floats = floats_of(module)
        if checkpoint is None:
            assert format is not None and recipe is not None
            parts, options = _from_floats(floats, format, recipe)
        else:
            parts, options = _from_checkpoint(checkpoint, name, floats)
        like = floats.weights[0]
        place = device if device is not None else "cpu" if like.is_meta else like.device
        kind: Any = MoE if like.ndim == 3 else MLP
        new = kind(*parts, **options, **gating, activation_format=activation_format, device=place)
        return new.train(module.training)

    built: dict[nn.Module, nn.Module] = {}  # A module that has two names stays shared.
    replaced = {}
    left_alone = {}
    for name, module in _candidates(model):
        try:
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                raise NotReplaceableError("it is in skip")
            if isinstance(module, MLP | MoE):
                raise NotReplaceableError("it is replaced already")
            if module is model:
                raise NotReplaceableError("it has no parent to be replaced in; wrap it in a Sequential")
            replaced[name] = built[module] = built.get(module) or build(name, module)
        except NotReplaceableError as reason:
            left_alone[name] = str(reason)
        except Exception as error:
            error.add_note(f"This was in {name}. The model has not been changed.")
            raise
    for name, new in replaced.items():
        parent, _, key = name.rpartition(".")
        setattr(model.get_submodule(parent), key, new)
    return Report(tuple(replaced), left_alone)
