"""numba-cuda's own launches inside `emulate`."""

import math

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError
from nvfp4.testing import emulate
from tests.support import needs_toolchain

cuda = pytest.importorskip("numba.cuda")
pytestmark = [pytest.mark.emulated, needs_toolchain]


@cuda.jit(device=True)
def mirrored(index):
    return cuda.blockDim.x - 1 - index


def make_reverse(synchronise):
    @cuda.jit
    def reverse(rows):
        stage = cuda.shared.array(0, np.float32)
        stage[cuda.threadIdx.x] = rows[cuda.blockIdx.x, cuda.threadIdx.x]
        if synchronise:
            cuda.syncthreads()
        rows[cuda.blockIdx.x, cuda.threadIdx.x] = stage[mirrored(cuda.threadIdx.x)]

    return reverse


@pytest.mark.parametrize(
    ("card", "order"), [("sm_80", "C"), ("sm_90", "F"), ("sm_100", "C"), ("sm_120a", "F")]
)
def test_a_launch_with_dynamic_shared_memory(rng, card, order):
    x = rng.standard_normal((3, 96), np.float32)
    rows = x.copy(order)
    with emulate(card):
        make_reverse(True)[3, 96, 0, 96 * 4](rows)
        cuda.synchronize()
    assert np.array_equal(rows, x[:, ::-1])


def test_a_race_names_the_user_s_line():
    kernel = make_reverse(False)
    first = kernel.py_func.__code__.co_firstlineno
    where = rf"from .*test_emulate_numba\.py:({first + 3}|{first + 6})\)"
    with emulate("sm_100"), pytest.raises(EmulationError, match=f"(no barrier|uninitialised).*{where}"):
        kernel[1, 64, 0, 256](np.zeros((1, 64), np.float32))


def test_a_tuple_of_one_type_is_a_parameter_for_each_item():
    @cuda.jit
    def fill(out, values):
        out[cuda.grid(1)] = values[cuda.grid(1)]

    out = np.zeros(3)
    with emulate("sm_90"):
        fill[1, 3](out, (1.5, 2.5, 4.0))
    assert out.tolist() == [1.5, 2.5, 4.0]


def test_scalars_tuples_and_forall():
    @cuda.jit
    def fill(out, pair, flag, half, turn):
        i = cuda.grid(1)
        if i < out.size and flag:
            out[i] = half
            out[i] += pair[0] * i + pair[1] + turn.imag

    out = np.zeros(300)
    with emulate("sm_90"):
        fill.forall(300)(out, (2, np.float32(0.25)), True, np.float16(0.5), 3j)
    assert np.array_equal(out, 2 * np.arange(300) + 3.75)


def test_a_declared_signature_converts_the_arguments():
    out = np.zeros(1)
    with emulate("sm_100"):

        @cuda.jit("void(float64[::1], float32)")
        def put(out, value):
            out[0] = value

        put[1, 1](out, 0.1)
        assert out[0] == np.float32(0.1)
        with pytest.raises(TypeError, match="put takes"):
            put[1, 1](out.astype(np.int8), 0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_math_library(dtype):
    @cuda.jit
    def apply(x, out):
        i = cuda.grid(1)
        out[0, i], out[1, i], out[2, i] = math.exp(x[i]), math.sin(x[i] * x[i] * x[i]), math.tanh(x[i])
        out[3, i], out[4, i], out[5, i] = math.log(x[i]), x[i] ** x[0], math.erf(x[i]) / math.sqrt(x[i])
        cuda.atomic.max(out, (6, 0), x[i])

    x, out = np.linspace(0.5, 64, 32, dtype=dtype), np.zeros((7, 32), dtype)
    with emulate("sm_100"):
        apply[1, 32](x, out)
    ratios = np.vectorize(math.erf)(x) / np.sqrt(x)
    expected = [np.exp(x), np.sin(x * x * x), np.tanh(x), np.log(x), np.sqrt(x), ratios]
    np.testing.assert_allclose(out[:6], expected, rtol=8 * np.finfo(dtype).eps)
    assert out[6, 0] == 64


def test_bad_input():
    reverse, rows = make_reverse(True), np.zeros((2, 64), np.float32)
    with pytest.raises(ValueError, match=r"card='b200' is not one that is emulated; use one of sm_80"):
        emulate("b200").__enter__()
    with emulate("sm_120"):
        with pytest.raises(ValueError, match="at most 101376"):
            reverse[1, 64, 0, 200_000](rows)
        with pytest.raises(TypeError, match="reverse takes 1 arguments, but got 2"):
            reverse[1, 64](rows, 1)
        with pytest.raises(ValueError, match="not contiguous"):
            reverse[1, 32, 0, 256](rows[:, ::2])
