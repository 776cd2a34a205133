"""Does the part of `nvfp4 convert --calibrate` and of `nvfp4 eval` that runs a model."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nvfp4._checkpoints.calibration import Inputs
from nvfp4._checkpoints.model import Model, join
from nvfp4.torch._calibrate import calibrate
from nvfp4.torch._layout import layout_of
from nvfp4.torch._load import from_pretrained, load_quietly
from nvfp4.torch._origins import find_origins
from nvfp4.torch._sites import find_sites
from nvfp4.torch._text import windows

_SCORED_TOGETHER = 256  # Float32 log-probabilities for a whole window could take gigabytes.


def _device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"torch finds no GPU for --device {name}; pass --device cpu")
    return device


def calibrate_layers(
    source: str, files: Model, wanted: set[str], text: Path, context: int, hessians: bool, device: str | None
) -> Iterator[dict[str, list[Inputs]]]:
    """Yields the inputs of the `wanted` layers of a checkpoint, a few at a time and by their stored names."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    place, batches = _device(device), windows(text, source, context)
    model = load_quietly(source)
    origins = find_origins(model, files, get_model_conversion_mapping(model))

    def stored(name: str, module: torch.nn.Module) -> Iterator[tuple[str, int, slice]]:
        """Yields a site's wanted layers, each with the place of its inputs among those that the site sees."""
        keys = [join(name, key) for key in layout_of(module).shapes]
        for key in filter(origins.__contains__, keys):
            for projection in origins[key].projections:
                for expert, layer in enumerate(files.members(projection)):
                    if layer.name in wanted:
                        experts = slice(None) if projection in files.layers else slice(expert, expert + 1)
                        yield layer.name, -1 if key == keys[-1] else 0, experts

    sites, _ = find_sites(model, lambda *_: None, (), linears=True)
    layers = {name: list(stored(name, site.module)) for name, site in sites.items()}
    sites = {name: site for name, site in sites.items() if layers[name]}
    for seen in calibrate(model, sites, batches, hessians, place, quiet=True):
        yield {layer: seen[name][which][experts] for name in seen for layer, which, experts in layers[name]}


def _sums(logits: Tensor, reference: Tensor, following: Tensor) -> Tensor:
    """Returns the sums over tokens of both models' losses, of the KL divergence and of their agreement."""
    q, p = logits.float().log_softmax(-1), reference.float().log_softmax(-1)
    losses = (torch.nn.functional.nll_loss(each, following, reduction="sum") for each in (q, p))
    divergence = torch.where(p > -math.inf, p.exp() * (p - q), 0).sum()
    return torch.stack([*losses, divergence, (q.argmax(-1) == p.argmax(-1)).sum()]).cpu().double()


@torch.no_grad()
def score(model: Any, reference: Any, batches: list[Tensor]) -> dict[str, float]:
    """Compares two models' predictions of every token but the first of each window."""
    total, tokens = torch.zeros(4, dtype=torch.float64), sum(ids.shape[1] - 1 for ids in batches)
    for ids in tqdm(batches, "scoring", unit="window", leave=False, disable=None):
        ids = ids.to(model.device)
        ours, theirs = (each(ids, use_cache=False).logits[0, :-1] for each in (model, reference))
        if ours.shape != theirs.shape:
            raise ValueError(
                f"the model has {ours.shape[1]} kinds of token and the reference {theirs.shape[1]}; "
                "name the float model that it was made from"
            )
        for parts in zip(*(each.split(_SCORED_TOGETHER) for each in (ours, theirs, ids[0, 1:])), strict=True):
            total += _sums(*parts)
    if not total.isfinite().all():
        raise ValueError("a model's logits hold NaN or Inf; run `nvfp4 audit` on both")
    means = total / tokens
    names = "perplexity", "reference_perplexity", "kl", "top1_agreement"
    return {"tokens": tokens} | dict(
        zip(names, [*means[:2].exp().tolist(), *means[2:].tolist()], strict=True)
    )


def evaluate(
    model: str, reference: str, text: Path, context: int, device: str | None, **options: Any
) -> dict[str, float]:
    """Loads a 4-bit checkpoint with these options, and scores it against its float model on a text file."""
    place, batches = _device(device), windows(text, reference, context)
    quantized = from_pretrained(model, device_map=place, warm_up=False, **options)  # It needs few sizes.
    return score(quantized, load_quietly(reference, device_map=place), batches)
