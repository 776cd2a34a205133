"""Defines the cases for an NVFP4 quantizer. All but the last hold for every recipe."""

from dataclasses import replace
from typing import Any

import numpy as np

from nvfp4.reference.formats import BLOCK
from nvfp4.reference.quantization import dequantize, quantize
from nvfp4.reference.tensor import QuantizedTensor, tensor_to_numpy
from nvfp4.testing._rules import Rules
from nvfp4.testing._trial import NonconformanceError, Trial, require_same_bits

RULES = Rules()

_GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_TIES = (_GRID[:-1] + _GRID[1:]) / 2


def _filled(t: Trial, blocks: Any) -> np.ndarray:
    """Pads each block with zeros, and repeats the blocks to fill a shape that the quantizer allows."""
    m, _, k = t.declared.fit(len(blocks), 1, BLOCK)
    padded = [np.pad(np.asarray(block, np.float64), (0, BLOCK - len(block))) for block in blocks]
    return np.resize(padded, (m, k))


def _quantized(t: Trial, values: np.ndarray, **options: Any) -> QuantizedTensor:
    q = t.kernel(t.library.move(values.astype(t.declared.x_type)), **options)
    if not isinstance(q, QuantizedTensor) or (q.format, q.shape) != ("nvfp4", values.shape):
        raise NonconformanceError(
            f"The result is {q if isinstance(q, QuantizedTensor) else type(q).__name__}, "
            f"but must be an NVFP4 QuantizedTensor of shape {values.shape}, with unswizzled scales."
        )
    return tensor_to_numpy(q)


def _require_values(t: Trial, blocks: Any, decoded: Any, global_scale: float = 1.0) -> None:
    """Requires `blocks` to decode to `decoded` once quantized, but for zero's sign, where recipes differ."""
    got = dequantize(_quantized(t, _filled(t, blocks), global_scale=global_scale)) + np.float32(0)
    require_same_bits(got, _filled(t, decoded).astype(np.float32) + np.float32(0), "Once decoded")


@RULES.add()
def exact_values(t: Trial) -> None:
    """Values that NVFP4 holds come back as they were, the even one of each pair from the low nibble."""
    blocks = [t.rng.permutation([*_GRID, *-_GRID]) * 2.0 ** (i % 11 - 5) for i in range(130)]
    _require_values(t, blocks, blocks)


@RULES.add()
def ties(t: Trial) -> None:
    """A value halfway between two codes takes the even one, and its neighbours take the nearer."""
    blocks = [_TIES, _TIES * (1 - 2.0**-6), _TIES * (1 + 2.0**-6)]
    decoded = [np.array([0, 1, 1, 2, 2, 4, 4]), _GRID[:-1], _GRID[1:]]
    signed = [[[6, *half, *-half] for half in some] for some in (blocks, decoded)]
    _require_values(t, signed[0], signed[1])


@RULES.add()
def rounded_scale(t: Trial) -> None:
    """Codes are chosen under the scale as it is stored: 6.3 / 6 rounds to 1, so 1.3 becomes 1.5."""
    _require_values(t, [[6.3, 1.3]], [[6, 1.5]])


@RULES.add()
def scale_overflow(t: Trial) -> None:
    """A scale beyond 448 saturates, and does not become NaN."""
    _require_values(t, [[3000, 448], [-60000, 448]], [[2688, 448], [-2688, 448]])


@RULES.add()
def zero_block(t: Trial) -> None:
    """A block of zeros decodes to zeros, with no NaN from 0 / 0."""
    _require_values(t, [[0], [6, 1]], [[0], [6, 1]])


@RULES.add()
def given_global(t: Trial) -> None:
    """A given global scale brings values into the range of the block scales."""
    blocks = [_GRID * 2.0**12, -_GRID * 2.0**3]
    _require_values(t, blocks, blocks, 64.0)


@RULES.add("amax")
def zero_tensor(t: Trial) -> None:
    """A maximum of zero still gives a usable global scale, and zeros back."""
    zeros = _filled(t, [[0]] * 4).astype(np.float32)
    require_same_bits(dequantize(_quantized(t, zeros)) + np.float32(0), zeros, "Once decoded")


@RULES.add("nan")
def nan_stays_in_its_row(t: Trial) -> None:
    """Rows of NaN or Inf change no other row, not even through the tensor's maximum."""
    m, _, k = t.declared.fit(6, 1, 64)
    values = t.values(m, k)
    decoded = []
    for options in (
        [{"global_scale": 2.0**-8}, {}] if "amax" in t.declared.supports else [{"global_scale": 1.0}]
    ):
        for filling in ((0, 0), (np.nan, np.inf)):
            values[1], values[3] = filling
            decoded.append(dequantize(_quantized(t, values, **options))[::2])
        require_same_bits(decoded[-1], decoded[-2], "In the even rows, beside NaN and Inf in place of zeros")


@RULES.add(when=lambda d: d.recipe is not None)
def recipe_bytes(t: Trial) -> None:
    """The bytes are the recipe's own, where dividing differs from multiplying by a reciprocal, too."""
    m, _, k = t.declared.fit(130, 1, 80)
    values = t.values(m, k).astype("bfloat16").astype(np.float32)  # Values with few bits give many ties.
    values[0, : 2 * BLOCK] = np.pad([11.25, 2.34375, -0.0], (0, 2 * BLOCK - 3))
    values[1] *= 2.0**-8
    x = values.astype(t.declared.x_type)
    recipe = t.declared.recipe
    got, expected = _quantized(t, x, global_scale=1.0), quantize(x, recipe=recipe, global_scale=1.0)
    got = replace(got, global_kind=expected.global_kind)  # A scale of 1 is the same in either kind.
    require_same_bits(got, expected, f"Against {recipe}, with a global scale of 1")
    if "amax" in t.declared.supports:
        require_same_bits(_quantized(t, x), quantize(x, recipe=recipe), f"Against {recipe}")
