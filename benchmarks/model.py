"""Measures a Llama-3-8B-shaped model's decoding speed and memory, before and after `replace_mlps`.

The weights are random. One greedy step, the whole model and the choice of token, is captured in a CUDA graph
and replayed. With `--device cpu` and small sizes the same steps run without a graph.
"""

import argparse
import gc
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import nvfp4.torch

_CHECKED_STEPS = 4
_ROUNDS = 3


class Decoder:
    """Keeps its token, position, keys and values on the device, so that a step never involves the host."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        config = model.config
        self.model = model
        layer_arguments = inspect.signature(model.model.layers[0].forward).parameters
        self.keyword = "cache" if "cache" in layer_arguments else "past_key_values"  # Versions differ.
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, length, config.head_dim
        self.cache = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.slots = torch.arange(length, device=model.device)
        self.position = torch.zeros(1, dtype=torch.int64, device=model.device)
        self.tokens = torch.zeros(batch, length + 1, dtype=torch.int64, device=model.device)
        self.tokens[:, 0] = torch.arange(batch, device=model.device)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, ...]:
        """Stores a step's keys and values, and returns the layer's cache. Attention layers call this."""
        pairs = zip(self.cache[layer].unbind(), (keys, values), strict=True)
        return tuple(stored.index_copy_(2, self.position, new) for stored, new in pairs)

    def step(self) -> None:
        llama = self.model.model
        positions = self.position[None]
        hidden = llama.embed_tokens(self.tokens.index_select(1, self.position))
        rotations = llama.rotary_emb(hidden, positions)
        mask = (self.slots <= self.position).expand(len(hidden), 1, 1, -1)
        for layer in llama.layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=rotations, **{self.keyword: self})
        self.logits = self.model.lm_head(llama.norm(hidden))
        self.position += 1
        self.tokens.index_copy_(1, self.position, self.logits.argmax(-1))

    def run(self, step: Callable[[], object], count: int) -> float:
        """Decodes from the start, and returns the seconds that it took."""
        self.position.zero_()
        self.tokens[:, 1:] = -1
        self.position.item()  # This waits for the device.
        start = time.perf_counter()
        for _ in range(count):
            step()
        reached = self.position.item()
        seconds = time.perf_counter() - start
        assert reached == count and self.logits.isfinite().all()
        return seconds


def _captured(decoder: Decoder) -> Callable[[], object]:
    if not decoder.position.is_cuda:
        return decoder.step
    graph = torch.cuda.CUDAGraph()
    decoder.position.zero_()
    with torch.cuda.graph(graph):
        decoder.step()
    return graph.replay


def tokens_per_second(model: Any, batch: int, length: int) -> tuple[float, bool]:
    """Returns the decoding speed, and whether the graph's first tokens are those of eager steps."""
    decoder = Decoder(model, batch, length)
    checked = min(_CHECKED_STEPS, length)
    decoder.run(decoder.step, checked)
    eager = decoder.tokens[:, : checked + 1].clone()
    step = _captured(decoder)
    seconds = statistics.median(decoder.run(step, length) for _ in range(_ROUNDS))
    return batch * length / seconds, torch.equal(decoder.tokens[:, : checked + 1], eager)


def _gigabytes(device: str, measure: Callable[[], int]) -> str:
    return f"{measure() / 1e9:.2f}" if device == "cuda" else "-"


def report(name: str, model: Any, options: argparse.Namespace, baseline: dict[int, float]) -> None:
    for batch in options.batches:
        gc.collect()
        if options.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        held = _gigabytes(options.device, torch.cuda.memory_allocated)
        speed, same = tokens_per_second(model, batch, options.tokens)
        peak = _gigabytes(options.device, torch.cuda.max_memory_allocated)
        ratio = speed / baseline.setdefault(batch, speed)
        cells = name, batch, f"{speed:.1f}", f"{ratio:.2f}", held, peak, "yes" if same else "NO"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 128")
    parser.add_argument("--intermediate", type=int, default=14336)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument(
        "--tokens", type=int, default=64, help="decoded for each sequence, and the cache's length"
    )
    options = parser.parse_args()

    config = transformers.LlamaConfig(
        num_hidden_layers=options.layers,
        hidden_size=options.hidden,
        intermediate_size=options.intermediate,
        vocab_size=options.vocabulary,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    where = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| MLPs | batch | tokens/s | speed-up | GB held | GB at the peak | same tokens as eager |")
    print("| --- " * 7 + "|")
    baseline: dict[int, float] = {}
    report("bf16", model, options, baseline)
    replaced = nvfp4.torch.replace_mlps(model)
    assert len(replaced.replaced) == options.layers, replaced
    report("W4A16", model, options, baseline)
    for layer in model.model.layers:
        layer.mlp.activation_format = "nvfp4"
    report("W4A4", model, options, baseline)


if __name__ == "__main__":
    main()
