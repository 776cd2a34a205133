"""Times NVFP4 results from the epilogue against bfloat16 ones that are quantized later. It needs torch."""

from functools import partial

import torch

import nvfp4
from benchmarks.harness import (
    LAYERS,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
)

_GLOBAL_SCALE = 0.004


def afterwards(x: torch.Tensor, w: nvfp4.PackedWeights) -> nvfp4.QuantizedTensor:
    return nvfp4.quantize(nvfp4.gate_up_swiglu(x, w), global_scale=_GLOBAL_SCALE)


def main() -> None:
    rounds = parser_with_rounds(__doc__, rounds=5).parse_args().rounds
    torch.manual_seed(0)
    options = {"out_dtype": "nvfp4", "out_global_scale": _GLOBAL_SCALE}
    table_head("layer", "M", "from the epilogue", "bfloat16, then quantize", "speed-up")
    for name in ("1.5B", "8B"):
        k, n = LAYERS[name]
        packed = packed_copies(*random_weights(n, k))
        for m in (1, 16, 128, 2048):
            x = gaussian(m, k)
            report = nvfp4.verify(x, packed[0], rows=[0, m - 1], cols=slice(None, None, 997), **options)
            assert report, report
            paths = {"fused": partial(nvfp4.gate_up_swiglu, **options), "separate": afterwards}
            fused, separate = microseconds(
                {label: [partial(path, x, w) for w in packed] for label, path in paths.items()}, rounds
            ).values()
            table_row(name, m, fused, separate, f"{separate / fused:.3f}")


if __name__ == "__main__":
    main()
