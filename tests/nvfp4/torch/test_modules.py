import copy
import gc
import io
import pickle

import numpy as np
import pytest

import nvfp4
from tests.nvfp4.torch.support import (
    E,
    K,
    N,
    assert_same,
    assert_same_state,
    nt,
    on_gpu,
    routes,
    tokens,
    torch,
    weight,
    weights,
)

safetensors = pytest.importorskip("safetensors.torch")


def calibrated(device, stacked=False, kind="multiply", **options):
    """With biases and input scales, so that it holds all that a module can."""
    leading, recipe = (E,) * stacked, "modelopt" if kind == "multiply" else "compressed_tensors"
    scales = (torch.rand(2, *leading) + 1) / 1000
    scales = scales if kind == "multiply" else 1 / scales
    return (nt.MoE if stacked else nt.MLP)(
        *weights(stacked, recipe=recipe),
        bias=(torch.randn(*leading, N).bfloat16(), None),
        down_bias=torch.randn(*leading, K),
        **{"activation_format": "nvfp4"} | options,
        x_global_scale=scales[0],
        hidden_global_scale=scales[1],
        global_kind=kind,
        device=device,
    )


def of_kind(kind, device, activation_format=None):
    if kind == "Linear":
        return nt.Linear(
            nvfp4.quantize(torch.randn(N, K)), activation_format=activation_format, device=device
        )
    return calibrated(device, kind == "MoE", activation_format=activation_format)


def inputs(device, stacked=False):
    return (tokens(device, 5), *routes(device, 5)) if stacked else (tokens(device, 2, 3),)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("activation_format", [None, "nvfp4"])
def test_a_module_is_its_function(device, stacked, activation_format):
    (gate, up, down), (x, *routing) = weights(stacked), inputs(device, stacked)
    bias, down_bias = (None, torch.randn(up.shape[:-1])), torch.randn(down.shape[:-1])
    options = {"limit": 1, "alpha": 1.702, "beta": 1, "activation_format": activation_format}
    scales = {"x_global_scale": 400.0, "hidden_global_scale": 900.0, "global_kind": "divide"}
    kind, function = (nt.MoE, nvfp4.moe) if stacked else (nt.MLP, nvfp4.mlp)
    module = kind(gate, up, down, bias=bias, down_bias=down_bias, device=device, **options, **scales)
    packed = nvfp4.pack(gate, up, bias=bias, device=device), nvfp4.pack(down, bias=down_bias, device=device)
    options |= scales | {"recipe": "compressed_tensors"} if activation_format else {}
    expected = function(x, *packed, *routing, **options)
    assert_same(module(x, *routing), expected)


E4M3, U8, F32 = torch.float8_e4m3fn, torch.uint8, torch.float32
# Stored files have these names, so later releases may add to this table but never change it.
STORED = {
    "modelopt": {"weight": (U8, K, N // 2), "weight_scale": (E4M3, K, N // 16), "weight_scale_2": (F32,)},
    "compressed_tensors": {
        "weight_packed": (U8, K, N // 2),
        "weight_scale": (E4M3, K, N // 16),
        "weight_global_scale": (F32, 1),
    },
    "mxfp4": {"weight_packed": (U8, K, N // 2), "weight_scale": (U8, K, N // 32)},
    "fp4": {"weight": (U8, K, N // 2), "weight_scale_2": (F32,)},
    "nf4": {
        "weight": (U8, K * N // 2, 1),
        "weight.absmax": (F32, K * N // 64),
        "weight.quant_map": (F32, 16),
        "weight.quant_state.bitsandbytes__nf4": (U8, 79),
    },
}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", STORED)
def test_the_state_dict_has_the_exporters_tensors_and_goes_through_safetensors(device, name, stacked):
    options = {"recipe" if name in ("modelopt", "compressed_tensors") else "format": name}
    parts, kind = weights(stacked, **options), nt.MoE if stacked else nt.MLP
    module, other = kind(*parts, device=device), kind(*weights(stacked, **options), device=device)
    state, start = module.state_dict(), "2.down_proj." if stacked else "down_proj."
    down = {key.removeprefix(start): tensor for key, tensor in state.items() if key.startswith(start)}
    assert {key: (tensor.dtype, *tensor.shape) for key, tensor in down.items()} == STORED[name]
    assert len(state) == 3 * len(down) * (E if stacked else 1)
    q = parts[2][2] if stacked else parts[2]
    assert torch.equal(down.get("weight", down.get("weight_packed")).flatten(), q.codes.flatten())

    other.load_state_dict(safetensors.load(safetensors.save(state)))
    assert_same_state(other.state_dict(), state)
    given = inputs(device, stacked)
    assert_same(other(*given), module(*given))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(("kind", "key"), [("multiply", "input_scale"), ("divide", "input_global_scale")])
def test_loading_takes_biases_input_scales_and_either_convention(device, stacked, kind, key):
    module, other = calibrated(device, stacked, kind), calibrated(device, stacked)
    state, given = module.state_dict(), inputs(device, stacked)
    assert sum(name.endswith(key) for name in state) == 3 * (E if stacked else 1)
    other.load_state_dict(state)
    assert_same_state(other.state_dict(), state)
    assert_same(other(*given), module(*given))


def test_a_state_dict_may_arrive_in_pieces():
    state, model = torch.nn.Sequential(calibrated("cpu")).state_dict(), torch.nn.Sequential(calibrated("cpu"))
    rest = {key: state[key] for key in state if key.endswith("weight_scale")}
    first = {key: state[key] for key in state.keys() - rest.keys()}
    result = model.load_state_dict(first | {"0.other": torch.ones(1)}, strict=False)
    assert (set(result.missing_keys), result.unexpected_keys) == (rest.keys(), ["0.other"])
    model.load_state_dict(rest, strict=False)
    assert_same_state(model.state_dict(), state)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"down_proj.weight": torch.zeros(K, N)}, "load float weights before"),
        ({"down_proj.weight": torch.zeros(K, N, dtype=U8)}, "scales have shape"),
        ({"up_proj.weight_scale_2": torch.tensor(0.0)}, "positive and finite"),
        ({"up_proj.input_scale": torch.tensor(5.0)}, "different input scales"),
        ({"down_proj.input_scale": torch.tensor(-1.0)}, "positive and finite"),
        ({"down_proj.bias": torch.zeros(3)}, "bias has shape"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, words):
    module = calibrated("cpu")
    before = module.state_dict()
    with pytest.raises(RuntimeError, match=f"keeps its old weights.*{words}"):
        module.load_state_dict(calibrated("cpu").state_dict() | change)
    assert_same_state(module.state_dict(), before)


def test_a_state_dict_of_another_format_or_size_is_refused():
    state = nt.MLP(*weights()).state_dict()
    narrow = weight(32, K), weight(32, K), weight(K, 32)
    for parts in weights(format="fp4"), weights(format="mxfp4"), narrow:
        with pytest.raises(RuntimeError, match="keeps its old weights"):
            nt.MLP(*parts).load_state_dict(state)


@pytest.mark.parametrize("stacked", [False, True])
def test_casts_copies_and_pickles_keep_every_bit(device, stacked):
    module, given, file = calibrated(device, stacked), inputs(device, stacked), io.BytesIO()
    state, expected = module.state_dict(), module(*given)
    torch.save(module, file)
    twin, loaded = copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    module.load_state_dict(calibrated(device, stacked).state_dict())
    del module
    gc.collect()
    for other in twin.half().to(torch.bfloat16), loaded.to("cpu").to(device):
        assert_same_state(other.state_dict(), state)
        assert_same(other(*given), expected)
    assert twin(given[0].half(), *given[1:]).dtype == torch.float16
    mapped = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert mapped.device.type == "cpu"


def test_a_module_that_cannot_move_stays_usable():
    module, (x,) = calibrated("cpu"), inputs("cpu")
    expected = module(x)
    with pytest.raises(ValueError, match="cannot be put on meta"):
        module.to("meta")
    assert_same(module(x), expected)


def test_bad_modules_are_refused():
    gate, up, down = weights()
    scaled = nvfp4.QuantizedTensor(
        np.zeros((K, N // 2), "u1"), np.ones((K, N // 32), "u1"), 2, format="mxfp4"
    )
    for words, build in (
        ("MoE stacks", lambda: nt.MoE(gate, up, down)),
        ("down must be", lambda: nt.MLP(gate, up, up)),
        ("nvfp4 weights take", lambda: nt.MLP(gate, up, down, activation_format="fp8")),
        ("pass activation_format", lambda: nt.MLP(gate, up, down, recipe="vllm")),
        ("positive and finite", lambda: nt.MLP(gate, up, down, x_global_scale=0.0)),
        ("no global scale", lambda: nt.MLP(gate, up, scaled)),
    ):
        with pytest.raises(ValueError, match=words):
            build()


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("activation_format", [None, "nvfp4"])
def test_layers_share_one_compiled_graph(compiler, stacked, activation_format):
    device, backend = compiler
    given = inputs(device, stacked)
    compiled = torch.compile(lambda module, *given: module(*given), fullgraph=True, backend=backend)
    for stance in "default", "fail_on_recompile", "fail_on_recompile":
        module = calibrated(device, stacked, activation_format=activation_format)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(module, *given), module(*given))


@pytest.mark.parametrize("kind", ["Linear", "MLP", "MoE"])
def test_a_compiled_module_follows_its_options_weights_and_copies(compiler, kind):
    device, backend = compiler

    def changed():
        seen.append(module(*given))
        assert_same(compiled(module, *given), seen[-1])
        return not torch.equal(*seen[-2:])

    module, given = of_kind(kind, device), inputs(device, kind == "MoE")
    compiled = torch.compile(lambda module, *given: module(*given), fullgraph=True, backend=backend)
    seen = [compiled(module, *given)]
    module.load_state_dict(of_kind(kind, device).state_dict())
    assert changed()
    for name, value in () if kind == "Linear" else [("limit", 0.01), ("alpha", 1.7), ("beta", 1.0)]:
        setattr(module, name, value)
        assert changed()
    for copied in copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)):
        module = copied(module)
        gc.collect()
        assert not changed()
    module.activation_format = "nvfp4"
    assert changed()
    module.activation_format, module.split_k = None, 9
    with pytest.raises(Exception, match="split_k=9"):
        compiled(module, *given)


@pytest.mark.parametrize("kind", ["Linear", "MLP", "MoE"])
@pytest.mark.parametrize("activation_format", [None, "nvfp4"])
def test_the_usual_compiled_call_has_no_guards_on_the_packed_weights(kind, activation_format):
    def note(guards):
        names.extend(guard.name for guard in guards)
        return [True] * len(guards)

    torch.compiler.reset()
    module, names = of_kind(kind, "cpu", activation_format), []
    compiled = torch.compile(module, fullgraph=True, backend="eager", options={"guard_filter_fn": note})
    compiled(*inputs("cpu", kind == "MoE"))
    assert any("._packed" in name for name in names) == bool(activation_format)


@on_gpu
@pytest.mark.parametrize("activation_format", [None, "nvfp4"])
def test_cuda_graphs_of_the_compiler_follow_newly_loaded_weights(activation_format):
    torch.compiler.reset()
    module, (x,) = copy.deepcopy(calibrated("cuda", activation_format=activation_format)), inputs("cuda")
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            for _ in range(3):  # it warms up, records and replays
                torch.compiler.cudagraph_mark_step_begin()
                assert_same(compiled(x), module(x))
            module.load_state_dict(calibrated("cpu").state_dict())


@on_gpu
def test_the_gpu_holds_one_copy_of_the_weights():
    def allocated():
        gc.collect()
        return torch.cuda.memory_stats().get("requested_bytes.all.current", 0) - start

    parts, start = [weight(1024, 1024) for _ in range(3)], 0
    size, start = sum(q.codes.nbytes + q.scales.nbytes for q in parts), allocated()
    module = nt.MLP(*parts).cuda()
    state, twin = module.state_dict(), copy.deepcopy(module)
    assert size <= allocated() < 1.1 * size
    del twin
    module.load_state_dict(state)
    assert size <= allocated() < 1.1 * size
    module.cpu()
    assert allocated() < 0.01 * size


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("activation", ["geglu", "relu2"])
def test_a_module_takes_the_other_activations(device, activation, stacked):
    kind, function = (nt.MoE, nvfp4.moe) if stacked else (nt.MLP, nvfp4.mlp)
    gated, (x, *routing) = activation == "geglu", inputs(device, stacked)

    def build():
        gate, up, down = weights(stacked)
        bias = torch.randn(up.shape[:-1])
        first = nvfp4.pack(*[gate] * gated, up, bias=(None, bias) if gated else bias, device=device)
        expected = function(x, first, nvfp4.pack(down, device=device), *routing, activation=activation)
        options = {"bias": (None, bias), "activation": activation, "device": device}
        return kind(gate if gated else None, up, down, **options), expected

    (module, expected), (other, _) = build(), build()
    assert_same(module(x, *routing), expected)
    assert any("gate_proj" in key for key in module.state_dict()) == gated
    other.load_state_dict(module.state_dict())
    assert_same(other(x, *routing), expected)


def test_an_activation_refuses_weights_and_parameters_that_it_would_ignore():
    gate, up, down = weights()
    for error, words, build in (
        (ValueError, "has no gate", lambda: nt.MLP(gate, up, down, activation="relu2")),
        (TypeError, "gate is a NoneType", lambda: nt.MLP(None, up, down)),
        (ValueError, "describe SwiGLU", lambda: nt.MLP(gate, up, down, activation="geglu", limit=7)),
        (ValueError, "gelu", lambda: nt.MLP(gate, up, down, activation="gelu")),
    ):
        with pytest.raises(error, match=words):
            build()
