"""The fused call with each type of x, and bfloat16 results. Quantizing x is not timed. Needs torch."""

from functools import partial

import torch

import nvfp4
from benchmarks.harness import (
    LAYERS,
    checked,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
)

TOKENS = (1, 16, 64, 128, 256, 2048)
TYPES = {"bfloat16": torch.Tensor.bfloat16, "float16": torch.Tensor.half, "NVFP4": nvfp4.quantize}


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    torch.manual_seed(0)
    table_head("layer", "M", *(f"{name} x" for name in TYPES), "float16 less bfloat16", "NVFP4 less bfloat16")
    for layer in options.layers:
        k, n = LAYERS[layer]
        packed = packed_copies(*random_weights(n, k))
        for m in options.tokens:
            values, calls = gaussian(m, k), {}
            for name, convert in TYPES.items():
                x = convert(values)
                checked("gate_up_swiglu", x, packed[0], column_step=199, out_dtype="bfloat16")
                calls[name] = [partial(nvfp4.gate_up_swiglu, x, w, out_dtype="bfloat16") for w in packed]
            base, *others = microseconds(calls, options.rounds).values()
            table_row(
                layer, m, base, *others, *(f"{time - base:+.1f} ({time / base - 1:+.1%})" for time in others)
            )


if __name__ == "__main__":
    main()
