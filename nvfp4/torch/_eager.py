"""Lets a module go around its custom op, whose dispatch takes several times as long as the call itself."""

from typing import Any

import torch
from torch import Tensor

import nvfp4
from nvfp4.torch import _functions


def functions_for(device: torch.device, *inputs: Any) -> Any:
    """Returns the library's own functions if nothing in torch needs to see the call, and else the ops."""
    if torch.compiler.is_compiling():
        return _functions
    for each in inputs:
        if type(each) is not Tensor or (each.requires_grad and torch.is_grad_enabled()):
            return _functions
    state = torch._C
    watched = (
        state._len_torch_dispatch_stack() or state._are_functorch_transforms_active() or state._is_tracing()
    )
    # The op refuses x on another device, where the function would copy it.
    return _functions if watched or inputs[0].device != device else nvfp4
