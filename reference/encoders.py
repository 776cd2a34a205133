"""The encoders, which turn blocks of float32 into codes and scales, for each format and recipe.

A block that holds NaN or Inf gets a NaN scale. FP8 marks the value itself. Plain FP4 has no way to, so
there NaN becomes 0 and Inf saturates.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference import formats
from nvfp4.reference.recipes import ONE, RECIPES, SIX, Recipe
from nvfp4.reference.search import best_scales
from nvfp4.reference.tensor import check_choice

Encoded = tuple[np.ndarray, np.ndarray]

NF4_LEAST_SCALE = np.float32(1e-38)  # bitsandbytes never divides by less.


class Encoder(NamedTuple):
    """The functions that quantize to one format by one recipe.

    Attributes:
        format: the name of the format.
        encode: `f(blocks [B, size], global scale, dtype)` returns the codes and the scales. `dtype` is the
            `arithmetic_dtype` of the input. NVFP4's also takes `search=True`.
        global_scale: `f(amax, dtype)` derives the global scale. It is None if the format has none.
        global_kind: the kind of global scale that those two functions take and return.
    """

    format: str
    encode: Callable[..., Encoded]
    global_scale: Callable[[np.float32, str], np.float32] | None = None
    global_kind: str = "multiply"


def _block_maxima(blocks: np.ndarray) -> np.ndarray:
    """Returns each block's largest magnitude, which is NaN if the block holds one.

    Halving one long array is several times faster than reducing many short rows.
    """
    largest = np.abs(blocks).reshape(-1)
    while largest.size > len(blocks):
        largest = np.maximum(largest[0::2], largest[1::2])
    return largest


def _e2m1_bytes(y: np.ndarray, keeps_negative_zero: bool) -> np.ndarray:
    """Rounds normalized values to packed E2M1 codes, giving NaN the code 0. It may overwrite `y`."""
    if not keeps_negative_zero:
        y += 0.0  # -0 + 0 is +0.
    if np.isnan(y.max()):  # It comes from a NaN scale, or 0/0 and 0*inf at the ends of float32's range.
        y[np.isnan(y)] = 0
    return formats.pack_nibbles(formats.encode_e2m1(y))


def nvfp4_codes(recipe: Recipe, blocks: np.ndarray, scales: np.ndarray, g: np.float32) -> np.ndarray:
    """Returns the packed codes of blocks [B, 16] under these scale bytes."""
    y = recipe.normalize(blocks, formats.decode_e4m3(scales)[:, None], g)
    return _e2m1_bytes(y, recipe.keeps_negative_zero)


def _nvfp4(recipe: Recipe, blocks: np.ndarray, g: np.float32, dtype: str, search: bool = False) -> Encoded:
    maxima = _block_maxima(blocks)
    scales = recipe.block_scales(maxima, g, dtype)
    if search:
        scales = best_scales(recipe, blocks, scales, g)
    scales[~np.isfinite(maxima)] = formats.E4M3_NAN
    return nvfp4_codes(recipe, blocks, scales, g), scales


def _mxfp4(rule: str, blocks: np.ndarray, g: np.float32, dtype: str) -> Encoded:
    """Encodes MXFP4 as torchao does, including what it divides by under the least scale."""
    maxima = _block_maxima(blocks)
    if rule == "rceil":
        scales = formats.encode_e8m0(maxima / SIX, "ceil")
    else:
        # Under "even", a significand of 1.75 or more carries into the exponent.
        rounded = maxima.view(np.uint32) + (1 << 21 if rule == "even" else 0)
        scales = (np.maximum(rounded >> 23, 2) - 2).astype(np.uint8)
    scales[~np.isfinite(maxima)] = formats.E8M0_NAN
    steps = formats.decode_e8m0(np.where(scales == 0, formats.E8M0_ONE if rule == "rceil" else 1, scales))
    return _e2m1_bytes(blocks / steps[:, None], keeps_negative_zero=True), scales


def _fp4(blocks: np.ndarray, g: np.float32, dtype: str) -> Encoded:
    return _e2m1_bytes(blocks / g, keeps_negative_zero=False), np.empty(0, np.uint8)


def _fp8(blocks: np.ndarray, g: np.float32, dtype: str) -> Encoded:
    return formats.encode_e4m3(np.where(np.isfinite(blocks), blocks / g, np.nan)), np.empty(0, np.uint8)


def _nf4(blocks: np.ndarray, g: np.float32, dtype: str) -> Encoded:
    """Encodes NF4 as bitsandbytes does on a CPU. A tensor's last block may be short, and comes by itself."""
    short = blocks.shape[1] < formats.FORMATS["nf4"].block
    maxima = np.abs(blocks).max(1) if short else _block_maxima(blocks)
    maxima[~np.isfinite(maxima)] = np.nan
    steps = np.maximum(maxima, NF4_LEAST_SCALE)
    y = blocks / steps[:, None] if short else blocks * (ONE / steps)[:, None]
    y = np.pad(np.nan_to_num(y, nan=0), ((0, 0), (0, blocks.shape[1] % 2)))
    codes = np.zeros(y.shape, np.uint8)
    for midpoint in formats.NF4_MIDPOINTS:
        codes += y > midpoint
    return codes[:, 0::2] << 4 | codes[:, 1::2], steps if short else maxima


def _filling(largest: float) -> Callable[[np.float32, str], np.float32]:
    """Returns the rule for a global scale under which the tensor's maximum becomes the code `largest`."""
    return lambda amax, dtype: amax / np.float32(largest)


# The keys are recipes, with each format's default first. A format with only one goes by its own name.
ENCODERS = {
    **{
        name: Encoder("nvfp4", partial(_nvfp4, recipe), recipe.global_scale, recipe.global_kind)
        for name, recipe in RECIPES.items()
    },
    **{rule: Encoder("mxfp4", partial(_mxfp4, rule)) for rule in ("floor", "rceil", "even")},
    "fp4": Encoder("fp4", _fp4, _filling(formats.E2M1_MAX)),
    "fp8": Encoder("fp8", _fp8, _filling(formats.E4M3_MAX)),
    "nf4": Encoder("nf4", _nf4),
}


def recipe_name(recipe: Any, format: str) -> str:
    """Checks a caller's recipe for this format, and returns its key in ENCODERS. None gives the default."""
    names = [name for name, encoder in ENCODERS.items() if encoder.format == format]
    if not names:
        raise NotImplementedError(f"there is no encoder for {format!r}; add one to ENCODERS")
    if recipe is None:
        return names[0]
    if names == [format] and recipe != format:
        raise ValueError(f"recipe={recipe!r} was given, but {format} has no choice of recipe; leave it out")
    check_choice("recipe", recipe, names)
    return recipe
