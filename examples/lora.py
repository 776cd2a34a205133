"""Trains a LoRA adapter on frozen 4-bit weights, saves it and loads it again. It needs peft.

    nvfp4 convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4 --method search
    python examples/lora.py smollm2-nvfp4 benchmarks/perplexity.txt smollm2-adapter

The losses are on the training text itself, so they show that the adapter learns, and not that it generalizes.
"""

import argparse
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import nvfp4.torch


@torch.no_grad()
def mean_loss(model: Any, batches: list[torch.Tensor]) -> float:
    return sum(float(model.eval()(ids, labels=ids).loss) for ids in batches) / len(batches)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "checkpoint", help="a folder or a Hugging Face name, with 4-bit weights and a tokenizer"
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("adapter", help="the folder to save the adapter in")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--context", type=int, default=256, help="tokens in each step")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.checkpoint)
    tokens = tokenizer(options.text.read_text("utf-8-sig"), return_tensors="pt")["input_ids"]
    batches = [ids for ids in tokens.to(options.device).split(options.context, 1) if ids.shape[1] > 1]
    if not batches:
        parser.error(f"{options.text} has too little text to train on")

    torch.manual_seed(0)
    model = nvfp4.torch.from_pretrained(options.checkpoint, device_map=options.device)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.print_trainable_parameters()
    print(f"loss before training: {mean_loss(model, batches):.4f}")

    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=1e-3)
    for step, ids in enumerate(islice(cycle(batches), options.steps), 1):
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: {loss.item():.4f}", flush=True)
    print(f"loss after training: {mean_loss(model, batches):.4f}")

    model.save_pretrained(options.adapter)
    model = nvfp4.torch.from_pretrained(options.checkpoint, device_map=options.device)
    model = peft.PeftModel.from_pretrained(model, options.adapter)
    print(f"loss after reloading: {mean_loss(model, batches):.4f}")


if __name__ == "__main__":
    main()
