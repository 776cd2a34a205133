import copy
import pickle

import pytest

import nvfp4
from tests.nvfp4.torch.support import K, N, assert_same, assert_same_state, nt, tokens, torch, weight


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_it_is_gemm(device, format, dtype):
    q, bias, x = weight(N, K, format=format), torch.randn(N), tokens(device, 2, 3, dtype=dtype)
    expected = nvfp4.gemm(x, nvfp4.pack(q, bias=bias, device=device))
    assert_same(nt.Linear(q, bias, device=device)(x), expected)


@pytest.mark.parametrize("scale", [None, 400.0])
def test_it_quantizes_x_when_asked(device, scale):
    q, x = weight(N, K), tokens(device, 5)
    options = (
        {"global_scale": scale, "global_kind": "divide", "recipe": "compressed_tensors"} if scale else {}
    )
    expected = nvfp4.gemm(nvfp4.quantize(x, **options), nvfp4.pack(q, device=device), out_dtype="bfloat16")
    linear = nt.Linear(
        q, activation_format="nvfp4", x_global_scale=scale, global_kind="divide", device=device
    )
    assert_same(linear(x), expected)


def test_its_state_dict_is_an_exporters_layer(device):
    linear, other = (
        nt.Linear(weight(N, K), torch.randn(N), x_global_scale=scale, device=device) for scale in (0.5, None)
    )
    state, x = linear.state_dict(), tokens(device, 3)
    assert set(state) == {"weight", "weight_scale", "weight_scale_2", "input_scale", "bias"}
    other.load_state_dict(state)
    for each in other, copy.deepcopy(linear), pickle.loads(pickle.dumps(linear)):
        assert_same_state(each.state_dict(), state)
        assert_same(each(x), linear(x))
    with pytest.raises(RuntimeError, match="keeps its old weights"):
        linear.load_state_dict(torch.nn.Linear(K, N).state_dict())


def test_it_describes_its_weight_but_gives_no_values(device):
    linear = nt.Linear(weight(N, K), bias := torch.randn(N)).to(device, torch.float16)
    assert isinstance(linear, torch.nn.Linear) and not list(linear.parameters())
    assert (linear.out_features, linear.in_features) == linear.weight.shape == (N, K)
    assert (linear.weight.dtype, linear.weight.device.type) == (torch.float16, device)
    assert_same(linear.bias.cpu(), bias)
    with pytest.raises(TypeError, match="no float values"):
        torch.nn.functional.linear(tokens(device, 1), linear.weight)
    with pytest.raises(ValueError, match="takes a matrix"):
        nt.Linear(weight(N, K, stacked=True))


@pytest.mark.parametrize("activation_format", [None, "nvfp4"])
def test_layers_share_one_compiled_graph(compiler, activation_format):
    device, backend = compiler
    x = tokens(device, 2, 3)
    compiled = torch.compile(lambda f, x: f(x.to(f.weight.dtype)), fullgraph=True, backend=backend)
    for stance, scale in ("default", 0.002), ("fail_on_recompile", 0.003):
        linear = nt.Linear(weight(N, K), activation_format=activation_format, x_global_scale=scale).to(device)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(linear, x), linear(x))
