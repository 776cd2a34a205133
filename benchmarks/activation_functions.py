"""Times GeGLU and squared ReLU against SwiGLU on the same GEMM. Needs torch.

Squared ReLU takes gate and up stacked as one weight, so it stores twice as many results. `gemm` with no
activation on that weight is timed beside it.
"""

from functools import partial

import torch

import nvfp4
from benchmarks.harness import (
    LAYERS,
    TOKENS,
    checked,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
)

CALLS = {
    "SwiGLU": ("gate_up_swiglu", {}),
    "GeGLU": ("gate_up_geglu", {}),
    "squared ReLU": ("gemm", {"activation": "relu2"}),
    "no activation": ("gemm", {}),
}


def main() -> None:
    parser = parser_with_rounds(__doc__, rounds=5)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    torch.manual_seed(0)
    table_head("layer", "M", *CALLS)
    for layer in options.layers:
        k, n = LAYERS[layer]
        pairs, singles = packed_copies(*random_weights(n, k)), packed_copies(*random_weights(2 * n, k, 1))
        for m in options.tokens:
            x, calls = gaussian(m, k), {}
            for name, (op, chosen) in CALLS.items():
                packed = singles if op == "gemm" else pairs
                checked(op, x, packed[0], column_step=199, **chosen)
                calls[name] = [partial(getattr(nvfp4, op), x, w, **chosen) for w in packed]
            swiglu, *others = microseconds(calls, options.rounds).values()
            table_row(layer, m, swiglu, *(f"{time / swiglu - 1:+.1%}" for time in others))


if __name__ == "__main__":
    main()
