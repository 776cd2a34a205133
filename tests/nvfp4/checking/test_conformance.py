"""Our own backends and quantizers pass the suite."""

from functools import partial

import pytest

import nvfp4
from nvfp4.testing import kernel_cases, quantizer_cases
from tests.support import DTYPES, RECIPES

OPTIONS = ["bias", "limit", "alpha", "beta", "expert_offsets"]
ON_ANY_DEVICE = [*OPTIONS, "global_kind", "empty", "strided", "deterministic", "batch_invariant"]
ON_A_GPU = ["streams", "graphs", "large"]
OTHER_CALLS = [
    pytest.param("gemm", "nvfp4", "float16"),
    pytest.param("gemm", "nf4", "float32", marks=pytest.mark.slow),
    pytest.param("gate_up_swiglu", "mxfp4", "fp8"),
    pytest.param("gate_up_swiglu", "mxfp4", "mxfp4", marks=pytest.mark.slow),
    pytest.param("gate_up_swiglu", "fp4", "fp4", marks=pytest.mark.slow),
]


def check(case, backend, op="gate_up_swiglu"):
    options = {"split_k": 1} if case.name == "batch_invariant" else {}
    case.check(partial(getattr(nvfp4, op), **options), pack=partial(nvfp4.pack, backend=backend))


def test_one_case(backend):
    (case,) = (case for case in kernel_cases() if case.name == "separate_globals")
    check(case, backend)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("case", kernel_cases(x=["bfloat16", "nvfp4"], supports=ON_ANY_DEVICE), ids=str)
def test_the_fused_kernel(backend, case):
    check(case, backend)


@pytest.mark.too_big_to_emulate
@pytest.mark.parametrize(("op", "format", "x"), OTHER_CALLS)
def test_other_operations_and_formats(backend, op, format, x):
    for case in kernel_cases(op, format=format, x=x, supports=ON_ANY_DEVICE):
        check(case, backend, op)


@pytest.mark.parametrize("x", ["bfloat16", "nvfp4"])
def test_arrays_on_a_gpu(gpu_backend, gpu_library, x):
    for case in kernel_cases(x=x, supports=ON_ANY_DEVICE + ON_A_GPU, library=gpu_library.name):
        check(case, gpu_backend)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_quantizer(quantizer, recipe):
    for case in quantizer_cases(recipe=recipe, x=DTYPES, supports=["amax", "nan"], library=quantizer.name):
        case.check(partial(nvfp4.quantize, recipe=recipe, check_finite=False))
