"""Decides whether one of our modules computes what a float module does.

Names only suggest it: Gemma's block has Llama's names and another activation, and others scale or clamp.
So the module's own `forward` is run on small made-up weights, and must agree with one of our formulas.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4.torch._layout import Floats, bias_name, floats_of, has_projections, layout_of, linear_names

_K, _N = 24, 8  # The made-up weights are not square, so that a wrong transpose cannot pass.
# A tolerance is relative to a token's largest result. float32 errs by 1e-6, or by more beside SwiGLU's
# clamps, and the exact GELU differs from GeGLU's by 1e-4.
_TOLERANCES = {"swiglu": 1e-3, "geglu": 1e-5, "relu2": 1e-3}


class NotReplaceableError(Exception):
    """A module cannot be replaced. The message gives the reason, in words that follow the module's name."""


def check_parts(module: nn.Module) -> None:
    """Refuses a module that holds or does more than its projections, since replacing it would lose that."""
    if isinstance(module, nn.Linear):
        if type(module) is not nn.Linear:
            raise NotReplaceableError(f"it is a {type(module).__name__}, not a plain Linear")
    elif not has_projections(module):
        raise NotReplaceableError("it has no gate, up and down projections under names that we know")
    for name in linear_names(module) or ():
        if type(layer := getattr(module, name)) is not nn.Linear:
            raise NotReplaceableError(f"its {name} is a {type(layer).__name__}, not a plain Linear")
    known = [name for weight in layout_of(module).shapes for name in (weight, bias_name(weight))]
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name not in known:
            raise NotReplaceableError(f"it also holds {name}")
        if type(tensor) is not nn.Parameter or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise NotReplaceableError(f"its {name} is quantized or sharded already")
    for part in module.modules():
        # accelerate wraps `forward` only to move inputs, which is done for the new module too.
        wrapped = "forward" in vars(part) and not hasattr(part, "_hf_hook")
        if wrapped or part._forward_hooks or part._forward_pre_hooks:
            raise NotReplaceableError("it has hooks or a patched forward")


def _forward(module: nn.Module) -> Callable[..., Any]:
    return inspect.unwrap(type(module).forward)  # transformers wraps it in a choice of GPU kernels.


def takes_only_x(module: nn.Module) -> bool:
    return len(inspect.signature(_forward(module)).parameters) == 2


def _miniature(module: nn.Module, generator: torch.Generator) -> nn.Module:
    """Returns a copy of the module with small random weights, without reading the module's own values."""

    def random(*shape: int) -> nn.Parameter:
        return nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float32) / 4, False)

    def shallow(part: nn.Module) -> nn.Module:
        twin = copy.copy(part)
        vars(twin).pop("forward", None)
        twin._parameters, twin.training = dict(part._parameters), False
        return twin

    small, layout = shallow(module), layout_of(module)
    small._modules = {
        name: None if child is None else shallow(child) for name, child in module._modules.items()
    }
    small.hidden_size = _K  # Llama 4's experts reshape x by it.
    sizes = [(_N * (1 + layout.fused), _K)] * (len(layout.shapes) - 1) + [(_K, _N)]
    for (name, shape), (n, k) in zip(layout.shapes.items(), sizes, strict=True):
        path, _, key = name.rpartition(".")
        parameters, experts = small.get_submodule(path)._parameters, shape[:-2]
        parameters[key] = random(*experts, k, n) if layout.transposed else random(*experts, n, k)
        if parameters.get(bias_name(key)) is not None:
            parameters[bias_name(key)] = random(*experts, n)
    return small


def _formula(x: Tensor, floats: Floats, expert: Any, **options: Any) -> Tensor:
    return floats.project(floats.hidden(x, expert, **options), -1, expert)


def _activations(module: nn.Module) -> list[dict[str, Any]]:
    """Returns the options to try. SwiGLU's are the plain ones, and those that attributes hint at."""
    if layout_of(module).projections == 2:
        return [{"activation": "relu2"}]

    def numbers(*names: str) -> list[float]:
        return [float(v) for name in names if isinstance(v := getattr(module, name, None), int | float)]

    return [
        {"activation": "swiglu", "limit": limit, "alpha": alpha, "beta": beta}
        for limit in (None, *numbers("limit", "swiglu_limit"))
        for alpha in (1.0, *numbers("alpha", "swiglu_alpha"))
        for beta in (0.0, 1.0)
    ] + [{"activation": "geglu"}]


def _run(module: nn.Module, x: Tensor) -> tuple[Any, list[tuple[Any, float]]]:
    """Runs a block, and returns its result and the experts and weights that this should be the sum of."""
    forward, floats = _forward(module), floats_of(module)
    if floats.weights[0].ndim == 2:
        if not takes_only_x(module):
            raise NotReplaceableError("its forward takes more than x")
        result = forward(module, x[None].clone())
        return result[0] if isinstance(result, Tensor) else None, [(..., 1.0)]
    experts = len(floats.weights[0])
    routes: list[tuple[Any, float]] = [(experts - 1, 0.5), (0, 0.25)]
    if not takes_only_x(module):
        ids, weights = (torch.tensor(column).repeat(len(x), 1) for column in zip(*routes, strict=True))
        return forward(module, x.clone(), ids, weights.float()), routes
    if any(bias is not None for bias in floats.biases):
        raise NotReplaceableError("it gives every token to every expert, and has biases")
    results = forward(module, x.repeat(experts, 1)).reshape(experts, *x.shape)
    return sum(weight * results[expert] for expert, weight in routes), routes


def _probe(module: nn.Module) -> dict[str, Any] | None:
    """Runs the module's `forward` on a miniature, and returns the activation's options that fit, if any."""
    generator = torch.Generator().manual_seed(0)
    small = _miniature(module, generator)
    sizes = torch.logspace(-1, 4, 32, dtype=torch.float32)[:, None]  # The largest reach any clamp.
    x = torch.randn(32, _K, generator=generator, dtype=torch.float32) * sizes
    floats, (actual, routes) = floats_of(small), _run(small, x)
    for options in _activations(module) if isinstance(actual, Tensor) and actual.shape == x.shape else ():
        expected: Any = sum(weight * _formula(x, floats, expert, **options) for expert, weight in routes)
        bound = _TOLERANCES[options["activation"]] * expected.abs().amax(-1, keepdim=True)
        if ((actual - expected).abs() <= bound).all():
            return options
    return None


def activation_of(module: nn.Module) -> dict[str, Any]:
    """Returns the options with which `MLP` or `MoE` computes what this block does."""
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            options = _probe(module)
    except NotReplaceableError:
        raise
    except Exception as error:  # It is foreign code, and may fail in any way on weights of another size.
        raise NotReplaceableError(
            f"its forward could not be checked ({type(error).__name__}: {error})"
        ) from None
    if options is None:
        others = sorted({type(child).__name__ for child in module.children()} - {"Linear"})
        raise NotReplaceableError(
            "it does not compute SwiGLU, GeGLU or squared ReLU"
            + (f" (it has {', '.join(others)})" if others else "")
        )
    return options
