"""Splits a SwiGLU block over several processes, and checks the result against the whole block's.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py [--device cuda]

Each process holds some rows of gate and up, and the matching part of down's K. So the hidden values stay
where they are made, and one all-reduce adds the partial results.
"""

import argparse
import os

import torch
import torch.distributed as dist

import nvfp4.torch
from nvfp4 import QuantizedTensor

BLOCK = 16  # the number of values that share a scale in NVFP4


class ParallelMLP(torch.nn.Module):
    def __init__(
        self, gate: QuantizedTensor, up: QuantizedTensor, down: QuantizedTensor, device: torch.device
    ) -> None:
        super().__init__()

        def mine(q: QuantizedTensor, by: str) -> QuantizedTensor:
            return nvfp4.shard(q, dist.get_rank(), dist.get_world_size(), by=by, multiple_of=BLOCK)

        self.gate_up = nvfp4.torch.pack(mine(gate, "rows"), mine(up, "rows"), device=device)
        self.down = nvfp4.torch.pack(mine(down, "k"), device=device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Returns float32, so that the caller rounds the sum once. A bias of down is added after the sum."""
        partial = nvfp4.torch.mlp(x, self.gate_up, self.down, out_dtype=torch.float32, split_k=1)
        dist.all_reduce(partial)
        return partial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda takes a GPU a process")
    parser.add_argument("--init-method", default="env://", help="of torch.distributed")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("RANK and WORLD_SIZE are not set; start it with torchrun")
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if options.device == "cuda" else "gloo"
    dist.init_process_group(backend, options.init_method, rank=rank, world_size=world)

    torch.manual_seed(0)  # Every process makes the same tensors, as if it read them from one checkpoint.
    k, n = 256, 43 * BLOCK
    gate, up, down = (
        nvfp4.quantize(torch.randn(shape) / shape[1] ** 0.5) for shape in ((n, k), (n, k), (k, n))
    )
    x = torch.randn(8, k).to(device, torch.bfloat16)
    result = ParallelMLP(gate, up, down, device)(x)
    dist.destroy_process_group()

    # The hidden values have the same bits, so only the order of the last sum differs.
    w_gate_up, w_down = nvfp4.pack(gate, up, device=device), nvfp4.pack(down, device=device)
    whole = nvfp4.mlp(x, w_gate_up, w_down, out_dtype="float32", split_k=1)
    error = float((result - whole).abs().max() / whole.abs().max())
    print(f"rank {rank} of {world}: differs from the whole block by {error:.1e} of its largest value")
    if not error < 1e-5:
        raise SystemExit("that is more than float32 rounding explains")


if __name__ == "__main__":
    main()
