import json

import numpy as np
import pytest

import nvfp4
from tests.nvfp4.torch.architectures import assert_close, converted, float_model
from tests.nvfp4.torch.support import assert_same, assert_same_state, nt, torch
from tests.nvfp4.torch.test_replace import DENSE, EXPERTS, MODELS, prompt, tiny

safetensors = pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe"])
def test_converting_and_loading_equals_replacing(device, family, tmp_path):
    model = tiny(family, tie_word_embeddings=family == "llama").float()
    model.generation_config.max_new_tokens = 3
    path = converted(model, tmp_path, "--include", "*.mlp")
    loaded, report = nt.load_model(path, device=device)
    assert report == (MODELS[family][1], {}) == nt.replace_mlps(model.to(device), recipe="compressed_tensors")
    assert_same_state(loaded.state_dict(), model.state_dict())
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (family == "llama")
    assert loaded.generate(prompt(device), do_sample=False).shape == (2, 9)


@pytest.mark.parametrize(
    ("family", "format"), [("llama", "nf4"), ("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4")]
)
def test_a_replaced_model_is_saved_as_a_checkpoint(family, format, tmp_path):
    model = tiny(family)
    nt.replace_mlps(model, format=format)
    model.save_pretrained(tmp_path)
    assert_same_state(nt.load_model(tmp_path)[0].state_dict(), model.state_dict())


@pytest.mark.parametrize("path", ["~/nvfp4", "~/nvfp4/model.safetensors"])
def test_a_path_may_start_at_home(path, tmp_path, monkeypatch):
    folder = converted(tiny("llama"), tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same_state(*(nt.load_model(each)[0].state_dict() for each in (path, folder)))


@pytest.mark.parametrize("model_type", ["gemma4", "mixtral", "nemotron_h"])
def test_renamed_and_multimodal_models_load_with_attention_in_floats(model_type, tmp_path):
    original = float_model(model_type)
    loaded, report = nt.load_model(path := converted(original, tmp_path))
    assert_close(loaded, original)
    assert report.replaced and not any(isinstance(module, nt.Linear) for module in loaded.modules())
    assert not any(parameter.requires_grad for parameter in loaded.parameters())
    assert nt.replace_mlps(original, checkpoint=path).replaced == report.replaced
    for name in report.replaced:
        assert_same_state(*(each.get_submodule(name).state_dict() for each in (original, loaded)))


def test_a_model_keeps_its_name_and_generation_settings_and_can_be_saved_in_place(tmp_path):
    original = float_model("llama")
    original.generation_config.max_new_tokens = 3
    model, _ = nt.load_model(path := converted(original, tmp_path))
    assert model.name_or_path == model.config.name_or_path == str(path)
    assert model.generation_config.max_new_tokens == 3
    model.save_pretrained(path)
    for each in model, nt.load_model(path)[0]:
        assert_close(each, original)


def test_files_may_have_any_names(tmp_path):
    folder = converted(tiny("llama"), tmp_path)
    expected = nt.load_model(folder)[0].state_dict()
    tensors = list(safetensors.load((folder / "model.safetensors").read_bytes()).items())
    (folder / "model.safetensors").unlink()
    for name, part in ("even", tensors[::2]), ("odd", tensors[1::2]):
        safetensors.save_file(dict(part), folder / f"{name}.safetensors")
    assert_same_state(nt.load_model(folder)[0].state_dict(), expected)


def test_layers_outside_replaced_blocks_are_dequantized_and_reported(tmp_path):
    model = tiny("qwen3_moe", hidden_act="gelu")
    checkpoint = nvfp4.open_checkpoint(path := converted(model, tmp_path))
    loaded, report = nt.load_model(path, dtype=torch.float32)
    experts, attention = loaded.get_submodule(EXPERTS[1]), "model.layers.0.self_attn.q_proj"
    assert "GELU" in report.left_alone[EXPERTS[1]] and "dequantized" in report.left_alone[attention]
    for name, actual in (
        (attention, loaded.get_submodule(attention).weight),
        (f"{EXPERTS[1]}.2.up_proj", experts.gate_up_proj[2, 64:]),
        (f"{EXPERTS[1]}.down_proj", experts.down_proj),
    ):
        assert np.array_equal(actual, nvfp4.dequantize(checkpoint[name]))


def test_a_checkpoint_replaces_the_blocks_that_it_has_quantized(tmp_path):
    source, model = tiny("llama"), tiny("llama")
    path = converted(source, tmp_path, "--exclude", f"{DENSE[0]}.down_proj")
    report = nt.replace_mlps(model, checkpoint=path)
    assert report == (DENSE[1:], {DENSE[0]: "in the checkpoint, the layer is not quantized"})
    nt.replace_mlps(source, recipe="compressed_tensors")
    assert_same_state(*(each.get_submodule(DENSE[1]).state_dict() for each in (model, source)))

    for other in tiny("llama", intermediate_size=64), tiny("llama", mlp_bias=False):
        with pytest.raises(ValueError, match="load the matching one"):
            nt.replace_mlps(other, checkpoint=path)
    with pytest.raises(ValueError, match="leave out format"):
        nt.replace_mlps(model, checkpoint=path, format="nvfp4")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"num_hidden_layers": 3}, "has no model.layers.2"), ({"vocab_size": 97}, "calls for")],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, words):
    file = converted(tiny("llama"), tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=words):
        nt.load_model(file.parent)


def test_every_exporters_checkpoint_loads_and_runs(golden):
    folders = sorted(file.parent for file in golden.glob("checkpoints/*/config.json"))
    assert folders
    for folder in folders:
        checkpoint = nvfp4.open_checkpoint(folder)
        activation_format = None if "nf4" in folder.name or "mxfp4" in folder.name else "nvfp4"
        model, report = nt.load_model(folder, activation_format=activation_format)
        assert model(prompt("cpu")).logits.isfinite().all()
        assert bool(report.replaced) == ("nf4" not in folder.name), report  # their down has K = 96
        for name in report.replaced:
            module, packed = (
                model.get_submodule(name),
                checkpoint.pack(name, activation_format=activation_format, device="cpu"),
            )
            routed = isinstance(module, nt.MoE)
            x, routing = torch.randn(2, 64), (torch.tensor([[0], [1]]), torch.ones(2, 1)) * routed
            function = nvfp4.moe if routed else nvfp4.mlp
            assert_same(
                module(x, *routing), function(x, packed.w_gate_up, packed.w_down, *routing, **packed.options)
            )
            state = module.state_dict(prefix=f"{name}.")
            if "phi3" not in folder.name and "3d" not in folder.name:  # those store gate and up fused
                stored = {
                    key: checkpoint.tensors[key] for key in checkpoint.tensors if key.startswith(f"{name}.")
                }
                assert state.keys() == stored.keys()
                for key, array in stored.items():
                    assert state[key].shape == array.shape
                    assert state[key].flatten().view(torch.uint8).numpy().tobytes() == array.tobytes()
