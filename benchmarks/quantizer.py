"""Times `quantize` to NVFP4 with each recipe, against gemlite's Triton kernel, and then its search.

It needs torch, triton and gemlite.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import nvfp4
from benchmarks.harness import (
    gaussian,
    microseconds,
    parser_with_rounds,
    relative_error,
    table_head,
    table_row,
)
from nvfp4.reference.recipes import RECIPES

SIZE = 8192

_AMAX = 6.0
_GLOBAL_SCALE = _AMAX / (6 * 448)
_CHECKED_ROWS = slice(None, None, 127)
_TOLERANCE = 0.1  # This is a relative L2 error. Rounding Gaussian data to NVFP4 costs 0.095.


def ours(x: torch.Tensor, recipe: str, method: str = "nearest") -> Callable[[torch.Tensor], Any]:
    """Returns our quantizer, after checking that it gives the oracle's bytes on some rows of x."""
    quantize = partial(nvfp4.quantize, recipe=recipe, method=method, amax=_AMAX)
    found, expected = quantize(x), quantize(x[_CHECKED_ROWS].cpu())
    assert torch.equal(found.codes[_CHECKED_ROWS].cpu(), expected.codes), f"{recipe}: the codes differ"
    assert torch.equal(found.scales[_CHECKED_ROWS].cpu(), expected.scales), f"{recipe}: the scales differ"
    return quantize


def gemlite(x: torch.Tensor) -> Callable[[torch.Tensor], Any]:
    """Returns gemlite's quantizer, after a first call in which it tunes itself.

    It rounds ties in its own way, so its values are checked and not its bytes.
    """
    from gemlite.quant_utils import scale_activations_nvfp4

    quantize = partial(scale_activations_nvfp4, meta_scale=torch.tensor([1 / _GLOBAL_SCALE], device="cuda"))
    codes, scales = (part.view(torch.uint8)[_CHECKED_ROWS].cpu() for part in quantize(x)[:2])
    values = nvfp4.dequantize(nvfp4.QuantizedTensor(codes, scales, _GLOBAL_SCALE))
    error = relative_error(values, x[_CHECKED_ROWS].cpu())
    assert error < _TOLERANCE, f"gemlite is off by {error:.2g}"
    return quantize


def main() -> None:
    options = parser_with_rounds(__doc__).parse_args()
    torch.manual_seed(0)
    xs = [gaussian(SIZE, SIZE) for _ in range(3)]
    quantizers = {"gemlite": gemlite(xs[0])} | {f"`{recipe}`": ours(xs[0], recipe) for recipe in RECIPES}
    calls = {name: [partial(quantize, x) for x in xs] for name, quantize in quantizers.items()}
    times = microseconds(calls, options.rounds)
    moved = xs[0].nbytes + SIZE * SIZE * 9 // 16
    table_head(f"{SIZE} x {SIZE} bfloat16, scale given", "us", "TB/s read and written", "over gemlite")
    for name, time in times.items():
        table_row(name, time, f"{moved / time / 1e6:.2f}", f"{times['gemlite'] / time:.2f}")

    weights = [gaussian(14336, 4096) for _ in range(3)]
    methods = {method: ours(weights[0], "compressed_tensors", method) for method in ("nearest", "search")}
    calls = {name: [partial(quantize, w) for w in weights] for name, quantize in methods.items()}
    table_head("14336 x 4096 bfloat16, scale given", "us")
    for name, time in microseconds(calls, options.rounds).items():
        table_row(name, time)


if __name__ == "__main__":
    main()
