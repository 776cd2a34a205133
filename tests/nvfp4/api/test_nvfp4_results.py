"""`out_dtype="nvfp4"`: the bytes are those of `quantize` on the float32 result."""

from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from tests.support import (
    RECIPES,
    assert_bits,
    assert_same_tensor,
    exact_tensor,
    random_pair,
    random_stacked_pair,
    random_tensor,
    random_x,
    run_and_compare,
)

both_kinds_of_x = pytest.mark.parametrize("x_dtype", ["bfloat16", "nvfp4"])


@both_kinds_of_x
def test_the_bytes_are_the_quantizer_s_and_feed_the_next_product(rng, backend, library, x_dtype):
    x, w = library(random_x(rng, 7, 80, x_dtype)), nvfp4.pack(*random_pair(rng, 48, 80), backend=backend)
    got = nvfp4.gate_up_swiglu(x, w, out_dtype="nvfp4", out_global_scale=library(np.float32(0.003)))
    assert library.owns(got.codes) and library.owns(got.scales)
    assert_same_tensor(
        got, nvfp4.reference.quantize(nvfp4.gate_up_swiglu(x, w, out_dtype="float32"), global_scale=0.003)
    )
    run_and_compare("gemm", got, [random_tensor(rng, 8, 48)], backend)


@both_kinds_of_x
@pytest.mark.slow_to_emulate
def test_each_expert_has_its_own_global_and_later_rows_are_zero(rng, backend, library, x_dtype):
    x, w = (
        library(random_x(rng, 14, 32, x_dtype)),
        nvfp4.pack(*random_stacked_pair(rng, 3, 32, 32), backend=backend),
    )
    groups, globals = {"expert_offsets": library(np.int32([9, 9, 11]))}, np.float32([300, 1, 20])
    got = nvfp4.gate_up_swiglu(
        x, w, out_dtype="nvfp4", out_global_scale=library(globals), out_global_kind="divide", **groups
    )
    floats = nvfp4.gate_up_swiglu(x, w, out_dtype="float32", **groups)
    assert_same_tensor(
        got, nvfp4.reference.quantize(floats, global_scale=globals, global_kind="divide", **groups)
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_to_emulate
def test_every_recipe_on_ties_zeros_and_nan(rng, backend, recipe):
    """Zero weights and a bias put chosen float32 values into the epilogue."""
    values = np.ldexp(rng.standard_normal((16, 16)), rng.integers(-14, 13, (16, 1))).astype(np.float32)
    values[0] = np.append(np.arange(-7, 8) * 0.75, 6)
    values[1] = np.append(np.arange(-7, 8) * 0.25, 6)
    values[2], values[3, 5], values[4, 15] = 0, np.nan, -np.inf
    w = nvfp4.pack(exact_tensor(np.zeros((256, 16))), bias=values.ravel(), backend=backend)
    got = nvfp4.gemm(
        exact_tensor(np.ones((1, 16))), w, out_dtype="nvfp4", out_global_scale=1, out_recipe=recipe
    )
    assert_same_tensor(
        got, nvfp4.quantize(values.reshape(1, -1), recipe=recipe, global_scale=1, check_finite=False)
    )


def test_verify_compares_codes_and_scales(rng):
    x, w = random_x(rng, 4, 32), nvfp4.pack(*random_pair(rng, 48, 32))
    options = {"out_dtype": "nvfp4", "out_global_scale": 0.003}
    right = nvfp4.gate_up_swiglu(x, w, **options)
    assert nvfp4.verify(x, w, **options).checked == 4 * 48
    assert nvfp4.verify(x, w, cols=[17], **options).checked == 4 * 16
    assert nvfp4.verify(x, w, result=replace(right, codes=right.codes ^ 1), **options).mismatches == 4 * 24
    assert not nvfp4.verify(x, w, result=replace(right, scales=right.scales ^ 1), **options)
    assert_bits(
        nvfp4.reference.gate_up_swiglu(
            x, *nvfp4.unpack(w), cols=slice(16, 32), summation=nvfp4.plan(x, w).summation, **options
        ).codes,
        right.codes[:, 8:16],
    )


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (16, {"out_dtype": "nvfp4"}, "needs out_global_scale"),
        (24, {"out_dtype": "nvfp4", "out_global_scale": 1}, "N=24 is not a positive multiple of 16"),
        (16, {"out_global_scale": 1}, "need out_dtype='nvfp4'"),
        (16, {"out_dtype": "nvfp4", "out_global_scale": 0}, "out_global_scale=0.0 must be positive"),
        (16, {"out_dtype": "nvfp4", "out_global_scale": [1, 2]}, "must be a single number"),
        (
            16,
            {"out_dtype": "nvfp4", "out_global_scale": 1, "out_global_kind": "add"},
            "out_global_kind='add'",
        ),
        (16, {"out_dtype": "nvfp4", "out_global_scale": 1, "out_recipe": "mine"}, "recipe='mine'"),
        (16, {"out_dtype": "nvfp4", "out_global_scale": 1, "out": np.empty((1, 16))}, "out takes floats"),
    ],
)
def test_bad_options(rng, n, options, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.gemm(np.ones((1, 16)), nvfp4.pack(random_tensor(rng, n, 16)), **options)
