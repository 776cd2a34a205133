"""The "search" method, which gives each NVFP4 block the best of nine scales."""

import numpy as np

from nvfp4.reference.formats import BLOCK, E2M1_VALUES, E4M3_NAN, E4M3_VALUES, encode_e2m1
from nvfp4.reference.recipes import Recipe

# The tensor's largest block then has the usual scale 256 and not 448, which leaves larger ones to try.
HEADROOM = np.float32(448 / 256)
# These are added to the usual scale's byte, and the earliest wins a tie. The last maps the maximum near 4.
OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)


def candidates(usual: np.ndarray) -> np.ndarray:
    """Returns the scale bytes [9, B] to try. All but the usual ones are kept positive and finite."""
    others = np.clip(usual + np.array(OFFSETS[1:])[:, None], 1, E4M3_NAN - 1)
    return np.vstack([usual, others.astype(np.uint8)])


def rounded(recipe: Recipe, x: np.ndarray, s: np.ndarray, g: np.float32) -> np.ndarray:
    """Returns code * s, which is exact, for the codes that a recipe gives x. A NaN quotient has code 0."""
    y = recipe.normalize(x, s, g)
    y[np.isnan(y)] = 0
    return E2M1_VALUES.take(encode_e2m1(y)) * s


def best_scales(recipe: Recipe, blocks: np.ndarray, usual: np.ndarray, g: np.float32) -> np.ndarray:
    """Returns each block's candidate with the least sum of squared errors, added in the order of k.

    Errors are in units of the global scale, so that their squares fit float32 for a tensor of any size.
    """
    x = np.ascontiguousarray(blocks.T)
    target = x / g if recipe.global_kind == "multiply" else x * g
    best, least = usual, np.full(len(blocks), np.inf, np.float32)
    for scales in candidates(usual):
        squares = np.square(target - rounded(recipe, x, E4M3_VALUES.take(scales), g))
        error = sum(squares[k] for k in range(BLOCK))
        best, least = np.where(error < least, scales, best), np.fmin(error, least)
    return best
