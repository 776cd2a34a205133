"""Our own backends and quantizers pass the suite."""

from functools import partial

import pytest

import nvfp4
from nvfp4.testing import kernel_cases, quantizer_cases
from tests.support import DTYPES, RECIPES

OPTIONS = ["bias", "limit", "alpha", "beta", "expert_offsets"]
ON_ANY_DEVICE = [*OPTIONS, "global_kind", "empty", "strided", "deterministic", "batch_invariant"]
ON_A_GPU = ["streams", "graphs", "large"]
BOTH = ["bfloat16", "nvfp4"]
NAMES = list(dict.fromkeys(case.name for case in kernel_cases(x=BOTH, supports=ON_ANY_DEVICE)))
FLOAT_X_ONLY = set(NAMES) - {case.name for case in kernel_cases(x="nvfp4", supports=ON_ANY_DEVICE)}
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
    """With float32 results it needs only a kernel that other tests compile too."""
    (case,) = (case for case in kernel_cases() if case.name == "separate_globals")
    case.check(partial(nvfp4.gate_up_swiglu, out_dtype="float32"), pack=partial(nvfp4.pack, backend=backend))


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("name", NAMES)
def test_the_fused_kernel(request, backend, name):
    # Emulation is slow, and with the other kind of x a backend runs a kernel that is emulated here anyway.
    own = ["nvfp4" if backend in ("sm100", "sm120") and name not in FLOAT_X_ONLY else "bfloat16"]
    emulated = request.node.get_closest_marker("emulated") and name != "x_global"
    cases = kernel_cases(x=own if emulated else BOTH, supports=ON_ANY_DEVICE)
    chosen = [case for case in cases if case.name == name]
    assert chosen
    for case in chosen:
        check(case, backend)


@pytest.mark.too_big_to_emulate
@pytest.mark.parametrize(("op", "format", "x"), OTHER_CALLS)
def test_other_operations_and_formats(backend, op, format, x):
    for case in kernel_cases(op, format=format, x=x, supports=ON_ANY_DEVICE):
        check(case, backend, op)


@pytest.mark.parametrize("x", BOTH)
def test_arrays_on_a_gpu(gpu_backend, gpu_library, x):
    for case in kernel_cases(x=x, supports=ON_ANY_DEVICE + ON_A_GPU, library=gpu_library.name):
        check(case, gpu_backend)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_quantizer(quantizer, recipe):
    for case in quantizer_cases(recipe=recipe, x=DTYPES, supports=["amax", "nan"], library=quantizer.name):
        case.check(partial(nvfp4.quantize, recipe=recipe, check_finite=False))
