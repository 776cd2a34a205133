"""Tells autograd what each custom op keeps from its forward pass, and how it finds gradients from that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nvfp4 import PackedWeights
from nvfp4._api.operations import project
from nvfp4.reference.operations import OPERATIONS
from nvfp4.torch._activations import TORCH_ACTIVATIONS, activate
from nvfp4.torch._backward import moe_backward, no_backward, operation_backward, through_weights
from nvfp4.torch._handles import look_up

_HANDLES = "w", "w_gate_up", "w_down"
_LARGE = 1 << 24  # From this many values, an activation's memory matters more than its host time.
_KEPT = "x", *_HANDLES, "expert_offsets", "topk_ids", "topk_weights"


def _quantizes(op: str, arguments: dict[str, Any]) -> bool:
    given = arguments.get("scales") is not None or arguments.get("activation_format") is not None
    return given or op == "quantize" or arguments.get("out_dtype") == "nvfp4"


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Returns autocast's dtype if it is on. torch's own layers then run their backward products in it too."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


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
    ctx.dtype = _autocast_dtype(x)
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


class Projected(torch.autograd.Function):
    """`gemm` or `gate_up` on float x, with the op's gradient and a fraction of its host time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: PackedWeights, split_k: int | None) -> tuple[Tensor, ...]:
        ctx.w, ctx.dtype = w, _autocast_dtype(x)
        return tuple(project(x, w, split_k))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        if ctx.dtype not in (None, grads[0].dtype):
            grads = tuple(grad.to(ctx.dtype) for grad in grads)
        return through_weights(grads, ctx.w), None, None


# `Function.apply` first makes room for functorch's transforms, under which no call is plain.
projected = super(torch.autograd.Function, Projected).apply


class _Activated(torch.autograd.Function):
    """An activation that keeps only its inputs. torch's own operations would keep SiLU's result too."""

    @staticmethod
    def forward(ctx: Any, activation: str, gating: dict[str, Any], *inputs: Tensor) -> Tensor:
        ctx.activation, ctx.gating = activation, gating
        ctx.save_for_backward(*inputs)
        return activate(inputs, activation, **gating)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *TORCH_ACTIVATIONS[ctx.activation].grads(grad, *ctx.saved_tensors, **ctx.gating)


def activated(inputs: Sequence[Tensor], activation: str, **gating: Any) -> Tensor:
    """Applies an activation. Small inputs take torch's own gradient, which is lighter on the host."""
    if torch.compiler.is_compiling() or inputs[0].numel() < _LARGE:
        return activate(inputs, activation, **gating)
    return _Activated.apply(activation, gating, *inputs)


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
