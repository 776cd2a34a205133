"""Times the fused call on each format of weights, and bitsandbytes on NF4.

It needs torch, triton and bitsandbytes.
"""

from functools import partial

import torch

import nvfp4
from benchmarks import peers
from benchmarks.harness import (
    LAYERS,
    check_peer,
    gaussian,
    microseconds,
    packed_copies,
    random_weights,
    table_head,
    table_row,
)

_FORMATS = ("nvfp4", "mxfp4", "fp4", "nf4")


def time_layer(name: str) -> None:
    k, n = LAYERS[name]
    pairs = {format: random_weights(n, k, format=format) for format in _FORMATS}
    packed = {format: packed_copies(*pair) for format, pair in pairs.items()}
    peer = peers.bitsandbytes_nf4(peers.stacked(*pairs["nf4"]))
    for m in (1, 16, 128, 2048):
        x = gaussian(m, k)
        calls = {format: [partial(nvfp4.gate_up_swiglu, x, w) for w in packed[format]] for format in _FORMATS}
        for format in _FORMATS:
            report = nvfp4.verify(x, packed[format][0], rows=[0, m - 1], cols=slice(None, None, 97))
            assert report, report
        calls["peer"] = peer(x)
        check_peer("bitsandbytes", calls["peer"][0](), calls["nf4"][0]())
        times = microseconds(calls)
        ratios = times["nvfp4"] / times["mxfp4"], times["peer"] / times["nf4"]
        table_row(name, m, *times.values(), *(f"{ratio:.2f}" for ratio in ratios))


def main() -> None:
    torch.manual_seed(0)
    table_head("layer", "M", *_FORMATS, "bitsandbytes", "mxfp4 over nvfp4", "nf4 over bitsandbytes")
    for name in ("1.5B", "8B"):
        time_layer(name)


if __name__ == "__main__":
    main()
