"""A module goes around its custom op only when torch has no need to see the call."""

import pytest

import nvfp4
from tests.nvfp4.torch.support import K, assert_same, nt, routes, tokens, torch, weights
from tests.nvfp4.torch.test_ops import Recorder

MODULES = {
    "linear": lambda device, **options: nt.Linear(weights()[0], device=device, **options),
    "mlp": lambda device, **options: nt.MLP(*weights(), device=device, **options),
    "moe": lambda device, **options: nt.MoE(*weights(True), device=device, **options),
}
each_module = pytest.mark.parametrize("kind", MODULES)


def caller(kind, device, **options):
    module, routing = MODULES[kind](device, **options), routes(device, 5) if kind == "moe" else ()
    return lambda x: module(x, *routing)


@each_module
@pytest.mark.parametrize("options", [{}, {"activation_format": "nvfp4", "x_global_scale": 0.01}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_plain_call_has_the_op_s_result_without_it(device, monkeypatch, kind, options, dtype):
    call, x = caller(kind, device, **options), tokens(device, 5).to(dtype)
    if kind == "linear" and options and dtype == torch.float64:
        x = x.float()  # A W4A4 layer's result has the dtype of x, which float64 cannot be.
    with Recorder() as recorder:
        expected = call(x)
    assert recorder.calls
    for name in ("gemm", "mlp", "moe", "quantize"):
        monkeypatch.setattr(nt._functions, name, None)
    with torch.no_grad():
        results = call(x), call(x.clone().requires_grad_()), call(torch._neg_view(-x))
    for result in results:
        assert_same(result, expected)
        assert result.is_contiguous() and not result.requires_grad


@each_module
@pytest.mark.filterwarnings("ignore:.*trace")
def test_a_trace_sees_the_op(kind):
    call, x = caller(kind, "cpu"), tokens("cpu", 5)
    traced = torch.jit.trace(call, -x, check_trace=False)
    assert_same(traced(x), call(x))


def test_routing_weights_that_need_a_gradient_get_one():
    ids, factors = routes("cpu", 5)
    MODULES["moe"]("cpu")(tokens("cpu", 5), ids, factors.requires_grad_()).sum().backward()
    assert factors.grad.any()


def test_wrapped_and_negated_tensors_give_their_values(device):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    x, w = tokens(device, 5), nvfp4.pack(weights()[0], device=device)
    for call in (lambda x: nvfp4.gemm(x, w), lambda x: nvfp4.dequantize(nvfp4.quantize(x))):
        expected = call(x)
        for given in (AsyncCollectiveTensor(x), torch._neg_view(-x), torch.nn.Parameter(x)):
            for _ in range(2):
                assert_same(call(given), expected)
    with pytest.raises(TypeError, match="negative view"):
        nvfp4.gemm(x, w, out=torch._neg_view(nvfp4.gemm(x, w)))


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, x):
        return torch.Tensor._make_wrapper_subclass(cls, x.shape, dtype=x.dtype, device=x.device)

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("it must be refused before it is used")


@pytest.mark.parametrize(
    "hollow",
    [
        Wrapper,
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    ],
)
def test_tensors_with_no_plain_memory_are_refused_wherever_they_stand(device, hollow):
    x, (ids, factors) = tokens(device, 5), routes(device, 5)
    w, stacks = nvfp4.pack(weights()[0], device=device), weights(True)
    pair, down = nvfp4.pack(*stacks[:2], device=device), nvfp4.pack(stacks[2], device=device)
    ends, scale = torch.tensor([1, 2, 5], dtype=torch.int32, device=device), torch.ones(1, device=device)
    for call, good in [
        (lambda x: nvfp4.gemm(x, w), x),
        (lambda out: nvfp4.gemm(x, w, out=out), nvfp4.gemm(x, w)),
        (lambda ends: nvfp4.gate_up_swiglu(x, pair, expert_offsets=ends), ends),
        (lambda factors: nvfp4.moe(x, pair, down, ids, factors), factors),
        (nvfp4.quantize, x),
        (lambda scale: nvfp4.quantize(x, global_scale=scale), scale),
    ]:
        call(good)
        with pytest.raises(TypeError, match="not in plain memory"):
            call(hollow(good))


def test_a_dtensor_is_refused_by_functions_and_modules():
    from torch.distributed.tensor import DeviceMesh, DTensor

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(torch.ones(5, K), DeviceMesh("cpu", [0]))
        for call in (nvfp4.quantize, nt.quantize, *(caller(kind, "cpu") for kind in MODULES)):
            with pytest.raises(TypeError, match="to_local"):
                call(x)
    finally:
        torch.distributed.destroy_process_group()
