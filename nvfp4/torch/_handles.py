"""Carries packed weights into a custom op, which takes only tensors and plain values.

They travel as a *handle*: a small tensor on their device that holds a random ticket. Being a tensor, it is an
input of a compiled graph and not a constant, so one graph serves every layer, and a cached graph names
nothing that belongs to the process that made it.
"""

import os
import struct
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

import nvfp4
from nvfp4 import PackedWeights, QuantizedTensor

_by_ticket: "WeakValueDictionary[tuple[int, ...], PackedWeights]" = WeakValueDictionary()
# Reading a ticket on a GPU would wait for it, so there the address is tried first.
_by_address: "WeakValueDictionary[int, PackedWeights]" = WeakValueDictionary()
# torch.compile replays a CUDA graph as long as its handles have the addresses that it recorded. If a new
# handle could take an old one's address, it would replay on freed weights. So no handle is ever freed,
# which costs 512 bytes for each.
_gpu_handles: list[torch.Tensor] = []


class Handle(NamedTuple):
    """All that an op with a float result needs of packed weights."""

    tensor: torch.Tensor
    n: int


def pack(weight: QuantizedTensor, up: QuantizedTensor | None = None, **options: Any) -> PackedWeights:
    """Packs weights as `nvfp4.pack` does, so that the operations of `nvfp4.torch` can take them as well.

    Call it outside `torch.compile`.
    """
    w = nvfp4.pack(weight, up, **options)
    ticket = struct.unpack("2q", os.urandom(16))
    with torch.inference_mode(False):
        device = "cpu" if w.device is None else torch.device("cuda", w.device)
        handle = torch.tensor(ticket, dtype=torch.int64, device=device)
    _by_ticket[ticket] = w
    if w.device is not None:
        _by_address[handle.data_ptr()] = w
        _gpu_handles.append(handle)
        # Without this mark, a CUDA graph would be given a copy of the handle.
        torch._dynamo.mark_static_address(handle, guard=False)
    # A compiled graph checks all that it read on every call, and N by itself takes fewer checks than a shape.
    vars(w).update(_handle=handle, _n=w.shape[-2])
    return w


def handle_and_n(w: Any, argument: str) -> tuple[torch.Tensor, int]:
    if isinstance(w, Handle):
        return w.tensor, w.n
    handle = getattr(w, "_handle", None)
    if handle is None:
        raise TypeError(f"{argument} is not from nvfp4.torch.pack; call that once and pass its result")
    return handle, w._n


def look_up(handle: torch.Tensor) -> PackedWeights | None:
    w = _by_address.get(handle.data_ptr()) if handle.is_cuda else None
    return _by_ticket.get(tuple(handle.tolist())) if w is None else w


def weights_of(handle: torch.Tensor, n: int, x: torch.Tensor) -> PackedWeights:
    """Returns a handle's weights, after checking that they are on x's device and have the traced N."""
    if handle.device != x.device:
        raise ValueError(f"x is on {x.device} and the weights are on {handle.device}; move one of them")
    if (w := look_up(handle)) is None:
        raise RuntimeError(
            "this graph's packed weights were freed, or belong to another process; keep them alive, "
            "and store a state_dict instead of an exported program"
        )
    if w.shape[-2] != n:
        raise ValueError(f"this graph was traced for N={n}, but its weights are now {w}; trace it again")
    return w
