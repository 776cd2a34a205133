"""Corrects the methods of a transformers model that would overlook packed weights."""

from functools import partial
from typing import Any

from torch import nn

from nvfp4.torch._unit import Packed, PackedModule


def _packed(model: nn.Module) -> set[Packed]:
    return {module._packed for module in model.modules() if isinstance(module, PackedModule)}


def _num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    frozen = 0 if only_trainable else sum(packed.count for packed in _packed(model))
    return type(model).num_parameters(model, only_trainable, exclude_embeddings) + frozen


def _get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    return type(model).get_memory_footprint(model, return_buffers) + sum(p.nbytes for p in _packed(model))


def _save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
    from nvfp4.torch._save import save_pretrained  # It imports transformers.

    return save_pretrained(model, *arguments, **options)


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_memory_footprint")


def override_methods(model: nn.Module) -> None:
    """Makes each transformers model within `model` count and save its packed weights.

    transformers has no hook for the counts, and its hook for saving ignores the caller's arguments.
    """
    for part in model.modules():
        if is_transformers_model(part) and _packed(part):
            part.num_parameters = partial(_num_parameters, part)
            part.get_memory_footprint = partial(_get_memory_footprint, part)
            part.save_pretrained = partial(_save_pretrained, part)
