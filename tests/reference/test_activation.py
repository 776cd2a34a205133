import numpy as np
import pytest
from scipy.special import expit, ndtr

from nvfp4 import reference
from nvfp4.reference.parallel import map_chunks
from tests.support import assert_bits


def worst_ulps(low, high, stride):
    """Over both signs of every `stride`-th float32 from `low` up to `high`."""
    first, last = np.float32([low, high]).view(np.uint32).tolist()

    def worst(piece):
        z = (first + stride * np.arange(piece.start, piece.stop)).astype(np.uint32).view(np.float32)
        z = np.concatenate([z, -z])
        truth = expit(z.astype(np.float64))
        ulps = np.abs(reference.sigmoid(z) - truth) / np.ldexp(1.0, np.frexp(truth)[1] - 24)
        return ulps[truth >= 2.0**-126].max()

    return max(map_chunks(worst, (last - first) // stride, 1 << 14))


def test_sigmoid_is_within_4_ulp():
    assert worst_ulps(0, 3e38, 1009) < 4
    assert worst_ulps(86, 88, 1) < 4  # where results turn subnormal


@pytest.mark.slow
def test_sigmoid_is_within_4_ulp_on_every_input():
    # Outside this range the sequence is constant: exp(-|z|) rounds to 1, or is 0.
    assert worst_ulps(2.0**-30, 89, 1) < 3.1


def test_sigmoid_ends():
    z = np.float32([0, -0.0, 20, np.inf, -100, -np.inf])
    assert_bits(reference.sigmoid(z), np.float32([0.5, 0.5, 1, 1, 0, 0]))
    assert reference.sigmoid(np.float32(-np.nan)).view(np.uint32) == 0x7FFFFFFF


@pytest.mark.parametrize(("limit", "alpha", "beta"), [(None, 1, 0), (0, 1, 0), (10, 1, 0), (7, 1.702, 1)])
def test_swiglu_follows_its_formula(rng, limit, alpha, beta):
    gate, up = 8 * rng.standard_normal((2, 50_000), np.float32)
    a = np.minimum(gate, limit or np.inf)
    u = np.clip(up, -(limit or np.inf), limit or np.inf).astype(float) + beta
    truth = a * expit((np.float32(alpha) * a).astype(float)) * u
    got = reference.swiglu(gate, up, limit=limit, alpha=alpha, beta=beta)
    np.testing.assert_allclose(got, truth, rtol=(4 + 1.5) * 2**-23)  # the sigmoid and three roundings


def test_nan_survives_the_clamp_and_zero_keeps_its_sign():
    got = reference.swiglu([np.nan, 1, 1, -1000], [1, np.nan, -0.0, 1], limit=7)
    assert got.view(np.uint32).tolist() == [0x7FFFFFFF, 0x7FFFFFFF, 0x80000000, 0x80000000]


def test_gpt_oss_activation(golden):
    data = np.load(golden / "quant/layouts/gpt_oss.npz")
    got = reference.swiglu(data["act_in"][..., 0::2], data["act_in"][..., 1::2], limit=7, alpha=1.702, beta=1)
    np.testing.assert_allclose(got, data["act_out"], rtol=2**-20)


def test_geglu_is_within_its_stated_error():
    """A rounding of the sigmoid's argument z is magnified by -z in the negative tail."""
    first, last = np.float32([2.0**-20, 12]).view(np.uint32)
    gate = np.arange(first, last, 211, dtype=np.uint32).view(np.float32)
    gate = np.concatenate([gate, -gate]).astype(np.float64)
    z = 2 * np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)
    truth, got = gate * expit(z), reference.geglu(gate, 1.0)
    ulps = np.abs(got - truth) / np.ldexp(1.0, np.frexp(truth)[1] - 24)
    assert (ulps < 5 + 3 * np.maximum(-z, 0))[expit(z) >= 2.0**-126].all()
    assert np.abs(got - truth)[gate < 0].max() < 6e-8
    assert np.abs(got - gate * ndtr(gate)).max() < 4.8e-4  # This is the tanh form's distance from exact GELU.


def test_geglu_is_the_gelu_of_gemma(rng):
    torch = pytest.importorskip("torch")
    gate, up = 3 * rng.standard_normal((2, 10_000), np.float32)
    truth = torch.nn.functional.gelu(torch.tensor(gate).double(), approximate="tanh").numpy() * up
    np.testing.assert_allclose(reference.geglu(gate, up), truth, rtol=2**-21, atol=2**-22)


def test_geglu_ends():
    gate = np.float32([0, -0.0, 1e30, -1e30, np.inf, -20, np.nan])  # The square of 1e30 overflows.
    assert_bits(reference.geglu(gate, 2.0)[:-1], np.float32([0, -0.0, 2e30, -0.0, np.inf, -0.0]))
    assert reference.geglu(gate, 2.0).view(np.uint32)[-1] == 0x7FFFFFFF


def test_relu2_is_correctly_rounded(rng):
    y = rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    y = np.concatenate([y[np.isfinite(y)], np.float32([0, -0.0, np.inf, -np.inf])])
    with np.errstate(over="ignore"):  # The square of a float32 is exact in float64.
        assert_bits(reference.relu2(y), np.where(y > 0, y.astype(np.float64) ** 2, 0).astype(np.float32))
    assert reference.relu2(np.float32(-np.nan)).view(np.uint32) == 0x7FFFFFFF
