"""Tells autograd what each custom op keeps from its forward pass, and how it finds gradients from that."""

from typing import Any

import torch
from torch import Tensor

from nvfp4.reference.operations import OPERATIONS
from nvfp4.torch._backward import moe_backward, no_backward, operation_backward
from nvfp4.torch._handles import look_up

_HANDLES = "w", "w_gate_up", "w_down"
_KEPT = "x", *_HANDLES, "expert_offsets", "topk_ids", "topk_weights"


def _quantizes(op: str, arguments: dict[str, Any]) -> bool:
    given = arguments.get("scales") is not None or arguments.get("activation_format") is not None
    return given or op == "quantize" or arguments.get("out_dtype") == "nvfp4"


def remember(op: str, names: list[str], ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    arguments = dict(zip(names, inputs, strict=True))
    x, ctx.refuses = arguments["x"], _quantizes(op, arguments)
    ctx.wanted = {
        name: (t.shape, t.dtype, t.device) if isinstance(t, Tensor) and t.requires_grad else None
        for name, t in arguments.items()
    }
    if ctx.refuses:
        return
    activation = arguments.get("activation") or (OPERATIONS[op].activation if op in OPERATIONS else None)
    ctx.activation = (
        activation,
        *(arguments.get(*each) for each in (("limit", None), ("alpha", 1.0), ("beta", 0.0))),
    )
    ctx.k, ctx.hidden = x.shape[-1], arguments.get("hidden")
    # Under autocast, torch's own layers run their backward products in its dtype too.
    ctx.dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None
    arguments["x"] = x if activation else None  # A plain projection's gradient does not depend on x.
    ctx.save_for_backward(*map(arguments.get, _KEPT))
    # A handle does not keep its weights alive. While a graph is traced, it is of a subclass and has no value.
    ctx.weights = [look_up(handle) for handle in map(arguments.get, _HANDLES) if type(handle) is Tensor]


def _gradients(op: str, ctx: Any, grads: list[Tensor]) -> dict[str, Tensor]:
    x, w, first, second, offsets, ids, weights = ctx.saved_tensors
    grads = [grad.to(ctx.dtype or grad.dtype) for grad in grads]
    if op == "moe":
        found = moe_backward(grads[0], x, first, ctx.hidden, second, ids, weights, *ctx.activation)
        return dict(zip(("x", "topk_weights"), found, strict=True))
    if op == "mlp":
        grads, w = [operation_backward(grads, second, ctx.hidden, offsets)], first
    return {"x": operation_backward(grads, w, ctx.k, offsets, x, *ctx.activation)}


def backward(op: str, ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
    grads = [grads] if isinstance(grads, Tensor) else grads
    if ctx.refuses:
        refusal = no_backward(
            grads[-1],
            f"nvfp4.torch.{op} has no backward for quantized activations; "
            "train with float activations, or round them with nvfp4.torch.fake_quantize",
        )
        found = {name: refusal.expand(like[0]) for name, like in ctx.wanted.items() if like}
    else:
        found = _gradients(op, ctx, grads)
    wanted = list(ctx.wanted.items())[: len(ctx.needs_input_grad)]
    return tuple(like and found[name].to(like[2], like[1]) for name, like in wanted)


class StraightThrough(torch.autograd.Function):
    """Gives `values` in place of x, and hands their gradient to x unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        return values.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Refusing(torch.autograd.Function):
    """Hands on x, and fails in a backward pass for the reason given."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, why: str) -> Tensor:
        ctx.why = why
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return no_backward(grad, ctx.why).expand_as(grad), None
