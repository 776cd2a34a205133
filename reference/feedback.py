"""The "hessian" method, which rounds NVFP4 weights so as to keep a layer's outputs on given inputs.

A row with the error d adds `d @ H @ d` to the outputs' squared error, where H = X.T @ X. With H = R @ R.T
and R upper triangular, that is the sum of (d @ R)[k] ** 2, whose term k depends on no later column. So each
column in turn is rounded to make its own term least, which is GPTQ's rule (arXiv 2210.17323). A block is
rounded in that way under each of the scales of "search", and keeps the one whose terms have the least sum.
"""

from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.arrays import float_dtype, to_numpy
from nvfp4.reference.encoders import Encoded, nvfp4_codes
from nvfp4.reference.formats import BLOCK, E4M3_VALUES
from nvfp4.reference.parallel import map_chunks
from nvfp4.reference.recipes import Recipe
from nvfp4.reference.search import candidates, rounded

# A diagonal entry grows by these shares of itself and of the mean entry. The first weakens every correlation
# alike, since other text will not repeat the sample's. The second keeps a dead input from being singular.
OWN_DAMPING, MEAN_DAMPING = 0.5, 0.01
_CHUNK_ROWS = 2048


class Factors(NamedTuple):
    """A Hessian, prepared for rounding. All but `order` are float64, with the columns in that order."""

    order: np.ndarray  # the columns, in the order in which they are rounded
    carries: np.ndarray  # [k, j] is R[j, k] / R[k, k], the share of error j that column k makes up for
    costs: np.ndarray  # R[k, k] ** 2


def _order(diagonal: np.ndarray) -> np.ndarray:
    """Puts blocks with larger inputs first, and likewise their columns, while others can still make up."""
    blocks = diagonal.reshape(-1, BLOCK)
    within = np.argsort(-blocks, kind="stable") + np.arange(0, diagonal.size, BLOCK)[:, None]
    return within[np.argsort(-blocks.sum(1), kind="stable")].reshape(-1)


def factor(hessian: Any, k: int) -> Factors:
    """Checks a caller's Hessian, and factors it."""
    h = to_numpy(hessian)
    float_dtype(h, "hessian")
    if h.shape != (k, k):
        raise ValueError(f"hessian has shape {h.shape}, but K={k}; pass X.T @ X for inputs X [tokens, {k}]")
    if not np.isfinite(h).all():
        raise ValueError("hessian holds NaN or Inf; compute X.T @ X in float32, from finite inputs")
    if not h.any():
        raise ValueError("hessian is all zeros; gather inputs that are not, or use method='search'")
    order = _order(h.diagonal().astype(np.float64))
    # Cholesky's lower factor of the reversed matrix is the upper factor, reversed.
    h = h[np.ix_(order[::-1], order[::-1])].astype(np.float64)
    h += h.T
    h[np.diag_indices(k)] += OWN_DAMPING * h.diagonal() + MEAN_DAMPING * h.diagonal().mean()
    try:
        r = np.linalg.cholesky(h)[::-1, ::-1]
    except np.linalg.LinAlgError:
        raise ValueError("hessian is not positive semidefinite; pass X.T @ X, in float32") from None
    return Factors(order, np.ascontiguousarray((r / r.diagonal()).T), r.diagonal() ** 2)


def _round_rows(
    w: np.ndarray, factors: Factors, recipe: Recipe, g: np.float32, dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets that stand in for the float32 rows `w`, and their blocks' scales."""
    order, carries, costs = factors
    unit = np.float64(g) if recipe.global_kind == "multiply" else 1 / np.float64(g)
    columns, rows = w.T[order].astype(np.float64), np.arange(len(w))
    errors, targets = np.empty_like(columns), np.empty(columns.shape, np.float32)
    scales = np.empty((len(columns) // BLOCK, len(w)), np.uint8)
    for first in range(0, len(columns), BLOCK):
        block = slice(first, first + BLOCK)
        start = columns[block] + carries[block, :first] @ errors[:first]
        tried = candidates(recipe.block_scales(np.abs(start).max(0).astype(np.float32), g, dtype))
        s, loss = E4M3_VALUES.take(tried), np.zeros(tried.shape)
        own_errors, own_targets = np.empty((BLOCK, *s.shape)), np.empty((BLOCK, *s.shape), np.float32)
        for i, k in enumerate(range(first, block.stop)):
            # Rounding the target to float32 also hides the order in which BLAS has summed.
            own_targets[i] = start[i] + np.tensordot(carries[k, first:k], own_errors[:i], 1)
            value = rounded(recipe, own_targets[i], s, g) * unit
            own_errors[i] = columns[k] - value
            loss += costs[k] * np.square(own_targets[i] - value)
        best = loss.argmin(0)
        errors[block], targets[order[block]] = own_errors[:, best, rows], own_targets[:, best, rows]
        scales[order[first] // BLOCK] = tried[best, rows]
    return targets.T, scales.T


def encode(w: np.ndarray, factors: Factors, recipe: Recipe, g: np.float32, dtype: str) -> Encoded:
    """Returns the codes and scales of finite weights [..., K]. `g` is of the recipe's own kind."""
    *leading, k = w.shape
    w = w.reshape(-1, k)
    codes, scales = np.empty((len(w), k // 2), np.uint8), np.empty((len(w), k // BLOCK), np.uint8)

    def fill(rows: slice) -> None:
        targets, scales[rows] = _round_rows(w[rows].astype(np.float32), factors, recipe, g, dtype)
        some = nvfp4_codes(recipe, targets.reshape(-1, BLOCK), scales[rows].reshape(-1), g)
        codes[rows] = some.reshape(-1, k // 2)

    map_chunks(fill, len(w), _CHUNK_ROWS)
    return codes.reshape(*leading, k // 2), scales.reshape(*leading, k // BLOCK)
