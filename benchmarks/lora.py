"""Times a LoRA step on Llama-3-8B-shaped layers, on our 4-bit weights and on bitsandbytes' NF4.

A step is the forward pass, the backward pass and AdamW, with peft adapting all seven projections. The weights
are random, and the vocabulary is tiny so that the head, which is the same for all, does not hide the layers.
The contenders take short turns, since the host's speed drifts, and each one's peak memory leaves out what the
others hold. It needs peft and bitsandbytes.

With `--device cpu` and small sizes the same steps run, and no memory is measured.
"""

import argparse
import gc
import itertools
import math
import statistics
import tempfile
import time
from collections import defaultdict
from typing import Any

import peft
import torch
import transformers

import nvfp4.torch
from benchmarks.harness import parser_with_rounds, table_row

_BASELINE = "bitsandbytes"
_VOCABULARY = 256
_WARM_UPS = 3


def load(folder: str, weights: str, device: str) -> Any:
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": device}
    if weights == _BASELINE:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    if weights != _BASELINE:
        nvfp4.torch.quantize_model(model, format=weights)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def measure(model: Any, tokens: int, steps: int) -> tuple[float, float, float]:
    """Returns a step's median milliseconds, the peak gigabytes on a GPU, and the last loss."""
    on_gpu = model.device.type == "cuda"
    ids = torch.randint(_VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0)).to(model.device)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=1e-5, fused=True)
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(_WARM_UPS + steps):
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last = loss.item()  # This waits for all that is on the stream.
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else math.nan
    return 1e3 * statistics.median(times[_WARM_UPS:]), peak, last


def _allocated_gigabytes() -> float:
    gc.collect()
    return torch.cuda.memory_allocated() / 1e9


def _options(argv: list[str] | None) -> argparse.Namespace:
    parser, contenders = parser_with_rounds(__doc__, rounds=21), [_BASELINE, "nvfp4", "nf4", "mxfp4"]
    parser.add_argument("--weights", nargs="+", choices=contenders, default=contenders[:3])
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096])
    for name, default in ("layers", 8), ("hidden", 4096), ("intermediate", 14336), ("steps", 10):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    options = _options(argv)
    config = transformers.LlamaConfig(
        num_hidden_layers=options.layers,
        hidden_size=options.hidden,
        intermediate_size=options.intermediate,
        vocab_size=_VOCABULARY,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    models, held = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device(options.device):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                folder
            )
        for weights in options.weights:
            before = _allocated_gigabytes()
            models[weights] = load(folder, weights, options.device)
            held[weights] = _allocated_gigabytes() - before
    found = defaultdict(list)
    for tokens, weights in itertools.product(options.tokens, options.weights * options.rounds):
        ms, peak, loss = measure(models[weights], tokens, options.steps)
        found[tokens, weights].append((ms, peak - sum(held.values()) + held[weights], loss))

    card = torch.cuda.get_device_name() if options.device.startswith("cuda") else options.device
    print(f"\n{card}, torch {torch.__version__}, peft {peft.__version__}, {options.layers} layers\n")
    table_row("tokens", "weights", "ms a step", f"speed over {options.weights[0]}", "peak GB", "loss")
    table_row(*["---"] * 6)
    medians = {case: [*map(statistics.median, zip(*rounds, strict=True))] for case, rounds in found.items()}
    for tokens in options.tokens:
        for weights in options.weights:
            (ms, peak, loss), first = medians[tokens, weights], medians[tokens, options.weights[0]][0]
            table_row(tokens, weights, ms, f"{first / ms:.2f}", f"{peak:.2f}", f"{loss:.3f}")


if __name__ == "__main__":
    main()
