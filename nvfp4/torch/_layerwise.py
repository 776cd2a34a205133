"""Runs a model on many batches one decoder layer at a time, so that only that layer need be on a GPU.

The model's own `forward` is run again for each layer, and so makes the masks and positions as it always does.
The earlier layers only hand on the output that was kept for the batch, and the run stops after the layer.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nvfp4.torch._methods import is_transformers_model


class _LayerDoneError(Exception):
    """Ends a forward pass once the layer in question has run."""


@dataclass
class Batch:
    """A batch of the model's input, and how far it has come.

    Attributes:
        output: the result of the last layer that has run.
        shared: the dicts that the model gives its layers to fill, such as Gemma 4's keys and values.
    """

    given: Tensor | Mapping[str, Any]
    output: Any = None
    shared: dict[str, Any] = field(default_factory=dict)

    @property
    def mask(self) -> Tensor | None:
        """Says which tokens are not padding."""
        return self.given.get("attention_mask") if isinstance(self.given, Mapping) else None


def decoder_layers(model: nn.Module, names: Collection[str]) -> list[str]:
    """Returns the names in a transformers model's outermost list of layers that has most of these modules."""
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    counts = Counter(next((each for each in lists if name.startswith(f"{each}.")), "") for name in names)
    del counts[""]
    if not counts or not is_transformers_model(model):
        return []
    ((name, _),) = counts.most_common(1)
    return [f"{name}.{index}" for index in range(len(model.get_submodule(name)))]


def _to(device: Any, values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)


@contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Overrides an attribute for a while. accelerate may have overridden a module's `forward` before."""
    old, own = getattr(owner, name), name in vars(owner) or isinstance(owner, Tensor)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old) if own else delattr(owner, name)


def _run_model(model: nn.Module, given: Any) -> None:
    device = next(model.parameters()).device
    options = {"use_cache": False} if is_transformers_model(model) else {}
    if isinstance(given, Tensor):
        model(given.to(device), **options)
    else:
        model(**options | _to(device, dict(given)))


def _run_layer(batch: Batch, layer: nn.Module, forward: Any, *arguments: Any, **options: Any) -> None:
    for name, value in options.items():
        if isinstance(value, Mapping) and not value:
            batch.shared.setdefault(name, value)
    x = (*arguments, *options.values())[0]
    device = next(layer.parameters(), x).device
    batch.output = _to(x.device, forward(*_to(device, arguments), **_to(device, options) | batch.shared))
    raise _LayerDoneError


def run_up_to(model: nn.Module, layers: list[nn.Module], index: int, batch: Batch) -> None:
    """Runs one more layer, once the batch has passed those before it. After the last comes the rest."""
    with ExitStack() as stack, suppress(_LayerDoneError):
        for layer in layers[:index]:
            stack.enter_context(_replacing(layer, "forward", lambda *_, **__: batch.output))
        for layer in layers[index : index + 1]:
            last = partial(_run_layer, batch, layer, layer.forward)
            stack.enter_context(_replacing(layer, "forward", last))
        _run_model(model, batch.given)


@contextmanager
def visiting(layer: nn.Module, device: Any) -> Iterator[None]:
    """Copies a layer's tensors to a device for a while. The originals stay, so none is copied back."""
    with ExitStack() as stack:
        for tensor in (*layer.parameters(), *layer.buffers()) if device is not None else ():
            stack.enter_context(_replacing(tensor, "data", tensor.data.to(device)))
        yield
