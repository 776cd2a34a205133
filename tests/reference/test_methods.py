"""The methods "search" and "hessian" follow their definitions, restated here one value at a time."""

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from tests.support import E2M1, RECIPES, SCALE_ONE, assert_bits, assert_same_tensor

F32 = np.float32


def scale_value(byte):
    return F32(np.uint8(byte).view(ml_dtypes.float8_e4m3fn))


def code_value(y):
    return F32(np.clip(y, -6, 6).astype(ml_dtypes.float4_e2m1fn))


def candidates(block, g):
    usual = int(
        F32(np.clip(abs(block).max() / (6 * g), 2**-9, 448)).astype(ml_dtypes.float8_e4m3fn).view("u1")
    )
    return [usual, *(min(max(usual + offset, 1), 126) for offset in (-2, -1, 1, 2, 3, 4, 5, 6))]


def searched(block, g):
    """Returns the scale byte under ModelOpt's recipe. `min` keeps the first of equals."""

    def error(byte):
        s = scale_value(byte)
        return sum((x / g - code_value(x / (s * g)) * s) ** 2 for x in block)

    return min(candidates(block, g), key=error)


def correlated(rng, tokens, k):
    return rng.standard_normal((tokens, k)) @ rng.standard_normal((k, k)) * rng.lognormal(size=k)


def error(q, w, x=None):
    d = nvfp4.dequantize(q).astype(np.float64) - w
    return np.square(d if x is None else x @ d.T).sum()


def test_search_takes_the_candidate_with_the_least_error(rng):
    w = np.ldexp(rng.standard_t(3, (120, 16)), rng.integers(-18, 1, (120, 1))).astype(F32)
    q, g = nvfp4.quantize(w, method="search"), abs(w).max() * F32(1.75) / F32(2688)
    assert q.global_scale == g
    assert q.scales[:, 0].tolist() == [searched(block, g) for block in w]
    steps = np.array([[scale_value(byte) * g] for byte in q.scales[:, 0]])
    assert np.array_equal(nvfp4.dequantize(q), np.vectorize(code_value)(w / steps) * steps)


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([6, 3], 1),  # 1.5 is exact too, and the usual scale wins.
        ([4, 3, 2, 1], 1),  # The usual scale is 0.6875.
        ([5], 1.25),
        ([2.25], 0.375),
        ([0], 1),
    ],
)
def test_search_on_blocks_that_some_scale_holds_exactly(values, scale):
    w = np.pad(F32(values), (0, 16 - len(values)))
    q = nvfp4.quantize(w, method="search", global_scale=1)
    assert scale_value(q.scales[0]) == scale
    assert_bits(nvfp4.dequantize(q), w)


def test_of_two_other_scales_that_tie_the_smaller_wins(rng):
    w = (rng.integers(-12, 13, (4000, 16)) * (rng.random((4000, 16)) < 0.15) / 2).astype(F32)
    w = w[w.any(1)]
    tried = np.array([candidates(block, F32(1)) for block in w])
    s = tried.astype("u1").view(ml_dtypes.float8_e4m3fn).astype(F32)[..., None]
    rounded = np.clip(w[:, None] / s, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(F32) * s
    errors = np.square(w[:, None] - rounded).sum(-1)  # These few bits add exactly.
    best = errors == errors.min(1, keepdims=True)
    tied = (best.sum(1) > 1) & ~best[:, 0]
    assert tied.sum() > 20
    scales = nvfp4.quantize(w, method="search", global_scale=1).scales[:, 0]
    assert np.array_equal(scales[tied], np.where(best, tried, 255).min(1)[tied])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", [1e-30, 1, 5e37])
def test_each_method_lessens_its_own_error_at_any_size(rng, recipe, size):
    w, x = (rng.standard_normal((64, 64)) * size).astype(F32), correlated(rng, 500, 64)
    nearest, search = (nvfp4.quantize(w, recipe=recipe, method=method) for method in ("nearest", "search"))
    fitted = nvfp4.quantize(w, recipe=recipe, method="hessian", hessian=x.T @ x)
    assert error(search, w) < 0.8 * error(nearest, w)
    assert error(fitted, w, x) < 0.6 * error(search, w, x)
    assert (fitted.global_scale, fitted.global_kind) == (search.global_scale, nearest.global_kind)


def test_search_spoils_only_the_block_that_is_not_finite(rng):
    w = rng.standard_normal((3, 16)).astype(F32)
    clean = nvfp4.quantize(w, method="search", amax=4)
    w[0, 3], w[1, 5] = np.nan, np.inf
    q = nvfp4.quantize(w, method="search", amax=4, check_finite=False)
    assert q.scales[:, 0].tolist() == [0x7F, 0x7F, clean.scales[2, 0]] and not q.codes[:2].any()


def by_gptq(row, h, g):
    """GPTQ as its paper has it, with the inverse Hessian, and each block tried under each scale."""
    u, row = np.linalg.cholesky(np.linalg.inv(h)).T, row.astype(np.float64)

    def attempt(byte, first):
        w, s, loss = row.copy(), scale_value(byte), 0
        for k in range(first, first + 16):
            value = np.float64(code_value(F32(w[k]) / (s * g)) * s) * g
            e = (w[k] - value) / u[k, k]
            w[k:] -= e * u[k, k:]
            loss += e * e
        return loss, w

    for first in range(0, len(row), 16):
        attempts = (attempt(byte, first) for byte in candidates(F32(row[first : first + 16]), g))
        _, row = min(attempts, key=lambda each: each[0])
    return row


def test_hessian_is_gptq_with_the_largest_inputs_first(rng):
    w, x = rng.standard_normal((6, 48)).astype(F32), correlated(rng, 200, 48)
    h = x.T @ x
    energy = h.diagonal()
    order = sorted(range(48), key=lambda k: (-energy[k // 16 * 16 :][:16].sum(), -energy[k]))
    damped = (h + np.diag(0.5 * energy + 0.01 * energy.mean()))[np.ix_(order, order)]
    q = nvfp4.quantize(w, method="hessian", hessian=h)
    expected = [by_gptq(row[order], damped, q.global_scale) for row in w]
    np.testing.assert_allclose(nvfp4.dequantize(q)[:, order], expected, rtol=1e-6, atol=1e-9)


def test_hessian_settles_ties_and_zeros_as_search_does():
    w = np.zeros((3, 32), F32)
    w[0, :2], w[1, 16:20] = [6, 3], [4, 3, 2, 1]
    q = nvfp4.quantize(w, method="hessian", hessian=np.eye(32), global_scale=1)
    assert (q.scales == SCALE_ONE).all() and set(nvfp4.dequantize(q).ravel()) <= set(E2M1)
    assert_same_tensor(q, nvfp4.quantize(w, method="search", global_scale=1))


def test_a_row_does_not_depend_on_the_others_or_on_the_hessians_size(rng):
    w, x = rng.standard_normal((2, 1100, 32)).astype("bfloat16"), correlated(rng, 3, 32)
    x[:, 7] = 0  # The Hessian is singular, and one input is dead.
    whole = reference.quantize(w, method="hessian", hessian=x.T @ x, amax=5)
    part = reference.quantize(w[1, -5:], method="hessian", hessian=x.T @ x * 2.0**-40, amax=5)
    assert_bits(whole.codes[1, -5:], part.codes)
    assert_bits(whole.scales[1, -5:], part.scales)


@pytest.mark.parametrize("method", ["search", "hessian"])
def test_every_library_gets_the_oracles_bytes(rng, library, method):
    w, x = rng.standard_normal((8, 32)).astype("bfloat16"), correlated(rng, 50, 32).astype(F32)
    h = x.T @ x if method == "hessian" else None
    q = nvfp4.quantize(library(w), method=method, hessian=None if h is None else library(h))
    assert library.owns(q.codes)
    assert_same_tensor(q, reference.quantize(w, method=method, hessian=h))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "gptq"}, "'nearest', 'search', 'hessian'"),
        ({"method": "search", "format": "mxfp4"}, "NVFP4's scales"),
        ({"method": "search", "expert_offsets": [2]}, "is for weights"),
        ({"method": "hessian"}, "go together"),
        ({"hessian": np.eye(32)}, "go together"),
        ({"method": "hessian", "hessian": np.eye(16)}, r"\(16, 16\), but K=32"),
        ({"method": "hessian", "hessian": np.zeros((32, 32))}, "all zeros"),
        ({"method": "hessian", "hessian": np.full((32, 32), np.inf)}, "NaN or Inf"),
        ({"method": "hessian", "hessian": -np.eye(32)}, "semidefinite"),
        ({"method": "hessian", "hessian": np.eye(32), "check_finite": False}, "spread a NaN"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        nvfp4.quantize(np.ones((2, 32), F32), **options)
