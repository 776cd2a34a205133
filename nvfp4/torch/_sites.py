"""Finds the modules of a model that can have 4-bit weights, builds their replacements and puts them in."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from nvfp4.reference.formats import FORMATS
from nvfp4.torch._layout import floats_of, has_projections, layout_of, linear_names
from nvfp4.torch._linear import Linear
from nvfp4.torch._modules import MLP, MoE, PreroutedMoE
from nvfp4.torch._projections import Projection
from nvfp4.torch._recognize import NotReplaceableError, activation_of, check_parts, takes_only_x
from nvfp4.torch._state import State
from nvfp4.torch._unit import PackedModule

_BLOCK_NAMES = ("mlp", "ffn", "feed_forward", "experts", "shared_expert", "shared_experts")
SKIPPED = "it is in skip"


class Report(NamedTuple):
    """A record of the modules that were replaced, and of why the others were left alone.

    Printing it gives a line for each reason.
    """

    replaced: tuple[str, ...]  # the names of the replaced modules
    left_alone: dict[str, str]  # the reason, for each other module that was considered

    def __str__(self) -> str:
        summary = f"replaced {len(self.replaced)} modules, left {len(self.left_alone)} alone"
        return "\n".join([summary, *by_reason(self.left_alone)])


def by_reason(reasons: dict[str, str]) -> Iterator[str]:
    """Yields an indented line for each reason, with the first of the names that have it."""
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name, why in reasons.items() if why == reason]
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield f"  {names[0] or 'the model'}{others}: {reason}"


class Site(NamedTuple):
    """A float module that can be replaced, and the options of its activation if it is a block."""

    module: nn.Module
    options: dict[str, Any]


def _blocks(module: nn.Module, name: str = "") -> list[tuple[str, nn.Module]]:
    """Returns the modules that have a block's projections, or else the innermost with a block's name."""
    if isinstance(module, MLP | MoE):
        return [(name, module)]
    children = [(f"{name}.{key}".lstrip("."), child) for key, child in module._modules.items()]
    inner = [found for path, child in children if child is not None for found in _blocks(child, path)]
    if has_projections(module) or (not inner and name.rpartition(".")[2] in _BLOCK_NAMES):
        return [(name, module), *inner]
    return inner


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was in {name}. The model has not been changed.")
        raise


def check_k(k: int, format: str) -> None:
    if k % FORMATS[format].k_unit:
        raise NotReplaceableError(f"K={k} is not a multiple of {FORMATS[format].k_unit}")


def find_sites(
    model: nn.Module, check: Callable[[str, nn.Module], None], skip: str | Iterable[str], linears: bool
) -> tuple[dict[str, Site], dict[str, str]]:
    """Returns the modules that can be replaced, and the reason why each other candidate cannot.

    Args:
        check: raises NotReplaceableError if there are no 4-bit weights to be had for this name and module.
        linears: whether to consider the linear layers that are in no replaced block as well.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    if linears:  # As in `nvfp4 convert`, a pattern takes in all that is beneath the modules that it matches.
        names = [name for name, _ in model.named_modules(remove_duplicate=False)]
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(
                    f"skip={pattern!r} matches no module; patterns are for whole names, as in '*.mlp'"
                )
        patterns += [f"{pattern}.*" for pattern in patterns]
    sites: dict[str, Site] = {}
    left_alone: dict[str, str] = {}

    def site(name: str, module: nn.Module) -> Site:
        # A skipped layer keeps its block from being fused.
        parts = [f"{name}.{key}" for key in module._modules] if linears else []
        if any(fnmatchcase(each, pattern) for each in (name, *parts) for pattern in patterns):
            raise NotReplaceableError(SKIPPED)
        if isinstance(module, PackedModule):
            raise NotReplaceableError("it is replaced already")
        if module is model:
            raise NotReplaceableError("it has no parent to be replaced in; wrap it in a Sequential")
        check_parts(module)
        options = {} if isinstance(module, nn.Linear) else activation_of(module)
        check(name, module)
        return Site(module, options)

    def consider(candidates: Iterable[tuple[str, nn.Module]]) -> None:
        for name, module in candidates:
            with _naming(name):
                try:
                    sites[name] = site(name, module)
                except NotReplaceableError as reason:
                    left_alone[name] = str(reason)

    consider(_blocks(model))
    if linears:
        modules = (
            (n, m) for n, m in model.named_modules(remove_duplicate=False) if type(m) is not Projection
        )
        consider((n, m) for n, m in modules if isinstance(m, nn.Linear) and n.rpartition(".")[0] not in sites)
    return sites, left_alone


class Arithmetic(NamedTuple):
    """The options that all of a model's new modules share."""

    activation_format: str | None = None
    compute: str | None = None


def build(site: Site, state: State, arithmetic: Arithmetic, device: Any) -> PackedModule:
    """Returns a site's replacement. With no `device` it goes where the old one is, or else on the CPU."""
    old, layout, like = site.module, layout_of(site.module), floats_of(site.module).weights[0]
    options: dict[str, Any] = {
        **arithmetic._asdict(),
        "x_global_scale": state.input_scales[0],
        "global_kind": state.input_kind,
        "device": device if device is not None else "cpu" if like.is_meta else like.device,
    }
    new: PackedModule
    if layout.projections == 1:
        new = Linear(state.weights[0], state.biases[0], **options)
    else:
        kind: Any = MLP if not layout.stacked else PreroutedMoE if takes_only_x(old) else MoE
        *_, gate, up, down = None, *state.weights
        *_, gate_bias, up_bias, down_bias = None, *state.biases
        options |= {"bias": (gate_bias, up_bias), "down_bias": down_bias}
        new = kind(gate, up, down, hidden_global_scale=state.input_scales[-1], **site.options, **options)
        new._show_layers(linear_names(old) or ())  # An adapter for the float model has these names.
    new._layout = layout
    return new.to(like.dtype)


def build_all(
    sites: dict[str, Site],
    read: Callable[[str, nn.Module], State],
    arithmetic: Arithmetic,
    device: Any,
) -> dict[str, PackedModule]:
    built: dict[nn.Module, PackedModule] = {}  # A module that has two names stays shared.
    for name, site in sites.items():
        if site.module not in built:
            with _naming(name):
                built[site.module] = build(site, read(name, site.module), arithmetic, device)
    return {name: built[site.module] for name, site in sites.items()}


def install(model: nn.Module, built: dict[str, PackedModule]) -> None:
    for name, new in built.items():
        old = model.get_submodule(name)
        if any(hasattr(part, "_hf_hook") for part in old.modules()) and not hasattr(new, "_hf_hook"):
            from accelerate.hooks import AlignDevicesHook, add_hook_to_module

            add_hook_to_module(new, AlignDevicesHook(new.device))
        model.set_submodule(name, new.train(old.training))
