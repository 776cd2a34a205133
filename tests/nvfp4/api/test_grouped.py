"""Stacked weights with `expert_offsets`, and activations that are quantized expert by expert."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nvfp4
from nvfp4 import QuantizedTensor, reference
from tests.support import (
    EMULATED,
    assert_bits,
    assert_same_tensor,
    exact_tensor,
    random_stack,
    random_stacked_pair,
    random_tensor,
    random_x,
    run_and_compare,
)

F32 = {"out_dtype": "float32"}
both_kinds_of_x = pytest.mark.parametrize("x_dtype", ["bfloat16", "nvfp4"])


def exact_x(values, x_dtype):
    return exact_tensor(values) if x_dtype == "nvfp4" else np.asarray(values, x_dtype)


def rows_of(x, rows):
    return (
        replace(x, codes=x.codes[rows], scales=x.scales[rows]) if isinstance(x, QuantizedTensor) else x[rows]
    )


@both_kinds_of_x
def test_each_expert_has_its_own_gate_and_up_globals(backend, x_dtype):
    one = np.eye(1, 64)
    gate, up = (
        nvfp4.stack([exact_tensor(one, global_scale=g) for g in globals])
        for globals in ([1, 4, 1], [4, 1, 1])
    )
    w, x = nvfp4.pack(gate, up, backend=backend), exact_x(np.tile(one, (3, 1)), x_dtype)
    got = nvfp4.gate_up_swiglu(x, w, expert_offsets=[1, 2, 3], **F32)
    assert got.ravel() == pytest.approx([2.92423, 3.92806, 0.73106], abs=1e-5)


@both_kinds_of_x
@pytest.mark.parametrize("n", [144, pytest.param(2880, marks=pytest.mark.slow_to_emulate)])
def test_padded_experts(backend, x_dtype, n):
    experts = nvfp4.stack([exact_tensor(np.ones((n, 64)), scale=0x38 + 8 * e) for e in range(3)])
    got = nvfp4.gemm(
        exact_x(np.ones((3, 64)), x_dtype),
        nvfp4.pack(experts, backend=backend),
        expert_offsets=[1, 2, 3],
        **F32,
    )
    assert_bits(got, np.float32([[64], [128], [256]]).repeat(n, 1))


@both_kinds_of_x
def test_groups_equal_dense_calls_and_later_rows_are_zero(rng, backend, x_dtype):
    offsets, pair = np.cumsum([0, 3, 0, 0, 129, 0]), random_stacked_pair(rng, 6, 9, 48)
    x, w = random_x(rng, 140, 48, x_dtype), nvfp4.pack(*pair, backend=backend)
    got, adder = (
        nvfp4.gate_up_swiglu(x, w, expert_offsets=offsets, **F32),
        nvfp4.plan(x, w, expert_offsets=offsets).summation,
    )
    for expert, rows in ((1, slice(0, 3)), (4, slice(3, 132))):
        assert_bits(
            got[rows],
            reference.gate_up_swiglu(
                rows_of(x, rows), pair[0][expert], pair[1][expert], summation=adder, **F32
            ),
        )
    assert_bits(got[132:], np.zeros((8, 9), np.float32))
    assert nvfp4.gate_up_swiglu(rows_of(x, slice(0)), w, expert_offsets=[0] * 6).shape == (0, 9)
    assert_bits(
        nvfp4.gate_up_swiglu(rows_of(x, slice(5)), w, expert_offsets=[0] * 6, **F32),
        np.zeros((5, 9), np.float32),
    )


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    st.lists(st.sampled_from([0, 0, 1, 2, 7, 8, 9, 17, 40]), min_size=1, max_size=40),
    st.integers(0, 9),
    st.booleans(),
)
@pytest.mark.slow_to_emulate
def test_any_group_sizes_give_the_oracle_s_bits(backend, sizes, spare, quantized):
    rng, offsets = np.random.default_rng(sizes), np.cumsum(sizes)
    x = random_x(rng, offsets[-1] + spare, 80)
    x = nvfp4.quantize(x, expert_offsets=offsets) if quantized else x
    run_and_compare(
        "gate_up_swiglu",
        x,
        random_stacked_pair(rng, len(sizes), 10, 80),
        backend,
        expert_offsets=offsets,
        **F32,
    )


@both_kinds_of_x
@pytest.mark.parametrize("op", ["gemm", "gate_up"])
@pytest.mark.slow_to_emulate
def test_each_expert_has_its_own_bias(rng, backend, library, op, x_dtype):
    zeros, biases = (
        nvfp4.stack([exact_tensor(np.zeros((5, 16)))] * 3),
        rng.standard_normal((2, 3, 5), np.float32),
    )
    w = (
        nvfp4.pack(zeros, bias=biases[0], backend=backend)
        if op == "gemm"
        else nvfp4.pack(zeros, zeros, bias=tuple(biases), backend=backend)
    )
    x, offsets = library(random_x(rng, 5, 16, x_dtype)), library(np.int32([2, 3, 4]))
    results = getattr(nvfp4, op)(x, w, expert_offsets=offsets, **F32)
    for got, bias in zip(results if op == "gate_up" else [results], biases, strict=False):
        assert_bits(got, np.pad(bias[[0, 0, 1, 2]], ((0, 1), (0, 0))))


@pytest.mark.parametrize(("factors", "kind"), [([1, 2, 0.25], "multiply"), ([1, 0.5, 4], "divide")])
def test_each_expert_has_its_own_activation_global(backend, library, factors, kind):
    ones = library(exact_tensor(np.ones((5, 64))))
    x = QuantizedTensor(
        ones.codes,
        ones.scales,
        library(np.float32(factors)),
        global_kind=kind,
        expert_offsets=library(np.int32([1, 3, 4])),
    )
    w = nvfp4.pack(nvfp4.stack([exact_tensor(np.ones((2, 64)))] * 3), backend=backend)
    assert_bits(nvfp4.gemm(x, w), np.float32([[64], [128], [128], [16], [0]]).repeat(2, 1))
    assert_bits(nvfp4.dequantize(x), np.float32([[1], [2], [2], [0.25], [0]]).repeat(64, 1))


def test_unpack_returns_every_expert(rng, backend, library):
    pair = random_stacked_pair(rng, 3, 17, 48)
    w = nvfp4.pack(*map(library, pair), backend=backend)
    assert (w.shape, w.experts) == ((3, 17, 48), 3)
    for back, original in zip(nvfp4.unpack(w), pair, strict=True):
        assert_same_tensor(back, original)


def test_verify_sees_a_row_that_went_to_the_wrong_expert(rng):
    x, w = random_x(rng, 9, 32), nvfp4.pack(random_stack(rng, 3, 8, 32))
    assert nvfp4.verify(x, w, expert_offsets=[2, 5, 8], rows=[8, 0, 4])
    report = nvfp4.verify(x, w, expert_offsets=[2, 5, 8], result=nvfp4.gemm(x, w, expert_offsets=[2, 4, 8]))
    assert not report and "result[4, " in report.first_mismatch


BAD_OFFSETS = [[5, 2, 9], [-7, 3, 4], [3, 2**31 - 1, 4], [9, 0, 9], [-(2**31), 10**6, -1], [10**6] * 3]


@both_kinds_of_x
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_unchecked_offsets_never_leave_the_arrays(rng, kernel_backend, x_dtype, offsets):
    """The emulator reports any stray access, and so does `make memcheck`."""
    from nvfp4._api.checks import check_call
    from nvfp4._backends.gpu.memory import HostMemory
    from nvfp4.cuda_kernels.host.launch.gemm import Results

    x, w = random_x(rng, 9, 64, x_dtype), nvfp4.pack(random_stack(rng, 3, 2, 64), backend=kernel_backend)
    call = check_call("gemm", x, w, expert_offsets=[0] * 3, **F32)._replace(offsets=np.int32(offsets))
    memory = HostMemory(w._device, None)
    fenced = memory.upload(np.full((3, 9, 2), 7, np.float32))
    w._launch(memory, call, Results("float32", [memory.pointer(fenced) + 9 * 2 * 4]))
    before, result, after = memory.download(fenced)
    assert (before == 7).all() and (after == 7).all() and (result != 7).any()


def test_bad_offsets_on_the_host(rng, backend):
    x, w = random_x(rng, 9, 16), nvfp4.pack(random_stack(rng, 3, 2, 16), backend=backend)
    for offsets in BAD_OFFSETS:
        with pytest.raises(ValueError, match=r"expert_offsets\[\d\] is -?\d+, but must be from \d to M=9"):
            nvfp4.gemm(x, w, expert_offsets=offsets)
    for given_x, offsets, error, message in [
        (x, None, ValueError, "stack of 3 experts; pass expert_offsets"),
        (x, [0, 3, 6, 9], ValueError, r"\[E=3\].*no leading 0"),
        (x, [3.0, 6.0, 9.0], TypeError, "must hold integers"),
        (x[None], [3, 6, 9], ValueError, r"must be \[M, K\]"),
        (nvfp4.quantize(x, expert_offsets=[1, 2, 9]), [3, 6, 9], ValueError, "differ from expert_offsets"),
    ]:
        with pytest.raises(error, match=message):
            nvfp4.gemm(given_x, w, expert_offsets=offsets)
    dense = nvfp4.pack(random_tensor(rng, 2, 16), backend=backend)
    with pytest.raises(ValueError, match="these are one matrix"):
        nvfp4.gemm(x, dense, expert_offsets=[9])
    with pytest.raises(ValueError, match="a global scale for each expert's rows"):
        nvfp4.gemm(nvfp4.quantize(x, expert_offsets=[1, 2, 9]), dense)


def test_offsets_on_a_gpu_must_be_int32(rng, gpu_library):
    x, w = gpu_library(random_x(rng, 9, 16)), nvfp4.pack(random_stack(rng, 3, 2, 16))
    with pytest.raises(TypeError, match="convert it to int32"):
        nvfp4.gemm(x, w, expert_offsets=gpu_library(np.int64([3, 6, 9])))


@pytest.mark.parametrize("bad", [0, np.inf, -1, np.nan])
def test_an_uncalibrated_expert_is_named(rng, bad):
    x, w = random_x(rng, 3, 16), nvfp4.pack(random_stack(rng, 3, 16, 16))
    with pytest.raises(ValueError, match="expert 1 has global_scale"):
        nvfp4.quantize(x, global_scale=[1, bad, 1], expert_offsets=[1, 2, 3])
    with pytest.raises(ValueError, match="expert 1 has out_global_scale"):
        nvfp4.gemm(x, w, expert_offsets=[1, 2, 3], out_dtype="nvfp4", out_global_scale=[1, bad, 1])


OFFSETS = np.int32([2, 2, 7, 8])
SOURCES = [
    {},
    {"amax": 3},
    {"amax": np.float32([1, 0, 50, 2])},
    {"global_scale": 0.01},
    {"global_scale": np.float32([9, 1, 70, 3]), "global_kind": "divide"},
]


@pytest.fixture
def grouped_x(rng):
    x = random_x(rng, 10, 560) * np.float32([1, 1, 40, 40, 40, 40, 40, 0.01, 1e6, np.nan])[:, None]
    return x.astype("bfloat16")


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_grouped_quantize_equals_a_call_for_each_expert(quantizer, grouped_x, source):
    given = {name: quantizer(value) if np.ndim(value) else value for name, value in source.items()}
    q = nvfp4.quantize(quantizer(grouped_x), expert_offsets=quantizer(OFFSETS), check_finite=True, **given)
    values = nvfp4.dequantize(q)
    for expert, rows in enumerate([slice(0, 2), slice(2, 2), slice(2, 7), slice(7, 8)]):
        own = {name: value[expert] if np.ndim(value) else value for name, value in source.items()}
        expected = reference.quantize(grouped_x[rows], **own)
        scale = q.global_scale[expert] if q.global_scale.ndim else q.global_scale
        assert_same_tensor(
            QuantizedTensor(q.codes[rows], q.scales[rows], scale, global_kind=q.global_kind), expected
        )
        assert_bits(values[rows], reference.dequantize(expected))
    assert_bits(values[8:], np.zeros((2, 560), np.float32))


@pytest.mark.parametrize("source", [pytest.param(source, marks=EMULATED) for source in SOURCES], ids=str)
def test_the_grouped_quantizer_kernels_in_the_emulator(grouped_x, source):
    from nvfp4._backends.gpu.memory import HostMemory
    from nvfp4._backends.gpu.quantize import decode, quantize_in
    from nvfp4._core.interop import Origin
    from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu
    from nvfp4.reference.quantization import check_request

    memory, expected = (
        HostMemory(EmulatedGpu("sm_90a"), None),
        reference.quantize(grouped_x, expert_offsets=OFFSETS, **source),
    )
    options = source.get("amax"), source.get("global_scale"), source.get("global_kind", "multiply"), OFFSETS
    request, back = (
        check_request(grouped_x, "nvfp4", None, *options),
        memory.empty(grouped_x.shape, "float32"),
    )
    assert_same_tensor(quantize_in(memory, grouped_x, Origin("numpy"), request, False, False), expected)
    decode(memory, expected, "float32", memory.pointer(back))
    assert_bits(memory.download(back), reference.dequantize(expected))


def test_a_grouped_tensor_survives_a_pickle(grouped_x):
    q = nvfp4.quantize(grouped_x, expert_offsets=OFFSETS)
    assert_same_tensor(pickle.loads(pickle.dumps(q)), q)


@pytest.mark.gpu
def test_a_stack_of_over_4_gib(gpu_backend):
    torch, (experts, n, k) = pytest.importorskip("torch"), (132, 8192, 7168)
    codes = torch.randint(0, 256, (experts, n, k // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(0x20, 0x40, (experts, n, k // 16), dtype=torch.uint8, device="cuda")
    stack = QuantizedTensor(codes, scales)
    w, x = nvfp4.pack(stack, backend=gpu_backend), torch.randn(3, k, device="cuda").bfloat16()
    assert w.nbytes > 2**32
    for given_x in (x, nvfp4.quantize(x)):
        options = {"expert_offsets": [0] * (experts - 1) + [3], **F32}
        expected = reference.gemm(
            given_x,
            stack[-1],
            summation=nvfp4.plan(given_x, w, **options).summation,
            cols=slice(-64, None),
            **F32,
        )
        assert_bits(nvfp4.gemm(given_x, w, **options)[:, -64:], expected)
