"""Seeded matrices on which quantizers are likely to part ways."""

import ml_dtypes
import numpy as np
import torch
from bitsandbytes.functional import get_4bit_type

from nvfp4 import reference
from tests.support import E2M1

ROWS, K = 126, 128  # There is a row for each pair of neighbouring E4M3 scales.
NAMES = [
    *("gaussian", "heavy_tailed", "zero_blocks", "scale_underflow", "tiny", "huge", "every_magnitude"),
    *("code_ties", "scale_ties", "mxfp4_ties", "nf4_ties"),
    *("inexact_code_ties", "inexact_scale_ties", "inexact_nf4_ties"),
]


def midpoints(values):
    values = np.float64(values)
    return (values[:-1] + values[1:]) / 2


def nudged(x, rng, dtype):
    """Half the values stay, and the others move to a neighbour in `dtype`."""
    x = x.astype(dtype)
    bits = x.view(f"i{x.itemsize}")
    return (bits + (rng.choice([-1, 0, 0, 1], x.shape) * (x != 0)).astype(bits.dtype)).view(dtype)


def on_ties(rng, dtype, ties, largest, steps):
    """Every run of 16 holds the largest code, so that a row has the same step for any block size."""
    x = nudged(rng.choice(ties, (ROWS, K)) * steps[:, None], rng, dtype)
    x[:, ::16] = largest * steps[:, None]
    return x


def matrix(name, dtype):
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    normal, powers = rng.standard_normal((ROWS, K)), np.ldexp(1.0, np.arange(ROWS) % 16 - 8)
    scales = reference.decode_e4m3(np.arange(ROWS + 1))
    code_ties = np.concatenate([midpoints(E2M1[:8]), midpoints(E2M1[8:])])
    # A global scale of 1 keeps a tie exact. Under any other, the order of the operations decides it.
    factor = 0.0137 if name.startswith("inexact") else 1
    match name.removeprefix("inexact_"):
        case "gaussian":
            x = normal
        case "heavy_tailed":
            x = rng.standard_t(2, (ROWS, K))
        case "code_ties":
            x = on_ties(rng, dtype, code_ties, 6, scales[1:] * factor)
        case "scale_ties":
            x = rng.uniform(-5, 5, (ROWS, K)) * midpoints(scales)[:, None] * factor
            x[:, ::16] = nudged(np.outer(midpoints(scales), [6 * factor] * (K // 16)), rng, dtype)
            x[0, 0] = 6 * 448 * factor
        case "mxfp4_ties":
            x = on_ties(rng, dtype, code_ties[np.abs(code_ties) < 4], 3, powers)
            x[:, ::32] = nudged(rng.choice([4, 6, 7], (ROWS, K // 32)) * powers[:, None], rng, dtype)
        case "nf4_ties":
            x = on_ties(rng, dtype, midpoints(get_4bit_type("nf4", "cpu").tolist()), 1, powers * factor)
        case "zero_blocks":
            x = normal * rng.integers(0, 2, (ROWS, 2)).repeat(64, 1) * (rng.random((ROWS, K)) < 0.9)
        case "scale_underflow":
            x = normal * np.logspace(-8, 1, ROWS)[:, None]
        case "tiny":
            x = normal * max(float(limits.tiny), 1e-32)
        case "huge":
            x = normal / np.abs(normal).max() * float(limits.max)
        case "every_magnitude":
            exponents = np.linspace(limits.minexp - limits.nmant, limits.maxexp - 4, ROWS).astype(int)
            x = np.ldexp(normal, exponents[:, None])
    return torch.from_numpy(x.astype(dtype).astype(np.float32)).to(getattr(torch, dtype))
