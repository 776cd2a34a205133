"""Generates text with a model whose feed-forward blocks are divided among several processes.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py CHECKPOINT [--device cuda]

Every process runs the whole loop on the same tokens, and one all-reduce in each block adds their parts.
"""

import argparse

import torch.distributed as dist
import transformers

import nvfp4.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "checkpoint", help="a folder or a Hugging Face name, with 4-bit weights and a tokenizer"
    )
    parser.add_argument("--parallel", choices=("tensor", "expert"), default="tensor")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda takes a GPU a process")
    parser.add_argument("--prompt", default="The capital of France is")
    options = parser.parse_args()

    model = nvfp4.torch.from_pretrained(
        options.checkpoint, parallel=options.parallel, device_map=options.device
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.checkpoint)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    # Greedy decoding keeps the processes on the same tokens. To sample, give them all one seed.
    tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    megabytes = model.get_memory_footprint() / 1e6
    print(f"rank {dist.get_rank()} holds {megabytes:.0f} MB: {tokenizer.decode(tokens[0])!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
