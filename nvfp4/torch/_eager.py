"""Lets a module go around its custom op, whose dispatch takes several times as long as the call itself."""

from typing import Any

import torch
from torch import Tensor

import nvfp4
from nvfp4.torch import _functions
from nvfp4.torch._unit import Packed


def is_plain(packed: Packed, inputs: tuple[Any, ...], allows_grad: bool = False) -> bool:
    """Says whether nothing in torch needs to see a call, or with `allows_grad` nothing but autograd."""
    if torch.compiler.is_compiling():
        return False
    for each in inputs:
        if type(each) is not Tensor or (each.requires_grad and not allows_grad and torch.is_grad_enabled()):
            return False
    state = torch._C
    watched = (
        state._len_torch_dispatch_stack() or state._are_functorch_transforms_active() or state._is_tracing()
    )
    # The op refuses x on another device, where the function would copy it.
    return not watched and inputs[0].device == packed.device


def functions_for(packed: Packed, *inputs: Any) -> Any:
    """Returns the library's own functions for a plain call, and else the ops."""
    return nvfp4 if is_plain(packed, inputs) else _functions
