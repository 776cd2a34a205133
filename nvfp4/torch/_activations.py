"""The activations and their derivatives in torch's own operations, for wherever no kernel is fused."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


def _clamped(gate: Tensor, up: Tensor, limit: float | None, beta: float) -> tuple[Tensor, Tensor]:
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate, up + beta if beta else up


def _swish(a: Tensor, alpha: float) -> Tensor:
    return functional.silu(a) if alpha == 1 else a * torch.sigmoid(alpha * a)


def _swiglu(
    gate: Tensor, up: Tensor, limit: float | None = None, alpha: float = 1, beta: float = 0
) -> Tensor:
    a, u = _clamped(gate, up, limit, beta)
    return _swish(a, alpha) * u


def _swiglu_grads(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None = None, alpha: float = 1, beta: float = 0
) -> Sequence[Tensor]:
    a, u = _clamped(gate, up, limit, beta)
    # The slope of a * sigmoid(alpha * a) is SiLU's at alpha * a.
    for_gate = torch.ops.aten.silu_backward.default(grad * u, a if alpha == 1 else alpha * a)
    for_up = _swish(a, alpha).mul_(grad)
    return (for_gate * (gate <= limit), for_up * (up.abs() <= limit)) if limit else (for_gate, for_up)


def _geglu(gate: Tensor, up: Tensor, **_: Any) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def _geglu_grads(grad: Tensor, gate: Tensor, up: Tensor, **_: Any) -> Sequence[Tensor]:
    return torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh"), _geglu(gate, grad)


class TorchActivation(NamedTuple):
    """One activation. Both functions also take SwiGLU's options, which the others ignore."""

    forward: Callable[..., Tensor]  # `f(*inputs)`
    grads: Callable[..., Sequence[Tensor]]  # `f(grad, *inputs)` returns each input's gradient.


TORCH_ACTIVATIONS = {
    "swiglu": TorchActivation(_swiglu, _swiglu_grads),
    "geglu": TorchActivation(_geglu, _geglu_grads),
    "relu2": TorchActivation(lambda y, **_: y.relu().square(), lambda grad, y, **_: [2 * grad * y.relu()]),
}


def activate(inputs: Sequence[Tensor], activation: str, **gating: Any) -> Tensor:
    return TORCH_ACTIVATIONS[activation].forward(*inputs, **gating)
