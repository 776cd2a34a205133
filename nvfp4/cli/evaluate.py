"""Measure what quantization has cost a model, on a text."""

import json
from pathlib import Path

from nvfp4.cli.model_options import torch_commands

# Each kind of arithmetic has its options for `nvfp4.torch.from_pretrained`.
COMPUTE = {"w4a16": {}, "w4a4": {"activation_format": "nvfp4"}, "fp8": {"compute": "fp8"}}


def run(
    model: str, reference: str, text: Path, compute: str, context: int, device: str | None, as_json: bool
) -> int:
    found = torch_commands().evaluate(model, reference, text, context, device, **COMPUTE[compute])
    if as_json:
        settings = {"model": model, "reference": reference, "compute": compute, "context": context}
        print(json.dumps(settings | found, indent=2))
    else:
        print(
            f"{model} as {compute.upper()}, on {found['tokens']:,} tokens\n"
            f"perplexity       {found['perplexity']:.2f}, against {found['reference_perplexity']:.2f}\n"
            f"KL divergence    {found['kl']:.4f}\n"
            f"top-1 agreement  {found['top1_agreement']:.1%}"
        )
    return 0
