"""Measures a whole model's speed and memory, in bfloat16 and with 4-bit weights. The weights are random.

By default a Llama-3-8B-shaped model decodes before and after `replace_mlps`. One greedy step, the whole model
and the choice of token, is captured in a CUDA graph and replayed.

With `--generate`, the model is quantized, saved and loaded with `from_pretrained`. Plain `model.generate` is
timed, eagerly and then compiled with the static cache, with prefill apart from decoding.

With `--device cpu` and small sizes the same steps run without a graph.
"""

import argparse
import gc
import inspect
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

import nvfp4.torch

_CHECKED_STEPS = 4
_ROUNDS, _EAGER_ROUNDS, _COMPILED_ROUNDS = 3, 5, 21  # A compiled turn is too short to outlast a busy spell.
_WARM_UPS = 2  # The first call compiles, and the second records torch's CUDA graphs.
_SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b": dict(
        model_type="llama", num_hidden_layers=32, hidden_size=4096, intermediate_size=14336,
        vocab_size=128256, num_attention_heads=32, num_key_value_heads=8,
    ),
    # The real model has 48 layers, whose floats and 4-bit weights do not fit on one GPU together.
    "qwen3-30b-a3b": dict(
        model_type="qwen3_moe", num_hidden_layers=12, hidden_size=2048, moe_intermediate_size=768,
        vocab_size=151936, num_attention_heads=32, num_key_value_heads=4, head_dim=128,
        num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
}  # fmt: skip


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


def compare_graphs(model: Any, options: argparse.Namespace) -> None:
    print("| MLPs | batch | tokens/s | speed-up | GB held | GB at the peak | same tokens as eager |")
    print("| --- " * 7 + "|")
    baseline: dict[int, float] = {}
    report("bf16", model, options, baseline)
    replaced = nvfp4.torch.replace_mlps(model)
    assert len(replaced.replaced) == model.config.num_hidden_layers, replaced
    report("W4A16", model, options, baseline)
    for layer in model.model.layers:
        layer.mlp.activation_format = "nvfp4"
    report("W4A4", model, options, baseline)


class FirstToken(transformers.StoppingCriteria):
    """Notes when the first token is ready, which ends the prefill. It never stops a sequence."""

    time: float | None = None

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if self.time is None:
            tokens[0, -1].item()  # This waits for the device.
            self.time = time.perf_counter()
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)


def generate_speeds(model: Any, prompt: torch.Tensor, count: int, compiled: bool) -> tuple[float, float]:
    """Returns the tokens a second of prefill and of decoding, in one call of `generate`."""
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    if compiled:
        settings["cache_implementation"] = "static"
    if compiled and not prompt.is_cuda:  # transformers compiles by itself only on a GPU.
        settings["compile_config"] = config = transformers.CompileConfig(backend="aot_eager", mode=None)
        config._compile_all_devices = True
    first, mask, start = FirstToken(), torch.ones_like(prompt), time.perf_counter()
    tokens = model.generate(prompt, attention_mask=mask, stopping_criteria=[first], **settings).cpu()
    end = time.perf_counter()
    assert first.time is not None and tokens.shape[1] == prompt.shape[1] + count
    return prompt.numel() / (first.time - start), len(prompt) * (count - 1) / (end - first.time)


def median_speeds(models: list[Any], prompt: torch.Tensor, count: int, compiled: bool) -> list[list[float]]:
    """Returns each model's two speeds. The models take turns, since the host's speed drifts."""
    calls = [partial(generate_speeds, model, prompt, count, compiled) for model in models]
    stats = torch._dynamo.utils.counters["stats"]
    for call in calls:
        before = stats["unique_graphs"]
        for _ in range(_WARM_UPS):
            call()
        assert (stats["unique_graphs"] > before) == compiled, f"compiled={compiled} was not followed"
    rounds = [[call() for call in calls] for _ in range(_COMPILED_ROUNDS if compiled else _EAGER_ROUNDS)]
    torch.compiler.reset()  # Otherwise the next batch size would be compiled with dynamic shapes.
    return np.median(rounds, axis=0).tolist()


def loaded_in_4_bits(config: Any, device: str, folder: str) -> Any:
    model = float_model(config, device)
    nvfp4.torch.quantize_model(model)
    model.save_pretrained(folder)
    del model
    gc.collect()
    return nvfp4.torch.from_pretrained(folder, device_map=device)


def compare_generate(config: Any, options: argparse.Namespace, folder: str) -> None:
    """Holds both models at once, so that they can take turns."""
    device, models = options.device, {}
    print("| weights | GB by get_memory_footprint | GB held on the GPU |\n| --- | --- | --- |")
    # The 4-bit model comes first, so that its figure includes every workspace that a program would have.
    before = 0
    for name in "W4A16", "bf16":
        model = float_model(config, device) if name == "bf16" else loaded_in_4_bits(config, device, folder)
        model.generate(torch.ones(1, options.prompt, dtype=torch.int64, device=device), max_new_tokens=2)
        gc.collect()
        allocated = torch.cuda.memory_allocated() if device == "cuda" else 0
        held = f"{(allocated - before) / 1e9:.2f}" if device == "cuda" else "-"
        print(f"| {name} | {model.get_memory_footprint() / 1e9:.2f} | {held} |", flush=True)
        models[name], before = model, allocated

    print("\n| weights | mode | batch | prefill tokens/s | speed-up | decoded tokens/s | speed-up |")
    print("| --- " * 7 + "|")
    for mode, batch in itertools.product(("eager", "compiled"), options.batches):
        generator = torch.Generator().manual_seed(batch)
        prompt = torch.randint(config.vocab_size, (batch, options.prompt), generator=generator).to(device)
        names = "bf16", "W4A16"
        speeds = median_speeds([models[name] for name in names], prompt, options.tokens, mode == "compiled")
        for name, own in zip(names, speeds, strict=True):
            pairs = zip(own, speeds[0], strict=True)
            cells = " | ".join(f"{speed:.1f} | {speed / base:.2f}" for speed, base in pairs)
            print(f"| {name} | {mode} | {batch} | {cells} |", flush=True)


def float_model(config: Any, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--generate", choices=_SHAPES, help="times `generate` for a model of this shape")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--hidden", type=int, help="a multiple of 128")
    parser.add_argument("--intermediate", type=int, help="of the dense block, or of each expert")
    parser.add_argument("--vocabulary", type=int)
    parser.add_argument("--batches", type=int, nargs="+", help="by default 1 and 16, or 1 with --generate")
    parser.add_argument("--tokens", type=int, default=64, help="decoded for each sequence")
    parser.add_argument("--prompt", type=int, default=512, help="the tokens in each of generate's prompts")
    options = parser.parse_args(arguments)
    options.batches = options.batches or ([1] if options.generate else [1, 16])

    shape = _SHAPES[options.generate or "llama-3-8b"]
    sizes = {
        "num_hidden_layers": options.layers,
        "hidden_size": options.hidden,
        "vocab_size": options.vocabulary,
    }
    sizes["moe_intermediate_size" if "num_experts" in shape else "intermediate_size"] = options.intermediate
    config = transformers.AutoConfig.for_model(**shape | {key: size for key, size in sizes.items() if size})

    where = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{config.model_type} with {config.num_hidden_layers} layers\n")
    if options.generate:
        with tempfile.TemporaryDirectory() as folder:
            compare_generate(config, options, folder)
    else:
        compare_graphs(float_model(config, options.device), options)


if __name__ == "__main__":
    main()
