"""Watches peft wrap 4-bit layers. It knows other libraries' by their classes, and has no hook for ours.

torch reports each module as it is given a parent, which is when a wrapper is made or put in place.
"""

import weakref
from typing import Any

import torch
from torch import nn

from nvfp4.torch._linear import FrozenLinear
from nvfp4.torch._modules import MoE
from nvfp4.torch._unit import PackedModule

# This has the names of the adapters that have been checked, for each of peft's tuners.
_tuners: weakref.WeakKeyDictionary[nn.Module, tuple[str, ...]] = weakref.WeakKeyDictionary()


class AdapterError(RuntimeError, ValueError):
    """Is a RuntimeError to those who call peft, and a ValueError to those who call `from_pretrained`."""


class _OutsideAutocast:
    """Is true unless autocast is on where a layer runs."""

    def __init__(self, layer: FrozenLinear) -> None:
        self._layer = layer

    def __bool__(self) -> bool:
        return not torch.is_autocast_enabled(self._layer._packed.device.type)


def _spare_the_cast(wrapper: Any) -> None:
    """Has LoRA treat the layer as it does bitsandbytes'.

    Otherwise it copies x to float32, and autocast rounds that back and keeps the copy for the backward pass.
    """
    layer = getattr(wrapper, "base_layer", None)
    casts = hasattr(wrapper, "lora_A") and getattr(wrapper, "cast_input_dtype_enabled", False) is True
    if casts and isinstance(layer, FrozenLinear):
        wrapper.cast_input_dtype_enabled = _OutsideAutocast(layer)


def _refuse_to_train(module: nn.Module) -> None:
    if any(isinstance(each, PackedModule | FrozenLinear) for each in module.modules()):
        raise RuntimeError(
            f"modules_to_save names a {type(module).__name__} with 4-bit weights, which cannot be trained; "
            "leave it in floats with skip="
        )


def _refuse_experts(tuner: Any) -> None:
    configs = tuner.peft_config.values()
    targets = {target for each in configs for target in getattr(each, "target_parameters", None) or ()}
    for path, module in tuner.named_modules():
        for name in module._layout.shapes if isinstance(module, MoE) and module._layout else ():
            if any(f".{path}.{name}".endswith(f".{target}") for target in targets):
                raise AdapterError(
                    f"the adapter targets {name} of 4-bit experts, which take no adapter; "
                    "target only attention's layers, or leave the experts in floats with skip="
                )


def _check_new_adapters(parent: nn.Module) -> None:
    """Checks a tuner's new adapters as it starts to change its model, which is once it has their configs."""
    for tuner, checked in list(_tuners.items()):
        names = tuple(getattr(tuner, "peft_config", ()))
        if names != checked and any(module is parent for module in tuner.modules()):
            _refuse_experts(tuner)
            _tuners[tuner] = names


def _is_pefts(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def on_registration(parent: nn.Module, name: str, child: Any) -> None:
    if name == "original_module" and _is_pefts(parent) and child is not None:
        _refuse_to_train(child)
    elif name == "model" and _is_pefts(parent) and hasattr(type(parent), "inject_adapter"):
        _tuners[parent] = ()
    elif _is_pefts(child):
        _spare_the_cast(child)
        _check_new_adapters(parent)
    elif type(parent) is nn.ModuleDict:  # A wrapper keeps its further adapters in these.
        _check_new_adapters(parent)


nn.modules.module.register_module_module_registration_hook(on_registration)
