"""Defines `warm_up`, which compiles the kernels of a model's 4-bit modules ahead of time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import nvfp4
from nvfp4._api.warm_up import Scene, positive, prepare, x_types
from nvfp4.torch._linear import Linear, project
from nvfp4.torch._modules import MLP, MoE, PreroutedMoE
from nvfp4.torch._projections import is_adapted

_USUAL_TOP_K = 8


def _top_k(model: Any) -> int:
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    stated = getattr(text, "num_experts_per_tok", None)
    return stated if isinstance(stated, int) else _USUAL_TOP_K


def _scenes(module: Linear | MLP | MoE, dtype: str, max_tokens: int, top_k: int) -> Iterator[Scene]:
    weights = tuple(unit.weights for unit in module._packed.units)
    scene = partial(Scene, dtype=dtype, activation_format=module.activation_format, split_k=module.split_k)
    if isinstance(module, MoE):
        choices = module.num_experts if isinstance(module, PreroutedMoE) else top_k
        yield scene(weights, partial(module._call, nvfp4), rows=max_tokens * choices, takes="routing")
    elif isinstance(module, MLP) and not any(map(is_adapted, module.children())):
        yield scene(weights, partial(module._call, nvfp4), rows=max_tokens)
    else:
        for unit, w in enumerate(weights):
            yield scene((w,), partial(project, module, unit, functions=nvfp4), rows=max_tokens)


def warm_up(model: nn.Module, *, max_tokens: int = 8192, tune: bool = False, dtype: Any = None) -> None:
    """Does what `nvfp4.warm_up` does, for the forward pass of every 4-bit module that is on a GPU.

    Args:
        model: a model, or one `Linear`, `MLP` or `MoE`.
        max_tokens: the most tokens in one forward pass, over its whole batch.
        tune: whether to time the likely tiles and splits on this card as well.
        dtype: the dtype of the modules' inputs, or a list of them. The default is that of the model's first
            float parameter, or else bfloat16.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a module, or call nvfp4.warm_up on weights")
    modules = [module for module in model.modules() if isinstance(module, Linear | MLP | MoE)]
    if not modules:
        raise ValueError(f"this {type(model).__name__} has no 4-bit modules; call quantize_model first")
    floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    dtypes = x_types(next(floats, torch.bfloat16) if dtype is None else dtype)
    sizes = positive(max_tokens, "max_tokens"), _top_k(model)
    prepare([scene for module in modules for name in dtypes for scene in _scenes(module, name, *sizes)], tune)
