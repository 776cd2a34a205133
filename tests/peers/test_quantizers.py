"""Each recipe gives its library's bytes, and each side decodes them to the same bits."""

import itertools

import bitsandbytes.functional as bnb
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

import nvfp4
from tests.peers.inputs import NAMES, matrix
from tests.peers.libraries import BY_RECIPE, TorchAO, assert_decoded, dequantize_nf4
from tests.support import DTYPES, RECIPES, assert_bits, assert_same_tensor

RULES = ["floor", "rceil", "even"]
TORCHAO_DTYPES = ["bfloat16", "float32"]  # It refuses float16.
RECIPES_AND_DTYPES = [
    (recipe, dtype) for recipe in BY_RECIPE for dtype in (TORCHAO_DTYPES if recipe == "torchao" else DTYPES)
]


def their_nvfp4(library, x, global_scale):
    return nvfp4.from_packed(*library.quantize(x, global_scale), global_scale, global_kind=library.kind)


def their_mxfp4(x, rule):
    return MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode(rule))


def just_above_a_power_of_two(x):
    """For each MXFP4 block, whether the float32 logarithm of b/6 rounds down to a whole number."""
    step = x.view(-1, 32).abs().amax(1) / 6
    return step.log2().ceil() < step.double().log2().ceil()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("recipe", "dtype"), RECIPES_AND_DTYPES)
def test_nvfp4(recipe, dtype, name):
    library, x = BY_RECIPE[recipe], matrix(name, dtype)
    amax = x.abs().max()
    found, clipping = library.global_from_amax(amax), library.global_from_amax(amax * 0.3)
    given = found * 1.7
    for options, global_scale in [
        ({}, found),
        ({"amax": float(amax * 0.3)}, clipping),
        ({"global_scale": float(given), "global_kind": library.kind}, given),
    ]:
        ours = nvfp4.quantize(x, recipe=recipe, **options)
        assert_same_tensor(ours, their_nvfp4(library, x, global_scale))
        decoded = library.dequantize(ours.codes, ours.scales.view(torch.float8_e4m3fn), global_scale)
        assert_decoded(library, nvfp4.dequantize(ours, library.decoded_dtype), decoded)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", TORCHAO_DTYPES)
def test_a_global_scale_of_one_is_torchao_without_one(dtype, name):
    x = matrix(name, dtype)
    ours = nvfp4.quantize(x, recipe="torchao", global_scale=1)
    assert_same_tensor(ours, nvfp4.from_packed(*TorchAO.quantize(x, None)))


@pytest.mark.parametrize(("recipe", "size"), [("modelopt", 2.0**-135), ("torchao", 2.0**-120)])
def test_a_zero_stays_zero_where_the_library_encodes_nan(recipe, size):
    """At these sizes a zero meets 0/0 in ModelOpt and 0*inf in torchao. We differ there, and nowhere else."""
    library, x = BY_RECIPE[recipe], matrix("scale_underflow", "float32") * size
    x[:, 1::2] = 0
    ours = nvfp4.quantize(x, recipe=recipe)
    theirs = their_nvfp4(library, x, library.global_from_amax(x.abs().max()))
    assert (theirs.codes >> 4).any() and not (ours.codes >> 4).any()
    assert_bits(ours.scales, theirs.scales)
    assert_bits(ours.codes[x[:, ::2] != 0], theirs.codes[x[:, ::2] != 0] & 15)


@pytest.mark.parametrize(("recipe", "other"), [(r, o) for r in BY_RECIPE for o in RECIPES if r != o])
def test_the_ties_tell_nvfp4_recipes_apart(recipe, other):
    """The first rows are left out, since their subnormal scales would set torchao apart without any tie."""
    library, x = BY_RECIPE[recipe], matrix("inexact_code_ties", "float32")[8:]
    theirs = their_nvfp4(library, x, library.global_from_amax(x.abs().max()))
    assert not torch.equal(nvfp4.quantize(x, recipe=other).codes, theirs.codes)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", TORCHAO_DTYPES)
@pytest.mark.parametrize("rule", RULES)
def test_mxfp4(rule, dtype, name):
    x = matrix(name, dtype)
    if (rule, dtype) == ("rceil", "float32"):
        x = x.view(-1, 32)[~just_above_a_power_of_two(x)]  # The next test has these blocks.
    ours, theirs = nvfp4.quantize(x, "mxfp4", recipe=rule), their_mxfp4(x, rule)
    assert_bits(ours.scales, theirs.scale.view(torch.uint8))
    assert_bits(ours.codes, theirs.qdata)
    assert_bits(nvfp4.dequantize(ours), theirs.dequantize(torch.float32))


@pytest.mark.parametrize("name", ["scale_ties", "mxfp4_ties"])
def test_rceil_rounds_up_where_torchao_s_logarithm_does_not(name):
    """This is the one difference that docs/formats.md declares."""
    x = matrix(name, "float32")
    x = x.view(-1, 32)[just_above_a_power_of_two(x)]
    assert len(x)
    ours, theirs = nvfp4.quantize(x, "mxfp4", recipe="rceil"), their_mxfp4(x, "rceil")
    assert_bits(ours.scales, theirs.scale.view(torch.uint8) + 1)
    # With a maximum that is well above the power of two, torchao takes our scale, and must give our codes.
    raised = torch.cat([x[:, :16], x.abs().amax(1, keepdim=True).expand(-1, 16) * 1.5], 1)
    assert_bits(ours.codes[:, :8], their_mxfp4(raised, "rceil").qdata[:, :8])


@pytest.mark.parametrize(("rule", "other"), list(itertools.permutations(RULES, 2)))
def test_the_ties_tell_mxfp4_rules_apart(rule, other):
    x = matrix("mxfp4_ties", "bfloat16")
    ours, theirs = nvfp4.quantize(x, "mxfp4", recipe=other), their_mxfp4(x, rule)
    assert not torch.equal(ours.scales, theirs.scale.view(torch.uint8))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [128, 100])
def test_nf4(k, dtype, name):
    """Rows of 100 make blocks straddle rows, and leave a short one at the end."""
    x = matrix(name, dtype)[:, :k].contiguous()
    ours, (codes, state) = nvfp4.quantize(x, "nf4"), bnb.quantize_4bit(x, blocksize=64, quant_type="nf4")
    assert_bits(ours.scales.flatten(), state.absmax)
    assert_bits(ours.codes.flatten(), codes.flatten())
    if dtype == "bfloat16":  # On a CPU with AVX512-BF16, their own rounding flushes subnormals to zero.
        state.dtype = torch.float32
    assert_bits(nvfp4.dequantize(ours, dtype), dequantize_nf4(codes, state).to(x.dtype))


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (127, 3), (129, 5), (384, 16), (300, 11)])
def test_the_swizzle_is_torchao_s(rng, shape):
    scales = torch.from_numpy(rng.integers(1, 256, shape, "uint8"))
    assert_bits(nvfp4.swizzle_scales(scales), to_blocked(scales))
    assert_bits(nvfp4.unswizzle_scales(to_blocked(scales), shape), scales)
    assert_bits(from_blocked(nvfp4.swizzle_scales(scales), *shape), scales)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("order", ["nk", "kn"])
def test_from_packed_takes_torchao_s_tensors(order, swizzled):
    """Both axes need padding. The swizzled scales are not square, which `order="kn"` would refuse."""
    x = matrix("gaussian", "bfloat16").view(-1, 112)
    global_scale = TorchAO.global_from_amax(x.abs().max())
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=global_scale, is_swizzled_scales=swizzled)
    stored, layout = theirs.t() if order == "kn" else theirs, "128x4" if swizzled else "linear"
    q = nvfp4.from_packed(stored.qdata, stored.scale, global_scale, order=order, scale_layout=layout)
    assert_same_tensor(q, nvfp4.quantize(x, recipe="torchao"))
    assert_bits(nvfp4.dequantize(q), theirs.dequantize(torch.float32))
