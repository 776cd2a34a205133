"""Times grouped calls against Humming, and times the whole `moe` call.

It needs torch, triton and humming-kernels.
"""

from functools import partial
from typing import NamedTuple

import torch

import nvfp4
from benchmarks import peers
from benchmarks.harness import (
    check_peer,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
)


class Model(NamedTuple):
    experts: int
    k: int
    n: int
    top_k: int


MODELS = {"Qwen3-30B-A3B": Model(128, 2048, 768, 8), "DeepSeek-like": Model(32, 7168, 2048, 8)}
# Each case gives the number of tokens, and the exponent of a Zipf law that spreads them over the experts.
CASES = {
    "Qwen3-30B-A3B": [(16, 0), (256, 0), (4096, 0), (256, 1), (4096, 1)],
    "DeepSeek-like": [(16, 0), (1024, 0)],
}


def _stack(q: nvfp4.QuantizedTensor, experts: int) -> nvfp4.QuantizedTensor:
    return nvfp4.QuantizedTensor(
        *(part.unflatten(0, (experts, -1)) for part in (q.codes, q.scales)), q.global_scale
    )


def random_experts(name: str) -> list[nvfp4.QuantizedTensor]:
    """Returns random stacks of gate, up and down weights in the shapes of the model `name`."""
    experts, k, n, _ = MODELS[name]
    return [_stack(q, experts) for q in (*random_weights(experts * n, k), *random_weights(experts * k, n, 1))]


def time_model(name: str, rounds: int = 3, uniform: bool = False) -> None:
    experts, k, _, top_k = MODELS[name]
    *pair, down = random_experts(name)
    firsts = packed_copies(*pair)
    seconds = [nvfp4.pack(down) for _ in firsts]
    humming = peers.humming_experts(peers.stacked(*pair))
    for tokens, skew in CASES[name]:
        if uniform and skew:
            continue
        odds = torch.arange(1, experts + 1, device="cuda").float() ** -skew
        ids = odds.expand(tokens, -1).multinomial(top_k).int()
        x = gaussian(tokens, k)
        weights = torch.rand(tokens, top_k, device="cuda")
        order = ids.flatten().argsort(stable=True)
        groups = {"expert_offsets": ids.flatten().bincount(minlength=experts).cumsum(0).int()}
        rows = x[order // top_k]

        hidden = nvfp4.gate_up_swiglu(rows, firsts[0], **groups)
        report = nvfp4.verify(rows, firsts[0], result=hidden, rows=[0, len(rows) // 2, -1], **groups)
        assert report, report
        calls = {"grouped": humming("grouped_contiguous", rows, ids), "indexed": humming("indexed", x, ids)}
        for result in (calls["grouped"][0](), calls["indexed"][0]()[order]):
            check_peer("Humming", result, hidden)

        calls["ours"] = [partial(nvfp4.gate_up_swiglu, rows, w, **groups) for w in firsts]
        calls["gemms"] = [partial(nvfp4.mlp, rows, *w, **groups) for w in zip(firsts, seconds, strict=True)]
        calls["moe"] = [partial(nvfp4.moe, x, *w, ids, weights) for w in zip(firsts, seconds, strict=True)]
        grouped, indexed, ours, gemms, whole = microseconds(calls, rounds).values()
        ratios = f"{min(grouped, indexed) / ours:.2f}", whole, f"{1 - gemms / whole:.0%}"
        table_row(name, tokens, "Zipf" if skew else "uniform", ours, grouped, indexed, *ratios)


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--uniform", action="store_true", help="leave out the skewed routings")
    options = parser.parse_args()
    torch.manual_seed(0)
    names = (
        "nvfp4",
        "Humming grouped",
        "Humming indexed",
        "speed-up",
        "whole moe",
        "of it routing and combining",
    )
    table_head("model", "tokens", "routing", *names)
    for name in options.models:
        time_model(name, options.rounds, options.uniform)


if __name__ == "__main__":
    main()
