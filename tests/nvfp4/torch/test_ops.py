import gc
from types import SimpleNamespace

import pytest

import nvfp4
from tests.nvfp4.torch.support import K, assert_same, nt, on_gpu, routes, tokens, torch, weights
from tests.support import output_of, python

# Each runs with `lib` as nvfp4 and as nvfp4.torch.
CALLS = {
    "gemm": lambda lib, x, a: lib.gemm(x, a.single, out_dtype=torch.float32),
    "gate_up": lambda lib, x, a: lib.gate_up(x.half()[None], a.pair, split_k=1),
    "swiglu": lambda lib, x, a: lib.gate_up_swiglu(x, a.pair, limit=0.5, alpha=1.702, beta=1),
    "geglu": lambda lib, x, a: lib.gate_up_geglu(x, a.pair),
    "geglu_moe": lambda lib, x, a: lib.moe(x, a.pairs, a.downs, *a.routes, activation="geglu"),
    "relu2": lambda lib, x, a: lib.gemm(x, a.single, activation="relu2"),
    "relu2_mlp": lambda lib, x, a: lib.mlp(x, a.single, a.down, activation="relu2"),
    "nvfp4_result": lambda lib, x, a: lib.gate_up_swiglu(
        lib.quantize(x, amax=3.0), a.pair, out_dtype="nvfp4", out_global_scale=300.0, out_global_kind="divide"
    ),
    "grouped": lambda lib, x, a: lib.gate_up(
        lib.quantize(x, expert_offsets=a.offsets), a.pairs, out_dtype="nvfp4", out_global_scale=a.scales
    ),
    "mlp": lambda lib, x, a: lib.mlp(x.float(), a.pair, a.down),
    "w4a4": lambda lib, x, a: lib.mlp(
        x, a.pair, a.down, activation_format="nvfp4", x_global_scale=0.002, hidden_global_scale=a.scales[1]
    ),
    "moe": lambda lib, x, a: lib.moe(x, a.pairs, a.downs, *a.routes),
    "quantized_input": lambda lib, x, a: lib.mlp(a.q, a.pair, a.down),
    "round_trip": lambda lib, x, a: lib.dequantize(lib.quantize(x, recipe="vllm"), torch.bfloat16),
    "search": lambda lib, x, a: lib.quantize(x, method="search"),
}
FORMAT_CALLS = {
    format: lambda lib, x, a, format=format: (q := lib.quantize(x, format), lib.dequantize(q))
    for format in ("mxfp4", "fp4", "fp8", "nf4")
} | {"flat_nf4": lambda lib, x, a: (q := lib.quantize(x[:, :21], "nf4"), lib.dequantize(q))}
each_call = pytest.mark.parametrize(
    "call", [pytest.param(c, id=n) for n, c in (CALLS | FORMAT_CALLS).items()]
)


def arguments(device):
    (gate, up, down), stacks = weights(), weights(stacked=True)
    return SimpleNamespace(
        single=nt.pack(gate, bias=torch.randn(gate.shape[0]), device=device),
        pair=nt.pack(gate, up, device=device),
        down=nt.pack(down, device=device),
        pairs=nt.pack(*stacks[:2], device=device),
        downs=nt.pack(stacks[2], device=device),
        offsets=torch.tensor([2, 2, 4], dtype=torch.int32, device=device),
        scales=torch.tensor([0.002, 0.003, 0.001], device=device),
        routes=routes(device, 5),
        q=nvfp4.quantize(tokens(device, 5)),
    )


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nvfp4":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@each_call
def test_ops_have_the_bits_of_the_functions_and_pass_opcheck(device, call):
    x, a = tokens(device, 5), arguments(device)
    with Recorder() as recorder:
        actual = call(nt, x, a)
    assert_same(actual, call(nvfp4, x, a))
    assert recorder.calls
    for op, args in recorder.calls:
        torch.library.opcheck(op, args)


@each_call
def test_compiled_calls_have_the_same_bits(compiler, call):
    device, backend = compiler
    x, a = tokens(device, 5), arguments(device)
    compiled = torch.compile(lambda x: call(nt, x, a), fullgraph=True, backend=backend)
    assert_same(compiled(x), call(nvfp4, x, a))


def test_a_compiled_result_is_a_quantized_tensor_like_any_other(compiler):
    device, backend = compiler
    x, a = tokens(device, 5), arguments(device)
    q = torch.compile(nt.quantize, fullgraph=True, backend=backend)(x)
    assert_same(nvfp4.gemm(q, a.single), nvfp4.gemm(nvfp4.quantize(x), a.single))
    assert_same(nvfp4.dequantize(q), nvfp4.dequantize(nvfp4.quantize(x)))


def test_one_graph_serves_all_weights_and_all_numbers_of_tokens(compiler):
    device, backend = compiler
    compiled = torch.compile(
        lambda x, w: nt.gate_up_swiglu(x, w), fullgraph=True, dynamic=True, backend=backend
    )
    for count in (5, 2, 300):
        x, w = tokens(device, count), nt.pack(*weights()[:2], device=device)
        with torch.compiler.set_stance("default" if count == 5 else "fail_on_recompile"):
            assert_same(compiled(x, w), nvfp4.gate_up_swiglu(x, w))


@on_gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_captured_graph_follows_its_input(name):
    x, a, graph = tokens("cuda", 5), arguments("cuda"), torch.cuda.CUDAGraph()
    CALLS[name](nt, x, a)
    with torch.cuda.graph(graph):
        result = CALLS[name](nt, x, a)
    x.copy_(tokens("cuda", 5))
    graph.replay()
    assert_same(result, CALLS[name](nvfp4, x, a))


@pytest.mark.parametrize("name", ["grouped", "nvfp4_result", "w4a4", "round_trip"])
def test_backward_through_quantized_activations_fails_even_beside_a_residual(device, name):
    x, a = tokens(device, 5).requires_grad_(), arguments(device)
    y = CALLS[name](nt, x, a)
    y = nt.dequantize(y[0]) if name == "grouped" else nt.dequantize(y) if name == "nvfp4_result" else y
    with pytest.raises(RuntimeError, match="has no backward"):
        (y.sum() + x.sum()).backward()


def test_a_compiled_w4a4_forward_runs_with_gradients_on_and_its_backward_fails(compiler):
    device, backend = compiler
    x, a = tokens(device, 5).requires_grad_(), arguments(device)
    y = torch.compile(lambda x: x + CALLS["w4a4"](nt, x, a), fullgraph=True, backend=backend)(x)
    assert_same(y, x + CALLS["w4a4"](nvfp4, x, a))
    with pytest.raises(RuntimeError, match="has no backward"):
        y.sum().backward()


def test_a_graph_that_outlives_its_weights_says_so(device):
    x, w = tokens(device, 5), nt.pack(weights()[0], device=device)
    with Recorder() as recorder:
        nt.gemm(x, w)
    ((op, args),) = recorder.calls
    del w
    gc.collect()
    with pytest.raises(RuntimeError, match="were freed"):
        op(*args)


def test_bad_calls_are_refused(device):
    x, a = tokens(device, 5), arguments(device)
    for error, words, call in (
        (TypeError, "nvfp4.torch.pack", lambda: nt.gemm(x, nvfp4.pack(weights()[0], device=device))),
        (TypeError, "pass a torch tensor", lambda: nt.gemm(x.float().cpu().numpy(), a.single)),
        (ValueError, f"must be \\[..., {K}\\]", lambda: nt.gemm(x[:, :32], a.single)),
        (ValueError, "gate and up pair", lambda: nt.gemm(x, a.pair)),
        (ValueError, "not a result type", lambda: nt.gemm(x, a.single, out_dtype=torch.int8)),
        (ValueError, "positive and finite", lambda: nt.quantize(x, global_scale=-1.0)),
    ):
        with pytest.raises(error, match=words):
            call()


@on_gpu
def test_gpu_tokens_are_not_quietly_multiplied_on_the_cpu():
    with pytest.raises(ValueError, match="weights are on cpu"):
        nt.gemm(tokens("cuda", 5), nt.pack(weights()[0], device="cpu"))


_CACHED = """
import sys, torch, nvfp4, nvfp4.torch
from torch._dynamo.utils import counters
torch.manual_seed(int(sys.argv[1]))
x, w = torch.randn(4, 64), nvfp4.torch.pack(nvfp4.quantize(torch.randn(32, 64)), device="cpu")
assert torch.equal(torch.compile(nvfp4.torch.gemm, fullgraph=True)(x, w), nvfp4.gemm(x, w))
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_cached_graph_serves_other_weights_in_another_process(tmp_path):
    hits = [output_of(python("-c", _CACHED, seed, TORCHINDUCTOR_CACHE_DIR=tmp_path)) for seed in (0, 1)]
    assert hits == ["0", "1"]
