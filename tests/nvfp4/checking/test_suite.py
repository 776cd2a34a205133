"""Each case of the conformance suite fails for the fault that it is about, and passes without it."""

from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest

import nvfp4
from nvfp4 import QuantizedTensor, reference
from nvfp4.testing import kernel_cases, quantizer_cases
from tests.nvfp4.backends.test_streams import Streams
from tests.nvfp4.checking import kernels
from tests.nvfp4.checking.kernels import in_pair, in_weights, in_x, keeping, kernel
from tests.nvfp4.checking.test_conformance import ON_A_GPU, ON_ANY_DEVICE, OPTIONS
from tests.support import output_of, python


def named(cases, name):
    return next(case for case in cases if case.name == name)


def spoiling(spoil):
    """`spoil(result, x, gate, up)` gives what is returned."""
    return lambda *operands, **options: spoil(kernel(*operands, **options), *operands)


def without(option):
    return lambda *operands, **options: kernel(*operands, **{k: v for k, v in options.items() if k != option})


def folded(q):
    scales = reference.encode_e4m3(reference.decode_e4m3(q.scales) * q.global_scale)
    return replace(q, scales=scales, global_scale=1.0)


def half_sums(x, w):
    (left, a), (right, b) = kernels.decoded(x), kernels.decoded(w)
    return np.float32((left @ right.T).astype(np.float16)) * a * b


def late_bias(x, gate, up, *, bias, limit, **options):
    g, u = (kernel(x, w) for w in (gate, up))
    return reference.swiglu(np.minimum(g, limit) + bias[0], np.clip(u, -limit, limit) + bias[1], **options)


def reading_past_the_end(result, x, *_):
    return result + 0 * np.float32(x.base.view(x.dtype)[len(x), 0])


def assuming_contiguous(x):
    """It stays inside the array that x is a view of."""
    return x.base.view(x.dtype).ravel()[: x.size].reshape(x.shape)


def drifting():
    calls = count()
    return spoiling(lambda h, *_: h if next(calls) < 19 else np.nextafter(h, 0))


def moved_seam(gate, up):
    shift = -gate.shape[0] % 64
    return gate, replace(up, codes=np.roll(up.codes, shift, 0), scales=np.roll(up.scales, shift, 0))


def with_offsets(alter):
    return lambda *operands, expert_offsets: kernel(*operands, expert_offsets=alter(expert_offsets))


def first_expert_s(field):
    return in_weights(lambda q: replace(q, **{field: getattr(q, field)[[0] * q.shape[0]]}))


def rows_of_whole_tiles(h, *_):
    return h * (np.arange(len(h)) < (len(h) if len(h) < 128 else len(h) // 128 * 128))[:, None]


# For each case a faulty kernel, and words that its failure must have.
FAULTY = {
    "ordinary_values": (in_pair(lambda g, u: (u, g)), "gate_up_swapped"),
    "separate_globals": (in_pair(lambda g, u: (g, kernels.with_global(u, g))), "shared_global_scale"),
    "global_not_folded": (in_weights(folded), "about 1.037 times"),
    "dividing_global": (in_weights(lambda q: replace(q, global_kind="multiply")), "inverted_global_scale"),
    "x_global": (in_x(lambda x: replace(x, global_scale=1.0)), "global scale of x is left out"),
    "nibble_order": (in_weights(kernels.nibbles_swapped), "nibble_order: the result"),
    "every_code_and_scale": (in_weights(kernels.with_scales(lambda s: s * (s >= 8))), "columns 1 to 7"),
    "scales_advance": (in_weights(kernels.blocks_from(lambda c: c % 32)), "scale_not_advanced"),
    "large_sums": (partial(kernel, product=half_sums), "NaN or infinite"),
    "float_x_is_not_quantized": (in_x(nvfp4.quantize), "x is quantized to NVFP4 first"),
    "extreme_gates": (partial(kernel, sigmoid=lambda z, _: np.exp(z) / (1 + np.exp(z))), "NaN or infinite"),
    "bias": (without("bias"), "bias is left out"),
    "clamp": (without("limit"), "limit=2.0:\nclamp_ignored"),
    "alpha": (without("alpha"), "alpha is left out"),
    "beta": (without("beta"), "beta is left out"),
    "order_of_options": (late_bias, "outside the bound"),
    "k_tail": (keeping(lambda k: k // 64 * 64), "K=80, and bytes 0xff after each array:\nk_tail_dropped"),
    "ragged_n": (in_pair(moved_seam), "N=160"),
    "token_counts": (spoiling(rows_of_whole_tiles), "row 128, and in"),
    "many_tiles": (spoiling(lambda h, *_: h * (np.arange(h.shape[1]) < 512)), "columns 512 to 527"),
    "ragged_scales": (in_weights(kernels.swizzled_as_linear(128)), "scale_layout"),
    "stale_padding": (spoiling(reading_past_the_end), "bytes 0xff"),
    "nan_stays_in_its_row": (spoiling(lambda h, *_: h + 0 * h.sum(0)), "NaN or infinite"),
    "no_tokens": (spoiling(lambda h, *_: h.ravel()), r"got has shape \(0,\)"),
    "views": (in_x(assuming_contiguous), "first columns of a wider array"),
    "repeatable": (drifting(), "In run 20"),
    "batch_invariant": (spoiling(lambda h, *_: np.nextafter(h, 0) if len(h) == 1 else h), "Token 0 alone"),
    "padded_experts": (first_expert_s("scales"), "scale_not_advanced"),
    "empty_experts": (with_offsets(lambda ends: np.resize(np.unique(ends)[1:], 2)), "experts 1, 4"),
    "expert_globals": (first_expert_s("global_scale"), "shared_global_scale"),
    "many_experts": (with_offsets(lambda ends: ends[:256]), "experts 292, 365, 438, 511"),
}
CASES = kernel_cases(x=["bfloat16", "nvfp4"], supports=ON_ANY_DEVICE)


@pytest.mark.parametrize("name", dict.fromkeys(case.name for case in CASES))
def test_each_case_can_fail(name):
    faulty, words = FAULTY[name]
    with pytest.raises(AssertionError, match=rf"(?s)^{name}-.*{words}"):
        named(CASES, name).check(faulty)


def test_another_correct_kernel_passes():
    """It takes only what it declares, and rounds as torch would."""

    def strict(x, gate, up, *, limit=None):
        assert x.shape[0] in (4, 8) and gate.shape[0] % 24 == 0 and gate.shape[1] % 128 == 0
        assert x.dtype == np.float16 and gate.global_kind == "multiply" and x.flags.c_contiguous
        manner = {"product": kernels.dequantizing("float16"), "between": "float16", "out_dtype": "float16"}
        return kernel(x, gate, up, limit=limit, **manner)

    cases = kernel_cases(
        x=np.float16, supports=["limit"], m_multiple=4, n_multiple=24, k_multiple=128, max_m=8
    )
    assert {"clamp", "k_tail"} <= {case.name for case in cases}
    for case in cases:
        case.check(strict)


def test_inputs_come_in_the_declared_library(library):
    def checked(x, gate, up, *, bias, expert_offsets):
        assert all(map(library.owns, (x.codes, gate.scales, up.codes, *bias, expert_offsets)))
        return reference.gate_up_swiglu(x, gate, up, bias=bias, expert_offsets=expert_offsets)

    cases = kernel_cases(x="nvfp4", supports=OPTIONS, library=library.name.removesuffix("-cpu"))
    named(cases, "padded_experts").check(checked)


def test_the_gpu_cases_can_fail(gpu_backend, gpu_library):
    other, first = Streams(gpu_library), []

    def on_another_stream(x, w):
        with other.current():
            return nvfp4.gemm(x, w)

    def with_the_first_x(x, w):
        if not first:
            first.append(x.copy() if other.is_cupy else x.clone())
        return nvfp4.gemm(first[0], w)

    def wrapping(x, w):
        result, reach = nvfp4.gemm(x, w), 2**31 // x.shape[1]
        result[reach:] = result[: len(x) - reach]
        return result

    faulty = {
        "current_stream": on_another_stream,
        "graph_replay": with_the_first_x,
        "beyond_32_bits": wrapping,
    }
    for name, gemm in faulty.items():
        case = named(kernel_cases("gemm", supports=ON_A_GPU, library=gpu_library.name), name)
        with pytest.raises(AssertionError, match="outside the bound"):
            case.check(gemm, pack=partial(nvfp4.pack, backend=gpu_backend))


def quantizer(x, global_scale=None, *, scale_of=reference.encode_e4m3, step_of=None, rounded=None, amax=None):
    """ModelOpt's rule, with parts that can be replaced."""
    blocks = np.float32(x).reshape(len(x), -1, 16) + np.float32(0)
    with np.errstate(all="ignore"):
        largest = np.abs(blocks).max(-1)
        found = np.max(largest, where=np.isfinite(largest), initial=0) if amax is None else amax(largest)
        g = np.float32(global_scale or found / np.float32(2688) or 1)
        scales = scale_of(np.where(largest == 0, 1, np.maximum(largest / (6 * g), 2.0**-9)))
        step = (step_of or (lambda s, _: reference.decode_e4m3(s) * g))(scales, largest)[..., None]
        codes = reference.encode_e2m1(rounded(blocks, step) if rounded else blocks / step)
    return QuantizedTensor(reference.pack_nibbles(codes.reshape(x.shape)), scales, g)


def nan_where(condition):
    return partial(
        quantizer, scale_of=lambda s: np.where(condition(s), 0x7F, reference.encode_e4m3(s)).astype("u1")
    )


def nan_for_zero_blocks(x, **options):
    q = quantizer(x, **options)
    q.scales[(x == 0).reshape(*q.scales.shape, 16).all(-1)] = 0x7F
    return q


FAULTY_QUANTIZERS = {
    "exact_values": lambda x, **options: kernels.nibbles_swapped(quantizer(x, **options)),
    "ties": partial(quantizer, rounded=lambda x, step: x / step * np.float32(1 + 2**-20)),
    "rounded_scale": partial(quantizer, step_of=lambda _, largest: largest / 6),
    "scale_overflow": nan_where(lambda s: s > 448),
    "zero_block": nan_for_zero_blocks,
    "given_global": lambda x, global_scale: quantizer(x, 1 / global_scale),
    "zero_tensor": nan_for_zero_blocks,
    "nan_stays_in_its_row": partial(quantizer, amax=lambda b: np.nan_to_num(b, posinf=1e30).max()),
    "recipe_bytes": partial(quantizer, rounded=lambda x, step: x * (1 / step)),
}


@pytest.mark.parametrize("case", quantizer_cases(recipe="modelopt", supports=["amax", "nan"]), ids=str)
def test_each_quantizer_case_can_fail(case):
    case.check(quantizer)
    with pytest.raises(AssertionError, match=rf"(?s)^{case}: .* differ"):
        case.check(FAULTY_QUANTIZERS[case.name])


def test_bad_declarations():
    for words, declared in [
        ("op='mlp' is unknown", {"op": "mlp"}),
        ("format='fp8' is unknown", {"format": "fp8"}),
        ("x='mxfp4' is unknown; use one of .*'nvfp4'", {"x": "mxfp4"}),
        ("nothing would be tested", {"x": []}),
        ("supports='clamp' is unknown; use one of .*'limit'", {"supports": ["clamp"]}),
        ("'graphs', which needs arrays on a GPU", {"supports": ["graphs"]}),
        ("library='jax' is unknown", {"library": "jax"}),
        ("k_multiple=0 must be a positive integer", {"k_multiple": 0}),
        ("max_m=6 is not a multiple of m_multiple=4", {"max_m": 6, "m_multiple": 4}),
    ]:
        with pytest.raises(ValueError, match=words):
            kernel_cases(**declared)
    with pytest.raises(TypeError, match="must be callable"):
        CASES[0].check("my_kernel")
    with pytest.raises(ValueError, match="no weights to pack"):
        quantizer_cases()[0].check(quantizer, pack=nvfp4.pack)
    with pytest.raises(AssertionError, match="is tuple, but must be an NVFP4 QuantizedTensor"):
        quantizer_cases()[0].check(lambda x, global_scale: (x, x))


def test_a_plain_import_reaches_it_and_stays_light():
    heavy = {"pytest", "torch", "numba", "matplotlib"}
    script = (
        "import sys, nvfp4; print('nvfp4.testing' in sys.modules); "
        f"nvfp4.testing.kernel_cases(library='torch'); print({heavy} & set(sys.modules))"
    )
    assert output_of(python("-c", script)).split() == ["False", "set()"]
    with pytest.raises(AttributeError, match="no attribute 'tseting'"):
        _ = nvfp4.tseting
