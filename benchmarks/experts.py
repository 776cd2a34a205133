"""Grouped calls against Humming, and the whole `moe` call. Needs torch, triton and humming-kernels."""

from functools import partial
from typing import NamedTuple

import torch

import nvfp4
from benchmarks import peers
from benchmarks.harness import gaussian, microseconds, packed_copies, random_weights, table_head, table_row

_PEER_TOLERANCE = 0.01  # relative L2; it rounds gate and up to bfloat16


class Model(NamedTuple):
    experts: int
    k: int
    n: int
    top_k: int


MODELS = {"Qwen3-30B-A3B": Model(128, 2048, 768, 8), "DeepSeek-like": Model(32, 7168, 2048, 8)}
# Tokens, and the exponent of a Zipf law over the experts.
CASES = {
    "Qwen3-30B-A3B": [(16, 0), (256, 0), (4096, 0), (256, 1), (4096, 1)],
    "DeepSeek-like": [(16, 0), (1024, 0)],
}


def _stack(q: nvfp4.QuantizedTensor, experts: int) -> nvfp4.QuantizedTensor:
    return nvfp4.QuantizedTensor(
        *(part.unflatten(0, (experts, -1)) for part in (q.codes, q.scales)), q.global_scale
    )


def time_model(name: str) -> None:
    experts, k, n, top_k = MODELS[name]
    pair = [_stack(q, experts) for q in random_weights(experts * n, k)]
    firsts = packed_copies(*pair)
    down = _stack(*random_weights(experts * k, n, 1), experts)
    seconds, humming = [nvfp4.pack(down) for _ in firsts], peers.humming_experts(peers.stacked(*pair))
    for tokens, skew in CASES[name]:
        odds = torch.arange(1, experts + 1, device="cuda").float() ** -skew
        ids, x = odds.expand(tokens, -1).multinomial(top_k).int(), gaussian(tokens, k)
        weights, order = torch.rand(tokens, top_k, device="cuda"), ids.flatten().argsort(stable=True)
        groups = {"expert_offsets": ids.flatten().bincount(minlength=experts).cumsum(0).int()}
        rows = x[order // top_k]

        hidden = nvfp4.gate_up_swiglu(rows, firsts[0], **groups)
        report = nvfp4.verify(rows, firsts[0], result=hidden, rows=[0, len(rows) // 2, -1], **groups)
        assert report, report
        calls = {"grouped": humming("grouped_contiguous", rows, ids), "indexed": humming("indexed", x, ids)}
        for result in (calls["grouped"][0](), calls["indexed"][0]()[order]):
            error = (result - hidden).float().norm() / hidden.float().norm()
            assert error < _PEER_TOLERANCE, f"Humming is off by {error}"

        calls["ours"] = [partial(nvfp4.gate_up_swiglu, rows, w, **groups) for w in firsts]
        calls["products"] = [
            partial(nvfp4.mlp, rows, *w, **groups) for w in zip(firsts, seconds, strict=True)
        ]
        calls["moe"] = [partial(nvfp4.moe, x, *w, ids, weights) for w in zip(firsts, seconds, strict=True)]
        grouped, indexed, ours, products, whole = microseconds(calls).values()
        ratios = f"{min(grouped, indexed) / ours:.2f}", whole, f"{1 - products / whole:.0%}"
        table_row(name, tokens, "Zipf" if skew else "uniform", ours, grouped, indexed, *ratios)


def main() -> None:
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
    for name in MODELS:
        time_model(name)


if __name__ == "__main__":
    main()
