"""Gradients agree with those that torch finds on the dequantized weights."""

import weakref
from functools import partial

import pytest

import nvfp4
from tests.nvfp4.torch.support import E, K, N, assert_same, nt, routes, tokens, torch, weight, weights
from tests.support import EMULATED

F = torch.nn.functional
CLAMPED = {"limit": 0.75, "alpha": 1.702, "beta": 1.0}
FORMULAS = {
    "swiglu": ({}, lambda g, u: g * g.sigmoid() * u),
    "clamped": (
        CLAMPED,
        lambda g, u: (a := g.clamp(max=0.75)) * (1.702 * a).sigmoid() * (u.clamp(-0.75, 0.75) + 1),
    ),
    "geglu": ({"activation": "geglu"}, lambda g, u: F.gelu(g, approximate="tanh") * u),
    "relu2": ({"activation": "relu2"}, lambda g, u: u.clamp(min=0) ** 2),
}


def exact_tokens(device, *leading):
    """The kernels round x to bfloat16, and float32 results show any further error."""
    return tokens(device, *leading).float().requires_grad_()


def floats(q, device):
    """The kernels round NF4's values to bfloat16, which could tip a clamp."""
    return nvfp4.dequantize(q, "bfloat16" if q.format == "nf4" else "float32").to(device, torch.float64)


def assert_gradients(y, expected, inputs, tolerance=1e-5):
    """A gradient may differ by this share of its largest element."""
    grad = torch.randn_like(y)
    found, wanted = (torch.autograd.grad(each, inputs, grad.to(each.dtype)) for each in (y, expected))
    for actual, right in zip(found, wanted, strict=True):
        assert right.any()
        torch.testing.assert_close(actual, right, rtol=0, atol=tolerance * float(right.abs().max()))


def block(kind, name, device, **options):
    """Returns a module with biases, and its formula in float64 for one expert."""
    qs, (settings, formula) = weights(kind is nt.MoE, **options), FORMULAS[name]
    biases = [torch.randn(q.shape[:-1]) / 4 for q in qs]
    gate, gate_bias = (None, None) if name == "relu2" else (qs[0], biases[0])
    module = kind(gate, *qs[1:], bias=(gate_bias, biases[1]), down_bias=biases[2], device=device, **settings)

    def project(x, index, expert):
        return F.linear(
            x.double(), floats(qs[index], device)[expert], biases[index][expert].double().to(device)
        )

    return module, lambda x, e=...: project(formula(project(x, 0, e), project(x, 1, e)), 2, e)


def mixture(formula, x, ids, scales):
    return sum(formula(x, e) * (scales * (ids == e)).sum(-1, keepdim=True) for e in range(E))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4"])
@pytest.mark.parametrize("name", FORMULAS)
def test_mlp_and_moe(device, name, format):
    tolerance = 2**-7 if format == "nf4" else 1e-5  # A backward pass in float32 does not round NF4.
    x, (module, formula) = exact_tokens(device, 2, 3), block(nt.MLP, name, device, format=format)
    assert_gradients(module(x), formula(x), [x], tolerance)

    x, (module, formula) = exact_tokens(device, 9), block(nt.MoE, name, device, format=format)
    ids, scales = routes(device, 9)
    ids[0], ids[1], ids[ids == 1] = -1, 2, 0  # One token goes nowhere, one goes twice, and expert 1 is idle.
    assert_gradients(
        module(x, ids, scales.requires_grad_()), mixture(formula, x, ids, scales), [x], tolerance
    )
    # An expert's result is the gradient of its weight, and the hidden values behind it have 8 bits.
    assert_gradients(module(x, ids, scales), mixture(formula, x, ids, scales), [scales], 2**-7)


def test_linear_keeps_neither_x_nor_a_decoded_weight(device, monkeypatch):
    q, x, kept, decoded = weight(N, K), exact_tokens(device, 5), [], []
    layers = nt.Linear(q, torch.randn(N), device=device), nt.Linear(weight(K, N), device=device)
    assert_gradients(layers[0](x), x.double() @ floats(q, device).T, [x])

    def decode(real, *arguments):
        assert not any(earlier() is not None for earlier in decoded)
        decoded.append(weakref.ref(values := real(*arguments)))
        return values

    monkeypatch.setattr(nvfp4, "dequantize", partial(decode, nvfp4.dequantize))
    monkeypatch.setattr(nt._backward, "expand", partial(decode, nt._backward.expand))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layers[1](layers[0](x)).sum().backward()
    assert len(decoded) == 2 and not any(t.is_floating_point() for t in kept)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_linear_has_the_op_s_gradient_without_it(device, monkeypatch, dtype, autocast):
    q, x = weight(N, K), tokens(device, 2, 3).to(dtype).requires_grad_()
    with torch.autocast(device, torch.bfloat16, autocast):
        expected = nt.gemm(x, nt.pack(q, device=device))
        monkeypatch.setattr(nt._functions, "gemm", None)
        y = nt.Linear(q, device=device)(x)
    grad = torch.randn_like(y)
    assert_same(y.detach(), expected.detach())
    assert_same(*(torch.autograd.grad(each, x, grad) for each in (y, expected)))
    y.mul_(2)  # Models change a layer's result in place.


@pytest.mark.parametrize("name", FORMULAS)
def test_a_block_with_a_hooked_layer_keeps_only_the_activation_s_inputs(device, monkeypatch, name):
    monkeypatch.setattr(nt._autograd, "_LARGE", 2 * 3 * N)
    x, (module, formula), kept = exact_tokens(device, 2, 3), block(nt.MLP, name, device), []
    module.up_proj.register_forward_hook(lambda *_: None)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        y = module(x)
    assert kept == [(2, 3, N)] * (1 if name == "relu2" else 2)
    assert_gradients(y, formula(x), [x])


@pytest.mark.parametrize("op", ["gemm", "gate_up", "gate_up_swiglu", "gate_up_geglu"])
def test_grouped_operations(device, op):
    gate, up, _ = weights(stacked=True)
    w, x = nt.pack(*([gate] if op == "gemm" else [gate, up]), device=device), exact_tokens(device, 7)
    y = getattr(nt, op)(x, w, expert_offsets=torch.tensor([2, 2, 5], dtype=torch.int32, device=device))
    g, u = (
        torch.cat([x[:2].double() @ m[0].T, x[2:5].double() @ m[2].T])
        for m in (floats(gate, device), floats(up, device))
    )
    expected = g if op == "gemm" else u if op == "gate_up" else FORMULAS[op.removeprefix("gate_up_")][1](g, u)
    assert_gradients(y[1] if op == "gate_up" else y, F.pad(expected, (0, 0, 0, 2)), [x])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tokens_autocast_and_checkpointing(device, dtype):
    from torch.utils.checkpoint import checkpoint

    x, (module, formula) = exact_tokens(device, 5), block(nt.MLP, "swiglu", device)
    tolerance = 4 * torch.finfo(dtype).eps  # The gradient is rounded to the dtype eight times on its way.
    assert_gradients(module(x.to(dtype)), formula(x), [x], tolerance)
    with torch.autocast(device, dtype):
        y = module(x)
    assert_gradients(y, formula(x), [x], tolerance)
    (plain,) = torch.autograd.grad(module(x).sum(), x)
    for reentrant in (False, True):
        x.grad = None
        checkpoint(module, x, use_reentrant=reentrant).sum().backward()
        assert_same(x.grad, plain)


def test_compiled_gradients_have_the_same_bits(compiler):
    device, backend = compiler
    mlp, moe = block(nt.MLP, "clamped", device)[0], block(nt.MoE, "geglu", device)[0]
    linear, (ids, scales) = nt.Linear(weight(N, K), device=device), routes(device, 5)
    inputs = exact_tokens(device, 5), scales.requires_grad_()

    def model(x, scales):
        return linear(moe(mlp(nt.fake_quantize(x)), ids, scales))

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same(*(torch.autograd.grad(each(*inputs).square().sum(), inputs) for each in (compiled, model)))


def test_no_tokens_give_empty_gradients(device):
    x, (ids, scales) = exact_tokens(device, 0), routes(device, 0)
    y = block(nt.MoE, "swiglu", device)[0](
        block(nt.MLP, "swiglu", device)[0](x), ids, scales.requires_grad_()
    )
    assert [grad.shape for grad in torch.autograd.grad(y.sum(), (x, scales))] == [(0, K), (0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("sm90", marks=EMULATED)])
def test_a_kernels_packed_weights_give_the_same_gradient(backend):
    (gate, up, _), x = weights(), exact_tokens("cpu", 3)
    y = nt.gate_up_swiglu(x, nt.pack(gate, up, backend=backend, emulate=True))
    assert_gradients(y, F.silu(x.double() @ floats(gate, "cpu").T) * (x.double() @ floats(up, "cpu").T), [x])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "options", [{}, {"method": "search", "recipe": "torchao"}, {"format": "mxfp4"}, {"format": "nf4"}]
)
def test_fake_quantize_has_our_values_and_passes_the_gradient(device, dtype, options):
    x = tokens(device, 5, dtype=dtype).requires_grad_()
    y, grad = nt.fake_quantize(x, **options), torch.randn_like(x)
    assert_same(y.detach(), nvfp4.dequantize(nvfp4.quantize(x.detach(), **options)).to(dtype))
    assert_same(torch.autograd.grad(y, x, grad)[0], grad)
