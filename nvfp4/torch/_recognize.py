"""Decides whether a module is a SwiGLU block, and finds its weights.

Names only suggest it: Gemma's block has Llama's names and another activation, and others scale or clamp.
So the module's own `forward` is run on small made-up weights, and must agree with our formula.
"""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nvfp4._checkpoints import namings

_LINEARS = (namings.SEPARATE, namings.NUMBERED, namings.FUSED)
_STACKS = namings.FUSED
_STACK_BIASES = tuple(f"{name}_bias" for name in _STACKS)
_K, _N = 24, 8  # The made-up weights are not square, so that a wrong transpose cannot pass.
# The tolerance is relative to a token's largest result. float32 errs by 1e-6, and GELU differs by 1e-1.
_TOLERANCE = 1e-3


class NotReplaceableError(Exception):
    """A module cannot be replaced. The message gives the reason, in words that follow the module's name."""


class Floats(NamedTuple):
    """Views of a module's own parameters for gate, up and down. Each weight is [N, K] or [E, N, K]."""

    weights: list[Tensor]
    biases: list[Tensor | None]


def _linear_names(module: nn.Module) -> tuple[str, ...] | None:
    return next((names for names in _LINEARS if all(name in module._modules for name in names)), None)


def is_stacked(module: nn.Module) -> bool:
    return all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in _STACKS)


def has_projections(module: nn.Module) -> bool:
    return is_stacked(module) or _linear_names(module) is not None


def floats_of(module: nn.Module) -> Floats:
    if names := _linear_names(module):
        linears = [getattr(module, name) for name in names]
        weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
    else:
        weights = [getattr(module, name) for name in _STACKS]
        weights = [w.mT for w in weights] if getattr(module, "is_transposed", False) else weights
        biases = [getattr(module, name, None) for name in _STACK_BIASES]
    if len(weights) == 2:
        n = weights[0].shape[-2] // 2
        concatenated = getattr(module, "is_concatenated", True)
        rows = (slice(n), slice(n, None)) if concatenated else (slice(0, None, 2), slice(1, None, 2))
        weights[:1] = [weights[0][..., half, :] for half in rows]
        biases[:1] = [None if biases[0] is None else biases[0][..., half] for half in rows]
    return Floats(weights, biases)


def _check_parts(module: nn.Module) -> None:
    """Refuses a module that holds or does more than its projections, since replacing it would lose that."""
    if not has_projections(module):
        raise NotReplaceableError("it has no gate, up and down projections under names that we know")
    names = _linear_names(module)
    for name in names or ():
        if type(layer := getattr(module, name)) is not nn.Linear:
            raise NotReplaceableError(f"its {name} is a {type(layer).__name__}, not a plain Linear")
    known = (
        [f"{name}.{part}" for name in names for part in ("weight", "bias")]
        if names
        else _STACKS + _STACK_BIASES
    )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name not in known:
            raise NotReplaceableError(f"it also holds {name}")
        if type(tensor) is not nn.Parameter or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise NotReplaceableError(f"its {name} is quantized or sharded already")
    for part in module.modules():
        # accelerate wraps `forward` only to move inputs, which the enclosing layer's wrapper has done.
        wrapped = "forward" in vars(part) and not hasattr(part, "_hf_hook")
        if wrapped or part._forward_hooks or part._forward_pre_hooks:
            raise NotReplaceableError("it has hooks or a patched forward")


def _miniature(module: nn.Module, generator: torch.Generator) -> nn.Module:
    """Returns a copy of the module with small random weights, without reading the module's own values."""

    def random(*shape: int) -> nn.Parameter:
        return nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float32) / 4, False)

    small = copy.copy(module)
    small._parameters = dict(module._parameters)
    small._modules = {}
    small.training = False
    for name, child in module._modules.items():
        small._modules[name] = copy.copy(child)
        if child is not None:
            vars(small._modules[name]).pop("forward", None)
            small._modules[name].training = False
    names = _linear_names(module) or _STACKS
    shapes = [(_N, _K), (_N, _K), (_K, _N)] if len(names) == 3 else [(2 * _N, _K), (_K, _N)]
    for name, (n, k) in zip(names, shapes, strict=True):
        if is_stacked(module):
            experts = len(getattr(module, name))
            flipped = getattr(module, "is_transposed", False)
            small._parameters[name] = random(experts, k, n) if flipped else random(experts, n, k)
            if module._parameters.get(f"{name}_bias") is not None:
                small._parameters[f"{name}_bias"] = random(experts, n)
        else:
            bias = None if getattr(module, name).bias is None else random(n)
            small._modules[name]._parameters = {"weight": random(n, k), "bias": bias}
    return small


def _swiglu(x: Tensor, floats: Floats, expert: Any, limit: float | None, alpha: float, beta: float) -> Tensor:
    def project(values: Tensor, index: int) -> Tensor:
        bias = floats.biases[index]
        return values @ floats.weights[index][expert].T + (0 if bias is None else bias[expert])

    gate, up = project(x, 0), project(x, 1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return project(gate * torch.sigmoid(alpha * gate) * (up + beta), 2)


def _gatings(module: nn.Module) -> list[dict[str, Any]]:
    """Returns the activation parameters to try: plain SwiGLU's, and those that the attributes hint at."""

    def numbers(*names: str) -> list[float]:
        return [float(v) for name in names if isinstance(v := getattr(module, name, None), int | float)]

    return [
        {"limit": limit, "alpha": alpha, "beta": beta}
        for limit in (None, *numbers("limit", "swiglu_limit"))
        for alpha in (1.0, *numbers("alpha", "swiglu_alpha"))
        for beta in (0.0, 1.0)
    ]


def _probe(module: nn.Module) -> dict[str, Any] | None:
    """Runs the module's `forward` on a miniature, and returns the activation parameters that fit, if any."""
    generator = torch.Generator().manual_seed(0)
    small = _miniature(module, generator)
    sizes = torch.logspace(-1, 4, 32, dtype=torch.float32)[:, None]  # The largest reach any clamp.
    x = torch.randn(32, _K, generator=generator, dtype=torch.float32) * sizes
    floats = floats_of(small)
    forward = inspect.unwrap(type(module).forward)  # transformers wraps it in a choice of GPU kernels.
    routes: list[tuple[Any, float]] = [(..., 1.0)]
    if is_stacked(module):
        routes = [(len(floats.weights[0]) - 1, 0.5), (0, 0.25)]
        ids, weights = (torch.tensor(column).repeat(len(x), 1) for column in zip(*routes, strict=True))
        actual = forward(small, x.clone(), ids, weights.float())
    else:
        if len(inspect.signature(forward).parameters) != 2:
            raise NotReplaceableError("its forward takes more than x")
        actual = forward(small, x[None].clone())
        actual = actual[0] if isinstance(actual, Tensor) else None
    for gating in _gatings(module) if isinstance(actual, Tensor) and actual.shape == x.shape else ():
        expected: Any = sum(weight * _swiglu(x, floats, expert, **gating) for expert, weight in routes)
        if ((actual - expected).abs() <= _TOLERANCE * expected.abs().amax(-1, keepdim=True)).all():
            return gating
    return None


def gating_of(module: nn.Module) -> dict[str, Any]:
    """Returns the limit, alpha and beta with which `MLP` or `MoE` computes what this module does."""
    _check_parts(module)
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            gating = _probe(module)
    except NotReplaceableError:
        raise
    except Exception as error:  # It is foreign code, and may fail in any way on weights of another size.
        raise NotReplaceableError(
            f"its forward could not be checked ({type(error).__name__}: {error})"
        ) from None
    if gating is None:
        others = sorted({type(child).__name__ for child in module.children()} - {"Linear"})
        raise NotReplaceableError(
            "it does not compute SwiGLU" + (f" (it has {', '.join(others)})" if others else "")
        )
    return gating
