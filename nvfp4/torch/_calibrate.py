"""Gathers what a float model's projections are given, as it runs on sample batches."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nvfp4._checkpoints.calibration import ENOUGH_TOKENS, Inputs
from nvfp4.torch._layerwise import Batch, decoder_layers, run_up_to, visiting
from nvfp4.torch._layout import floats_of
from nvfp4.torch._sites import Site

# A site has a list for x and, if it is a block, one for its hidden values. Each has an item for each expert.
Seen = list[list[Inputs]]


class _Sums:
    """The running statistics of one matrix's inputs."""

    def __init__(self, hessians: bool) -> None:
        self.hessians, self.tokens, self.amax = hessians, 0, torch.zeros(())
        self.hessian: Any = None

    def add(self, x: Tensor) -> None:
        x = x.float()
        self.tokens += len(x)
        self.amax = torch.maximum(x.abs().max(), self.amax.to(x.device))
        if self.hessians:
            self.hessian = x.new_zeros(x.shape[1], x.shape[1]) if self.hessian is None else self.hessian
            self.hessian.addmm_(x.T, x)


class _Observer:
    """Watches the calls of one site."""

    def __init__(self, name: str, site: Site, hessians: bool) -> None:
        self.name, self.site = name, site
        self.mask: Tensor | None = None  # that of the present batch
        weights = floats_of(site.module).weights
        self.experts = len(weights[0]) if weights[0].ndim == 3 else None
        self.sums = [[_Sums(hessians) for _ in range(self.experts or 1)] for _ in weights[:2]]

    def _unpadded(self, rows: Tensor) -> Tensor:
        rows = rows.reshape(-1, rows.shape[-1])
        if self.mask is None or self.mask.numel() != len(rows):
            return rows
        return rows[self.mask.flatten().to(rows.device) != 0]

    def _each_expert(self, x: Tensor, *others: Any) -> Iterable[Tensor]:
        if self.experts is None:
            return [self._unpadded(x)]
        if not others:  # Llama 4 gives each expert a copy of x, in which the others' tokens are zeros.
            copies = map(self._unpadded, x.reshape(self.experts, -1, x.shape[-1]))
            return (rows[rows.any(-1)] for rows in copies)
        x, ids = self._unpadded(x), self._unpadded(next(t for t in others if not t.is_floating_point()))
        return (x[(ids == expert).any(-1)] for expert in range(self.experts))

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        floats = floats_of(module)
        for expert, x in enumerate(self._each_expert(*arguments, *options.values())):
            if not len(x):
                continue
            self.sums[0][expert].add(x)
            if self.site.options:
                own = ... if self.experts is None else expert
                self.sums[1][expert].add(floats.hidden(x, own, **self.site.options))

    def _inputs(self, experts: list[_Sums]) -> Iterator[Inputs]:
        if not all(sums.amax.isfinite() for sums in experts):
            raise ValueError(f"{self.name} was given NaN or Inf; calibrate the model in bfloat16 or float32")
        widest = max(float(sums.amax) for sums in experts)
        for sums in experts:
            enough = sums.tokens >= ENOUGH_TOKENS and bool(sums.amax)
            yield Inputs(True, float(sums.amax), sums.hessian) if enough else Inputs(False, widest)

    def seen(self) -> Seen:
        return [list(self._inputs(experts)) for experts in self.sums]


def _batches(calibration: Iterable[Any]) -> list[Batch]:
    batches = [] if isinstance(calibration, Tensor | Mapping) else list(calibration)
    if not batches or not all(isinstance(batch, Tensor | Mapping) for batch in batches):
        raise TypeError(
            "calibration must be a list of batches, each a tensor of token ids [batch, tokens] or a dict of "
            "the model's arguments, such as a tokenizer returns"
        )
    return [Batch(batch) for batch in batches]


@contextmanager
def _watching(model: nn.Module, observers: list[_Observer]) -> Iterator[None]:
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for each in observers:
            stack.enter_context(each.site.module.register_forward_pre_hook(each, with_kwargs=True))
        yield


def calibrate(
    model: nn.Module,
    sites: dict[str, Site],
    calibration: Iterable[Any],
    hessians: bool,
    device: Any,
    quiet: bool = False,
) -> Iterator[dict[str, Seen]]:
    """Yields what the sites of each decoder layer have seen, and lastly what any other sites have.

    Only one layer's Hessians exist at a time, if the caller is done with them when it asks for the next.
    """
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            "calibration cannot run offloaded weights; load the model on the CPU, and pass device"
        )
    batches, names = _batches(calibration), decoder_layers(model, sites)
    layers = [model.get_submodule(name) for name in names]
    rounds = [[site for site in sites if site.startswith(f"{name}.")] for name in names]
    rest = [site for site in sites if not any(site in each for each in rounds)]
    rounds += [rest] if rest else []
    most = 0
    for index, own in enumerate(tqdm(rounds, "calibrating", unit="layer", disable=quiet)):
        observers = [_Observer(name, sites[name], hessians) for name in own]
        place = visiting(layers[index], device) if index < len(layers) else nullcontext()
        with _watching(model, observers), place:
            for batch in batches:
                for observer in observers:
                    observer.mask = batch.mask
                run_up_to(model, layers, index, batch)
        most = max([most, *(sum(sums.tokens for sums in observer.sums[0]) for observer in observers)])
        yield {observer.name: observer.seen() for observer in observers}
    if sites and most < ENOUGH_TOKENS:
        raise ValueError(
            f"calibration has {most} tokens, but needs at least {ENOUGH_TOKENS}; give it more text"
        )
