"""Times the fused call against two `gemm` calls and an activation kernel with the same arithmetic.

It needs torch.
"""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import nvfp4
from benchmarks.harness import gaussian, microseconds, packed_copies, random_weights, table_head, table_row
from nvfp4.cuda_kernels.common.elementwise import Block, item_index, make_load_block, make_store_block
from nvfp4.cuda_kernels.numerics.activations import plain_swiglu
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.runtime.device import Grid
from nvfp4.cuda_kernels.runtime.gpu import get_gpu
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map
from nvfp4.cuda_kernels.runtime.signature import U64, KernelSpec, Pointer
from nvfp4.reference.arrays import ceil_div

M, K, N = 2048, 1536, 8960


class Arguments(NamedTuple):
    gate: Pointer
    up: Pointer
    out: Pointer
    blocks: U64  # the number of 16-value blocks


@dataclass(frozen=True)
class Activation(KernelSpec):
    dtype: str
    # The kernel cache does not watch this file, so its hash is made part of the spec.
    source: str = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    builder = "benchmarks.fusion:build"
    arguments = Arguments

    @property
    def name(self) -> str:
        return f"swiglu_{self.dtype}"


@device
def _activate(i: int, gate: Block, up: Block) -> float:
    return plain_swiglu(gate[i], up[i])


def build(spec: Activation, target: str) -> DeviceFunction:
    load, activate, store = (
        make_load_block(spec.dtype),
        static_map(16, _activate),
        make_store_block("bfloat16"),
    )

    def kernel(args: Arguments) -> None:
        threads.follow_previous_kernel()
        index = item_index()
        if index < args.blocks:
            store(args.out, index, activate(load(args.gate, index), load(args.up, index)))

    return kernel


def separate(x: torch.Tensor, weights: tuple[nvfp4.PackedWeights, ...], dtype: str) -> torch.Tensor:
    gate, up = (nvfp4.gemm(x, w, out_dtype=dtype, split_k=1) for w in weights)
    out = x.new_empty(M, N)
    spec = Activation(dtype)
    arguments = Arguments(gate.data_ptr(), up.data_ptr(), out.data_ptr(), M * N // 16)
    ctas = ceil_div(arguments.blocks, spec.threads)
    stream = torch.cuda.current_stream().cuda_stream
    get_gpu(x.device.index).launch(spec, arguments, Grid(ctas, dependent=True), stream)
    return out


def time_format(format: str) -> None:
    x = gaussian(M, K)
    gate, up = random_weights(N, K, format=format)
    pairs = packed_copies(gate, up)
    singles = [(nvfp4.pack(gate), nvfp4.pack(up)) for _ in pairs]
    contenders = {"fused": [partial(nvfp4.gate_up_swiglu, x, w, split_k=1) for w in pairs]}
    for dtype in ("float32", "bfloat16"):
        contenders[f"separate, {dtype} intermediates"] = [
            partial(separate, x, weights, dtype) for weights in singles
        ]
    times = microseconds(contenders, rounds=5)
    fused = contenders["fused"][0]().view(torch.int16)
    for name, calls in contenders.items():
        differing = int((calls[0]().view(torch.int16) != fused).sum())
        table_row(
            format, name, times[name], f"{times[name] / times['fused']:.2f}", f"{differing:,} of {M * N:,}"
        )


def main() -> None:
    torch.manual_seed(0)
    table_head("weights", "path", "us", "time over fused", "values that differ from fused")
    for format in ("nvfp4", "nf4"):
        time_format(format)


if __name__ == "__main__":
    main()
