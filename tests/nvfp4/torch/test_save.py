"""`quantize_model`, and the checkpoints that `save_pretrained` then writes."""

import copy
import json

import pytest

import nvfp4
from nvfp4.cli import main
from tests.nvfp4.torch.architectures import assert_close, float_model, logits, transformers
from tests.nvfp4.torch.support import assert_same_state, nt, torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(own loader|vLLM)")


def settings(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def test_heads_routers_towers_and_skipped_layers_stay_floats_with_no_warning(device, recwarn):
    model = float_model("llama4").to(device)
    report = nt.quantize_model(model, skip="*.o_proj")
    floats = {name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    assert floats <= report.left_alone.keys()
    assert {name.rpartition(".")[2] for name in floats if "language" in name} == {"lm_head", "o_proj"}
    assert all(name.startswith("language_model") for name in report.replaced)
    assert not [warning for warning in recwarn if "floats" in str(warning.message)]
    assert_close(model, float_model("llama4"))


def test_a_layer_that_has_to_stay_floats_gets_a_warning():
    model = float_model("llama", intermediate_size=72)
    with pytest.warns(UserWarning, match=r"0.mlp.down_proj and 1 more: K=72 is not a multiple of 16"):
        nt.quantize_model(model)
    assert isinstance(model.model.layers[0].mlp.up_proj, nt.Linear)


def test_a_block_of_other_layers_than_linear_ones_gets_a_warning():
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, n_positions=8, vocab_size=96)
    with pytest.warns(UserWarning, match=r"(?s)left in floats.*h\.0\.mlp"):
        assert not nt.quantize_model(transformers.GPT2LMHeadModel(config)).replaced


def test_layers_that_servers_fuse_share_a_global_scale():
    model = float_model("llama")
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.data *= 4
    largest = float(attention.k_proj.weight.detach().abs().max())
    nt.quantize_model(model)
    scales = [float(getattr(attention, f"{c}_proj").state_dict()["weight_global_scale"]) for c in "qkvo"]
    assert scales[:3] == [pytest.approx(6 * 448 / largest)] * 3 and scales[3] > scales[0]


def test_any_torch_model_can_be_quantized():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8) for name in ("first", "lm_head")})
    assert nt.quantize_model(model).replaced == ("first",)


@pytest.mark.parametrize(
    "quantize", [nt.quantize_model, lambda m: nt.replace_mlps(m, recipe="compressed_tensors")]
)
def test_transformers_own_loader_gets_the_same_model(quantize, tmp_path):
    pytest.importorskip("compressed_tensors")
    original = float_model("phi3")
    quantize(model := copy.deepcopy(original))
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(info.values())
    logits(theirs)  # It decodes its weights when it first runs, with a few roundings to bfloat16.
    for name, parameter in original.named_parameters():
        torch.testing.assert_close(theirs.get_parameter(name).float(), parameter, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("model_type", "options", "method", "key"),
    [
        ("llama", {"recipe": "modelopt"}, "modelopt", "mlp.up_proj.weight_scale_2"),
        ("llama4", {"recipe": "modelopt"}, "modelopt", "experts.gate_up_proj_weight_scale"),
        ("mixtral", {"format": "mxfp4"}, "compressed-tensors", "block_sparse_moe.experts.3.w3.weight_packed"),
        ("gpt_oss", {"format": "mxfp4", "skip": "*.self_attn"}, "mxfp4", "experts.gate_up_proj_blocks"),
        ("gpt_oss", {}, "compressed-tensors", "experts.3.up_proj.bias"),
        ("phi3", {"format": "nf4"}, "bitsandbytes", "gate_up_proj.weight.absmax"),
    ],
)
def test_each_format_is_saved_in_its_exporters_form(model_type, options, method, key, tmp_path):
    model = float_model(model_type, **{"intermediate_size": 128} if model_type == "phi3" else {})
    nt.quantize_model(model, **options)
    model.save_pretrained(tmp_path)
    assert settings(tmp_path)["quant_method"] == method
    assert (tmp_path / "hf_quant_config.json").exists() == (method == "modelopt")
    assert any(name.endswith(key) for name in nvfp4.open_checkpoint(tmp_path).tensors)
    assert main(["audit", str(tmp_path)]) == 0
    assert_same_state(nt.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_mixture_of_formats_is_saved_with_a_warning(tmp_path):
    model = float_model("llama")
    nt.replace_mlps(model)
    model.save_pretrained(tmp_path)
    nt.quantize_model(model, format="mxfp4")
    with pytest.warns(UserWarning, match="no quantization_config describes"):
        model.save_pretrained(tmp_path)
    assert settings(tmp_path) is None and not (tmp_path / "hf_quant_config.json").exists()
    assert_same_state(nt.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_the_callers_state_dict_and_choice_of_names_are_honoured(tmp_path):
    model, other = float_model("mixtral"), float_model("mixtral")
    for parameter in other.parameters():
        parameter.data *= 2
    for each in model, other:
        nt.quantize_model(each)
    model.save_pretrained(tmp_path, True, other.state_dict(), save_original_format=False)
    assert nvfp4.open_checkpoint(tmp_path).tensors.keys() == other.state_dict().keys()
    assert_same_state(nt.from_pretrained(tmp_path).state_dict(), other.state_dict())


@pytest.mark.filterwarnings("ignore:.*decoded to floats")
def test_every_exporters_checkpoint_is_saved_as_it_was(golden, tmp_path):
    folders = [
        file.parent for file in golden.glob("checkpoints/*/config.json") if "nf4" not in file.parent.name
    ]
    assert folders
    for folder in folders:
        nt.from_pretrained(folder).save_pretrained(saved := tmp_path / folder.name)
        theirs, ours = (nvfp4.open_checkpoint(each).tensors for each in (folder, saved))
        assert ours.keys() == theirs.keys(), folder.name
        for name, array in theirs.items():
            assert (ours[name].shape, ours[name].tobytes()) == (array.shape, array.tobytes()), name
        for key in "quant_method", "format", "quant_algo":
            assert settings(saved).get(key) == settings(folder).get(key), folder.name
