"""Shows a small model's perplexity and a sample of its text, before and after `nvfp4 convert`.

The default text, perplexity.txt, was written by a language model for this benchmark.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import nvfp4.cli
import nvfp4.torch

_QUESTION = "Why is the sky blue?"


def report(name: str, model: Any, tokenizer: Any, ids: torch.Tensor, new_tokens: int) -> None:
    """Prints a model's row. The whole text is one sequence, and every token but the first is scored."""
    logits = model(ids[None]).logits[0, :-1].float()
    perplexity = torch.nn.functional.cross_entropy(logits, ids[1:]).exp()
    chat = [{"role": "user", "content": _QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(model.device), max_new_tokens=new_tokens, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"| {name} | {perplexity:.2f} | {' '.join(answer.split())} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"))
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(options.text.read_text("utf-8"))["input_ids"], device=options.device)
    with tempfile.TemporaryDirectory() as scratch:
        mlps, everything = Path(scratch, "mlps"), Path(scratch, "everything")
        for folder, include in (mlps, ["--include", "*.mlp"]), (everything, []):
            if status := nvfp4.cli.main(["convert", options.model, str(folder), "--quiet", *include]):
                raise SystemExit(status)

        print(f"\n{options.model}, {len(ids)} tokens, {options.device}, torch {torch.__version__}\n")
        print(f"| weights | perplexity | {_QUESTION} |\n| --- | --- | --- |")
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        report("bf16", model.to(options.device), tokenizer, ids, options.new_tokens)
        for name, folder, activation_format in (
            ("MLPs W4A16", mlps, None),
            ("MLPs W4A4", mlps, "nvfp4"),
            ("MLPs and attention W4A16", everything, None),
        ):
            model = nvfp4.torch.from_pretrained(
                folder, activation_format=activation_format, dtype=torch.bfloat16
            )
            assert all(isinstance(layer.mlp, nvfp4.torch.MLP) for layer in model.model.layers)
            report(name, model.to(options.device), tokenizer, ids, options.new_tokens)


if __name__ == "__main__":
    main()
