"""Compares the fused call at small M with the rate at which the card can read. It needs torch and triton."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda as tl_cuda

import nvfp4
from benchmarks.harness import (
    LAYERS,
    Call,
    checked,
    copies,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
)

TOKENS = (1, 8, 16)

_STREAM_BYTES = 2**31
_CTA_SHAPES = ((2048, 4), (4096, 4), (8192, 8), (16384, 8))  # the words and the warps of one CTA


@triton.jit
def _sum_words(words, sums, length, width: tl.constexpr, early: tl.constexpr):  # noqa: ANN001, ANN202
    if early:  # Read while the previous launch ends, as our kernels do.
        tl_cuda.gdc_launch_dependents()
    cta = tl.program_id(0)
    places = cta * width + tl.arange(0, width)
    values = tl.load(words + places, mask=places < length, other=0, eviction_policy="evict_first")
    total = tl.sum(values)
    if early:
        tl_cuda.gdc_wait()
    tl.store(sums + cta, total)


def random_words(nbytes: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (nbytes // 4,), dtype=torch.int32, device="cuda")


def readers(buffers: Sequence[torch.Tensor]) -> dict[str, list[Call]]:
    """Returns, for each shape of CTA, calls that read one buffer each.

    A checksum shows that they read all of it.
    """
    length = len(buffers[0])
    expected = int(buffers[0].sum())
    found: dict[str, list[Call]] = {}
    for (width, warps), early in product(_CTA_SHAPES, (False, True)):
        sums = buffers[0].new_zeros(triton.cdiv(length, width))
        launch = partial(_sum_words[(len(sums),)], num_warps=warps, launch_pdl=early)
        name = f"{width // 256} KB blocks{' with dependent launch' if early else ''}"
        found[name] = [partial(launch, words, sums, length, width, early) for words in buffers]
        found[name][0]()
        assert (int(sums.sum()) - expected) % 2**32 == 0, f"the checksum of {name} is wrong"
    return found


def _best_reader(buffers: Sequence[torch.Tensor]) -> tuple[str, list[Call]]:
    candidates = readers(buffers)
    times = microseconds(candidates, rounds=1)
    name = min(times, key=times.__getitem__)
    return name, candidates[name]


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=["8B", "70B"])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    torch.manual_seed(0)
    stream_name, stream = _best_reader([random_words(_STREAM_BYTES)])
    notes = [f"The stream is {_STREAM_BYTES / 1e9:.1f} GB, read in {stream_name}."]
    table_head(
        "layer",
        "M",
        "nvfp4, us",
        "its TB/s",
        "stream, TB/s",
        "share of it",
        "reading the layer, us",
        "share of its rate",
    )
    for layer in options.layers:
        k, n = LAYERS[layer]
        pair = random_weights(n, k)
        packed = packed_copies(*pair)
        nbytes = sum(q.codes.nbytes + q.scales.nbytes for q in pair)
        name, read = _best_reader([random_words(nbytes) for _ in copies(nbytes)])
        notes.append(f"The {layer} layer's codes and scales are {nbytes / 1e6:.1f} MB, read in {name}.")
        calls = {"stream": stream, "read": read}
        for m in options.tokens:
            x = gaussian(m, k)
            checked("gate_up_swiglu", x, packed[0])
            calls[str(m)] = [partial(nvfp4.gate_up_swiglu, x, w) for w in packed]
        times = microseconds(calls, options.rounds)
        peak = _STREAM_BYTES / times.pop("stream") / 1e6
        read_time = times.pop("read")
        for m, time in times.items():
            rate = nbytes / time / 1e6
            table_row(
                layer,
                m,
                time,
                f"{rate:.2f}",
                f"{peak:.2f}",
                f"{rate / peak:.1%}",
                read_time,
                f"{read_time / time:.1%}",
            )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
