"""After `from_pretrained` or `warm_up`, no forward pass compiles."""

import pytest

import nvfp4
from nvfp4._backends import select
from tests.nvfp4.torch.architectures import converted, float_model
from tests.nvfp4.torch.support import nt, on_gpu, tokens, torch, weights


@pytest.fixture
def card(idle, monkeypatch):
    """An idle card that holds the modules' weights. torch takes them for the CPU's, so it needs no CUDA."""
    real, pack = select.select, nvfp4.pack

    def pack_on_the_card(*parts, **options):
        w = pack(*parts, **options)
        w.device = None
        idle.late.clear()  # Packing has a kernel too.
        return w

    monkeypatch.setattr(select, "select", lambda backend, device, *others: real(backend, 0, *others))
    monkeypatch.setattr(nvfp4, "pack", pack_on_the_card)
    return idle


def prompts(model, lengths):
    with torch.no_grad():
        for length in lengths:
            model(torch.ones(1, length, dtype=torch.int64, device=model.device))


@pytest.mark.lengthy
def test_from_pretrained_warms_up_unless_told_not_to(card, tmp_path):
    path = converted(float_model("llama", num_hidden_layers=1), tmp_path)
    nt.from_pretrained(path, warm_up=False)
    assert not card.ahead
    prompts(nt.from_pretrained(path), (1, 9, 100, 700))
    assert card.driver.launched[-1] in card.ahead and not card.late


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("model_type", "activation_format"), [("qwen3_moe", None), ("gpt_oss", "nvfp4"), ("gemma3_text", "nvfp4")]
)
def test_every_kind_of_module_is_covered(card, model_type, activation_format):
    model = float_model(model_type)
    nt.quantize_model(model, activation_format=activation_format)
    nt.warm_up(model, max_tokens=150)
    prompts(model, (1, 9, 40, 150))
    assert card.driver.launched[-1] in card.ahead and not card.late


def test_a_block_with_a_hook_is_warmed_up_layer_by_layer(card):
    block = nt.MLP(*weights())
    block.up_proj.register_forward_hook(lambda *_: None)
    nt.warm_up(block, max_tokens=20, dtype=torch.float16)
    block(tokens("cpu", 20, dtype=torch.float16))
    assert not card.late
    block(tokens("cpu", 20))
    assert card.late


def test_bad_arguments():
    with pytest.raises(TypeError, match="pass a module"):
        nt.warm_up(nvfp4.pack(weights()[0], device="cpu"))
    with pytest.raises(ValueError, match="no 4-bit modules"):
        nt.warm_up(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="max_tokens=0"):
        nt.warm_up(nt.Linear(weights()[0]), max_tokens=0)


@on_gpu
def test_no_prompt_loads_a_kernel_on_a_real_card():
    model = float_model("qwen3_moe").cuda()
    nt.quantize_model(model)
    nt.warm_up(model, max_tokens=70)
    loaded = dict(select.gpus()[0]._kernels)
    prompts(model, range(1, 71, 3))
    assert select.gpus()[0]._kernels == loaded
