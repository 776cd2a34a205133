import numpy as np
import pytest
from scipy.special import expit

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
