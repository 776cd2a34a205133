"""peft adapts a 4-bit model as it does the float one."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest

from tests.nvfp4.torch.architectures import assert_close, float_model, logits
from tests.nvfp4.torch.support import assert_same, assert_same_state, nt, tokens, torch, weights
from tests.nvfp4.torch.test_ops import Recorder

peft = pytest.importorskip("peft")
IDS = torch.tensor([[5, 17, 40, 8, 71, 33]])


def lora(targets="all-linear", **options):
    return peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False, **options)


def both(model_type="llama", **changes):
    """Returns a float model whose weights NVFP4 holds exactly, and its quantized copy."""
    floats = float_model(model_type, num_hidden_layers=1, **changes)
    nt.quantize_model(quantized := copy.deepcopy(floats), recipe="modelopt")
    return floats, quantized


def adapted_block():
    norm = torch.nn.LayerNorm(64).requires_grad_(False)  # peft asks some parameter for the device.
    return peft.inject_adapter_in_model(lora(), torch.nn.Sequential(norm, nt.MLP(*weights())))


def ops_of(module, x):
    with Recorder() as recorder:
        module(x)
    return [op.name().removeprefix("nvfp4::") for op, _ in recorder.calls]


def gradients(model):
    model.train()(IDS.to(model.device), labels=IDS.to(model.device)).loss.backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("model_type", "layers"), [("llama", 7), ("phi3", 4), ("gemma3_text", 7)])
def test_an_adapter_of_the_float_model_loads_whole_and_trains_alike(device, model_type, layers, tmp_path):
    floats, quantized = both(model_type)
    fresh = peft.get_peft_model(copy.deepcopy(quantized), lora())
    (adapted := peft.get_peft_model(floats, lora())).save_pretrained(tmp_path)
    assert set(fresh.targeted_module_names) == set(adapted.targeted_module_names)
    loaded = peft.PeftModel.from_pretrained(quantized.to(device), tmp_path, is_trainable=True)
    with warnings.catch_warnings(
        action="ignore", category=FutureWarning
    ):  # Older versions lack its new name.
        loaded.gradient_checkpointing_enable()
    assert_close(loaded, adapted)
    found, expected = gradients(loaded), gradients(adapted)
    assert found.keys() == expected.keys() and len(found) == 2 * layers
    for name, grad in expected.items():
        assert (found[name] - grad).norm() < 0.02 * grad.norm(), name  # Each layer rounds x to bfloat16.


def test_an_adapter_that_changes_the_input_is_followed(tmp_path):
    floats, quantized = both()
    settings = peft.IA3Config(
        target_modules=["gate_proj", "up_proj"], feedforward_modules=["gate_proj"], init_ia3_weights=False
    )
    (adapted := peft.get_peft_model(floats, settings)).save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(quantized, tmp_path), adapted)


def test_a_block_is_fused_unless_it_is_adapted_and_then_computes_gate_and_up_once():
    _, model = both()
    block, x, before = model.model.layers[0].mlp, tokens("cpu", 3).float(), logits(model)
    peft.get_peft_model(model, lora(["q_proj"])).unload()
    assert ops_of(block, x) == ["mlp"]
    adapted = peft.get_peft_model(model, lora())
    assert ops_of(block, x) == ["gate_up", "gemm"]
    assert_same(logits(adapted.unload()), before)
    seen = []
    block.up_proj.register_forward_hook(lambda *given: seen.append(given[-1]))
    block(x)
    assert_same(seen[0], block.up_proj.forward(x))


def test_an_adapted_block_compiles_with_checkpointing(compiler):
    device, backend = compiler
    block = adapted_block().to(device).float()
    x = tokens(device, 5).float().requires_grad_()
    checkpointed = partial(torch.utils.checkpoint.checkpoint, block, use_reentrant=False)
    compiled = torch.compile(lambda x: checkpointed(x), fullgraph=True, backend=backend)
    inputs = [x, *block[1].parameters()]
    found, expected = (torch.autograd.grad(each(x).sum(), inputs) for each in (compiled, block))
    assert len(found) == 7
    for actual, right in zip(found, expected, strict=True):  # Inductor's last bits can tip a bfloat16 x.
        assert (actual - right).norm() < 2**-8 * right.norm()


def test_an_adapted_block_casts_copies_and_loads_like_any_module():
    first, second, x = adapted_block().half(), copy.deepcopy(adapted_block()).half(), tokens("cpu", 3).half()
    assert {parameter.dtype for parameter in first.parameters()} == {torch.float16}
    second.load_state_dict(first.state_dict())
    assert_same_state(second.state_dict(), first.state_dict())
    assert_same(second(x).detach(), first(x).detach())


def test_a_block_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        block = weakref.ref(nt.MLP(*weights()))
        assert block() is None
    finally:
        gc.enable()


def test_what_needs_a_weights_values_raises():
    _, model = both()
    with pytest.raises(TypeError, match="Input weight"):
        peft.get_peft_model(copy.deepcopy(model), lora(["up_proj"], use_dora=True))
    with pytest.raises((AttributeError, TypeError), match="To merge an adapter"):
        peft.get_peft_model(model, lora(["up_proj"])).merge_and_unload()


@pytest.mark.filterwarnings("ignore:target_parameters")
def test_an_adapter_for_experts_is_refused(tmp_path):
    floats, quantized = both("qwen3_moe", mlp_only_layers=[])
    settings = lora(["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(floats, settings).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="targets down_proj of 4-bit experts"):
        peft.PeftModel.from_pretrained(copy.deepcopy(quantized), tmp_path)
    for inject in (peft.get_peft_model, lambda model, config: model.add_adapter(config)):
        with pytest.raises(RuntimeError, match="targets down_proj of 4-bit experts"):
            inject(quantized, settings)
        assert not any("lora" in name for name, _ in quantized.named_parameters())
    adapted = peft.inject_adapter_in_model(lora(["q_proj"]), quantized)
    with pytest.raises(RuntimeError, match=r"experts\.lora_A.*take no adapter"):
        peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(str(tmp_path), "cpu"))


@pytest.mark.filterwarnings("ignore:target_parameters")
@pytest.mark.parametrize("target", ["q_proj", "k_proj"])
def test_a_second_adapter_for_experts_is_refused_and_the_first_stays(target):
    model = peft.get_peft_model(both("qwen3_moe", mlp_only_layers=[])[1], lora(["q_proj"]))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="targets down_proj of 4-bit experts"):
            model.add_adapter("second", lora([target], target_parameters=["experts.down_proj"]))
    assert len(gradients(model)) == 2
    model.add_adapter("second", lora([target]))
    assert list(model.peft_config) == ["default", "second"]


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_what_would_go_untrained_raises():
    def model():
        return both("qwen3_moe", mlp_only_layers=[])[1]

    with pytest.raises(RuntimeError, match="targets gate_up_proj of 4-bit experts"):
        peft.get_peft_model(model(), lora())
    with pytest.raises(RuntimeError, match="modules_to_save names a Linear with 4-bit weights"):
        peft.get_peft_model(model(), lora(["q_proj"], modules_to_save=["o_proj"]))
    adapted = peft.get_peft_model(model(), lora(["q_proj"], modules_to_save=["input_layernorm"]))
    assert len(gradients(adapted)) == 3


def test_under_autocast_lora_keeps_no_copy_of_x_and_has_the_same_gradients(device):
    model = peft.get_peft_model(both()[1].to(device, torch.bfloat16), lora(["q_proj"]))
    layer, x = model.base_model.model.model.layers[0].self_attn.q_proj, tokens(device, 5).requires_grad_()
    assert layer.lora_A.default.weight.dtype == torch.float32 and layer(x).dtype == torch.bfloat16

    def step():
        kept = []
        saving = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
        with torch.autocast(device, torch.bfloat16), saving:
            y = layer(x)
        copies = sum(t.shape == x.shape and t.data_ptr() != x.data_ptr() for t in kept)
        return copies, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    copies, found = step()
    layer.cast_input_dtype_enabled = True
    pefts_copies, expected = step()
    assert (copies, pefts_copies) == (0, 1)
    assert_same(found, expected)


def test_an_adapter_of_zeros_changes_only_roundings_even_in_w4a4():
    (_, model), x = both(), tokens("cpu", 3).float()
    block = model.model.layers[0].mlp
    block.activation_format = "nvfp4"
    fused = block(x)
    peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    assert ops_of(block, x) == ["quantize", "gate_up", "quantize", "gemm"]
    torch.testing.assert_close(block(x), fused)


def test_a_block_that_is_divided_among_processes_is_not_trained(monkeypatch):
    from nvfp4.torch._parallel import Share

    monkeypatch.setattr(torch.distributed, "all_reduce", lambda part: None)
    whole, adapted, x = nt.MLP(*weights()), adapted_block()[1], tokens("cpu", 3).requires_grad_()
    whole._share = adapted._share = Share()
    with pytest.raises(RuntimeError, match="has no backward; load the model without parallel"):
        (x + whole(x)).sum().backward()
    with pytest.raises(RuntimeError, match="takes no adapter"):
        adapted(x)
