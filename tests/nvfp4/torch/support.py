"""Tensors and modules that the PyTorch tests share."""

import pytest

import nvfp4
from tests.support import assert_bits, assert_same_tensor

torch = pytest.importorskip("torch")
nt = pytest.importorskip("nvfp4.torch")
torch.set_num_threads(1)  # on such small tensors, threads only spin while other test processes hold the cores

K, N, E = 64, 128, 3
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="this torch has no CUDA")]


def on_gpu(test):
    return ON_GPU[0](ON_GPU[1](test))


def tokens(device, *leading, dtype=torch.bfloat16):
    return torch.randn(*leading, K).to(device, dtype)


def routes(device, count):
    return torch.randint(-1, E, (count, 2)).to(device), torch.rand(count, 2).to(device)


def weight(n, k, stacked=False, **options):
    if stacked:
        return nvfp4.stack([weight(n, k, **options) for _ in range(E)])
    return nvfp4.quantize(torch.randn(n, k) / k**0.5, **options)


def weights(stacked=False, **options):
    return [weight(n, k, stacked, **options) for n, k in ((N, K), (N, K), (K, N))]


def assert_same(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, nvfp4.QuantizedTensor):
        assert (actual.format, actual.shape) == (expected.format, expected.shape)
        assert_same_tensor(actual, expected)
    else:
        assert actual.device == expected.device
        assert_bits(actual, expected)


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.reshape(-1).view(torch.uint8).cpu() for t in (actual[name], tensor))), name
