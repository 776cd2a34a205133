"""`from_pretrained` on the kinds of checkpoint that people have, and with transformers' options."""

import copy
import json
import pickle
import re
import shutil

import pytest

import nvfp4
from tests.nvfp4.torch.architectures import (
    assert_close,
    converted,
    exact,
    float_model,
    save_tokenizer,
    transformers,
)
from tests.nvfp4.torch.support import ON_GPU, assert_same, assert_same_state, nt, on_gpu, torch
from tests.support import ROOT

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("error:.*(decoded to floats|no 4-bit)")
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def modelopt(w):
    q = nvfp4.quantize(w)
    scales = {"weight_scale_2": torch.tensor(q.global_scale), "input_scale": torch.tensor(0.004)}
    return {"weight": q.codes, "weight_scale": q.scales.view(E4M3), **scales}


def float4(w):
    return modelopt(w) | {"weight": modelopt(w)["weight"].view(torch.float4_e2m1fn_x2)}


def fp8(w):
    return {"weight": (w * 256).to(E4M3), "weight_scale": torch.tensor(1 / 256)}


def deepseek_mxfp4(w):
    q = nvfp4.quantize(w, "mxfp4")
    return {"weight": q.codes.view(torch.int8), "scale": q.scales.view(E8M0)}


def deepseek_fp8(w):
    return {"weight": (w * 256).to(E4M3), "scale": torch.full((1, 1), 1 / 256).to(E8M0)}


def published(model, folder, encoders, more=None, **config):
    """Saves a model with each matrix in the form of the first pattern that is found in its name."""
    model.save_pretrained(folder)
    tensors = {}
    for key, w in (safetensors.load((folder / "model.safetensors").read_bytes()) | (more or {})).items():
        encode = next((each for pattern, each in encoders.items() if re.search(pattern, key)), None)
        if encode and key.endswith(".weight") and w.ndim == 2:
            tensors |= {key.removesuffix("weight") + name: t for name, t in encode(w).items()}
        else:
            tensors[key] = w
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def kinds(model):
    return {
        name: type(m).__name__
        for name, m in model.named_modules()
        if isinstance(m, nt.Linear | nt.MLP | nt.MoE)
    }


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = float_model("llama")
    return model, converted(model, tmp_path_factory.mktemp("llama"))


def test_fp8_layers_are_decoded_with_a_warning_and_the_rest_stay(tmp_path):
    original = float_model("mixtral")
    encoders = {r"layers.0.*experts|q_proj": fp8, "_proj|experts|lm_head": modelopt}
    with pytest.warns(UserWarning, match=r"(?s)5 quantized layers were decoded.*experts.w1.*stored as FP8"):
        model = nt.from_pretrained(published(original, tmp_path, encoders))
    linears = [f"model.layers.{layer}.self_attn.{each}_proj" for layer in (0, 1) for each in "kvo"]
    assert kinds(model) == dict.fromkeys([*linears, "lm_head"], "Linear") | {
        "model.layers.1.mlp.experts": "MoE"
    }
    for name, parameter in model.named_parameters():
        assert_same(parameter.detach(), original.get_parameter(name).detach())
    assert_close(model, original)


@pytest.mark.parametrize("model_type", ["gemma4", "gpt_oss", "llama4", "minimax_m3_vl", "phi3"])
def test_skipped_layers_are_decoded_to_the_values_that_transformers_arranges(model_type, tmp_path):
    original = float_model(model_type)
    path = converted(original, tmp_path, "--convention", "modelopt")
    model = nt.from_pretrained(path, skip="*.layers.1")
    assert kinds(model) and not any(".layers.1." in name for name in kinds(model))
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter, original.get_parameter(name), rtol=2**-22, atol=0)


def test_deepseeks_own_layout(tmp_path):
    original = float_model("deepseek_v4")
    with torch.no_grad():  # MXFP4's blocks are wider than the tiles that have one scale.
        for name, parameter in original.named_parameters():
            if ".experts." in name:
                parameter.copy_(nvfp4.dequantize(nvfp4.quantize(parameter, "mxfp4")))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    encoders = {r"\.experts\.": deepseek_mxfp4, r"shared_experts|attn\.w[qo]_": deepseek_fp8}
    with pytest.warns(UserWarning, match="stored as FP8"):
        model = nt.from_pretrained(published(original, tmp_path, encoders, quantization_config=settings))
    assert list(kinds(model).values()) == ["MoE", "MoE"]
    assert_close(model, original)


def test_a_block_that_cannot_be_fused_keeps_its_layers_in_4_bits(tmp_path):
    original = float_model("llama", hidden_act="gelu")
    model = nt.from_pretrained(published(original, tmp_path, {"gate_proj|up_proj|1.mlp": modelopt}))
    assert list(kinds(model).values()) == ["Linear"] * 5
    assert_close(model, original)


def test_what_no_module_can_hold_is_decoded_with_its_reason(tmp_path):
    original = float_model("qwen3_moe", hidden_act="gelu")
    with pytest.warns(UserWarning, match="(?s)embed_tokens: it is not a linear.*experts.*GELU"):
        model = nt.from_pretrained(published(original, tmp_path, {"embed|experts": float4}))
    assert_close(model, original)


def test_a_layer_that_transformers_splits_is_decoded_through_its_converter(tmp_path):
    original = float_model("kimi_k25")
    with pytest.warns(UserWarning, match="wqkv: transformers rearranges"):
        model = nt.from_pretrained(published(original, tmp_path, {"wqkv": modelopt}))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=2**-22, atol=0)


def test_a_4_bit_head_beside_tied_embeddings_stays_in_4_bits(tmp_path):
    original = float_model("qwen3")
    head = {"lm_head.weight": original.lm_head.weight.detach()}
    model = nt.from_pretrained(published(original, tmp_path, {"lm_head": modelopt}, head))
    model.tie_weights()
    assert kinds(model) == {"lm_head": "Linear"}
    assert_close(model, original)


def test_loading_never_makes_a_4_bit_layer_floats(tmp_path):
    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                self.largest = max(
                    self.largest, result.untyped_storage().nbytes() * (result.numel() >= 64 * 512)
                )
            return result

    path = converted(float_model("qwen3_moe", intermediate_size=512, moe_intermediate_size=512), tmp_path)
    with Watch() as watch:
        nt.from_pretrained(path)
    assert watch.largest == 4  # the one number of a stand-in
    with Watch() as watch:
        nt.from_pretrained(path, skip="*.0.mlp")
    assert watch.largest >= 64 * 512 * 4


def test_w4a4_uses_the_stored_input_scales(device, tmp_path):
    path = published(float_model("qwen3"), tmp_path, {"_proj": modelopt})
    layer = nt.from_pretrained(path, activation_format="nvfp4").to(device).model.layers[0]
    checkpoint, x = nvfp4.open_checkpoint(path), torch.randn(3, 64, device=device).bfloat16()
    p = checkpoint.pack("model.layers.0.mlp", activation_format="nvfp4", device=device)
    assert_same(layer.mlp(x), nvfp4.mlp(x, p.w_gate_up, p.w_down, **p.options))
    w = nvfp4.pack(checkpoint["model.layers.0.self_attn.q_proj"], device=device)
    assert_same(
        layer.self_attn.q_proj(x), nvfp4.gemm(nvfp4.quantize(x, global_scale=0.004), w, out_dtype=x.dtype)
    )


def test_the_counts_include_packed_weights_and_survive_copies(llama):
    original, path = llama
    model = nt.from_pretrained(path)
    layers = [p.numel() for name, p in original.named_parameters() if name.endswith("proj.weight")]
    smaller = original.get_memory_footprint() - sum(layers) * (4 - 1 / 2 - 1 / 16)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert each.get_memory_footprint() == smaller
        assert each.model.num_parameters() == original.model.num_parameters()
        assert each.num_parameters(exclude_embeddings=True) == original.num_parameters(
            exclude_embeddings=True
        )
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())


def test_transformers_options_work(tmp_path):
    """The model is multimodal, since transformers 5.17 gives a quantizer's renamed tensors no dtype."""
    original = float_model("mistral3")
    nt.quantize_model(quantized := copy.deepcopy(original))
    quantized.save_pretrained(tmp_path / "inner", variant="small", max_shard_size="40KB")
    quantized.generation_config.max_new_tokens = 3
    quantized.generation_config.save_pretrained(tmp_path / "inner")
    options = {
        "subfolder": "inner",
        "variant": "small",
        "attn_implementation": "eager",
        "image_token_index": 7,
    }
    model, info = nt.from_pretrained(tmp_path, dtype=torch.float16, output_loading_info=True, **options)
    assert not any(info.values()) and kinds(model) == kinds(quantized)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert (model.config.text_config._attn_implementation, model.config.image_token_index) == ("eager", 7)
    assert model.generate(torch.tensor([[5, 17]]), do_sample=False).shape == (1, 5)
    assert nt.from_pretrained(tmp_path, dtype="auto", **options).dtype == torch.float32


@pytest.mark.parametrize(("text_dtype", "expected"), [("float16", torch.float16), (None, torch.bfloat16)])
def test_the_dtype_is_never_taken_from_a_scale(text_dtype, expected, tmp_path):
    original = float_model("qwen3_5").half()
    text = original.config.text_config.to_dict() | {"dtype": text_dtype}
    path = published(original, tmp_path, {"lm_head|mlp.*_proj": modelopt}, dtype=None, text_config=text)
    for model in nt.from_pretrained(path), nt.from_pretrained(path, dtype="auto"), nt.load_model(path)[0]:
        assert model.get_input_embeddings().weight.dtype == expected


def test_a_revision_of_a_sharded_model_loads_from_the_hubs_cache(llama, tmp_path):
    commit, repository = "a" * 40, tmp_path / "models--someone--llama"
    nt.quantize_model(model := copy.deepcopy(llama[0]), recipe="modelopt")
    model.save_pretrained(repository / "blobs", max_shard_size="20KB")
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    for number, file in enumerate(list((repository / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(str(number))))
    loaded = nt.from_pretrained("someone/llama", revision=commit, cache_dir=tmp_path, local_files_only=True)
    assert_same_state(loaded.state_dict(), model.state_dict())


def test_an_adapter_in_the_folder_is_applied_whole(llama, tmp_path):
    peft = pytest.importorskip("peft")
    original, path = llama[0], shutil.copytree(llama[1], tmp_path / "adapted")
    settings = peft.LoraConfig(target_modules=["q_proj", "up_proj"], lora_alpha=2, init_lora_weights=False)
    (adapted := peft.get_peft_model(copy.deepcopy(original), settings)).save_pretrained(path)
    assert_close(nt.from_pretrained(path), adapted)
    assert_close(nt.from_pretrained(path, skip="*.up_proj"), adapted)
    assert_close(nt.load_model(path)[0], original)


@pytest.mark.filterwarnings("ignore:target_parameters")
def test_an_adapter_in_the_folder_for_4_bit_experts_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    original = float_model("qwen3_moe")
    path = published(original, tmp_path, {"_proj": modelopt})
    settings = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(original, settings).save_pretrained(path)
    with pytest.raises(ValueError, match="take no adapter"):
        nt.from_pretrained(path)


def test_the_readme_generates_text(llama, tmp_path, monkeypatch, capsys):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    save_tokenizer(shutil.copytree(llama[1], "smollm2-nvfp4"))
    exec(re.search(r"```py\n(import nvfp4.torch.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1])
    assert re.search(r"'generated_text': 'The sky is( ?w\d+)+'", capsys.readouterr().out)


@pytest.mark.parametrize("lost", ["gate_proj", "up_proj", "down_proj"])
def test_a_block_that_lacks_a_projection_is_refused(llama, lost, tmp_path):
    path = published(llama[0], tmp_path, {f"1.mlp.{lost}": lambda w: {}, "_proj": modelopt})
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp, the checkpoint has only (?!.*{lost})"):
        nt.from_pretrained(path)


def test_experts_that_are_partly_floats_are_decoded(tmp_path):
    original = float_model("qwen3_moe")
    with pytest.warns(UserWarning, match="experts.*partly stored as floats"):
        model = nt.from_pretrained(published(original, tmp_path, {r"experts\.[012]": modelopt}))
    assert_close(model, original)


def test_a_key_mapping_applies_to_4_bit_layers(llama, tmp_path):
    path = shutil.copytree(llama[1], tmp_path / "renamed")
    tensors = safetensors.load_file(llama[1] / "model.safetensors")
    safetensors.save_file(
        {k.replace("layers", "stack"): t for k, t in tensors.items()}, path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"has no model\.layers\.0"):
        nt.from_pretrained(path)
    model = nt.from_pretrained(path, key_mapping={"stack": "layers"})
    assert_same_state(model.state_dict(), nt.from_pretrained(llama[1]).state_dict())


REMOTE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class Expert(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = (torch.nn.Linear(64, 64, bias=False) for _ in range(3))

    def forward(self, x):
        return self.w2(torch.nn.functional.silu(self.w1(x)) * self.w3(x))


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList([Expert(), Expert()])

    def forward(self, x):
        return self.experts[0](x) - self.experts[1](x)


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Mixture()
"""


def test_a_model_with_code_of_its_own_loads_only_if_that_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    exec(REMOTE, names := {})
    original = float_model("llama")
    for layer in original.model.layers:
        layer.mlp = names["Mixture"]().requires_grad_(False)
        for parameter in layer.mlp.parameters():
            parameter.copy_(exact(parameter.shape))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    path = published(original, tmp_path / "own", {"experts": modelopt}, model_type="own", auto_map=classes)
    (path / "own.py").write_text(REMOTE)
    with pytest.raises(ValueError, match="trust_remote_code"):
        nt.from_pretrained(path, trust_remote_code=False)
    model = nt.from_pretrained(path, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and list(kinds(model).values()) == ["MLP"] * 4
    assert_close(model, original)
    model.save_pretrained(tmp_path / "saved")
    assert (
        nvfp4.open_checkpoint(tmp_path / "saved").tensors.keys() == nvfp4.open_checkpoint(path).tensors.keys()
    )


def test_a_device_map_is_planned_with_the_4_bit_sizes(tmp_path):
    pytest.importorskip("accelerate")
    original = float_model("qwen3", intermediate_size=1024)
    path, quarter = converted(original, tmp_path), original.get_memory_footprint() // 4
    assert_close(nt.from_pretrained(path, device_map="auto", max_memory={"cpu": quarter}), original)
    with pytest.raises(ValueError, match="4-bit layers cannot be offloaded"):
        nt.from_pretrained(
            path, device_map="auto", max_memory={"cpu": quarter // 3}, offload_folder=tmp_path / "off"
        )


def test_a_dispatched_model_moves_inputs_to_our_modules(tmp_path):
    pytest.importorskip("accelerate")
    original = float_model("llama")
    path = published(original, tmp_path / "model", {"_proj|lm_head": modelopt})
    places = {"model.embed_tokens": "disk"} | dict.fromkeys(["model.layers", "model.norm", "lm_head"], "cpu")
    model = nt.from_pretrained(path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert model.model.embed_tokens.weight.is_meta
    assert model.lm_head._hf_hook.execution_device == model.lm_head.device
    ids = torch.tensor([[5, 17, 40]])
    torch.testing.assert_close(model(ids).logits, nt.from_pretrained(path)(ids).logits)
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(*(nt.from_pretrained(each).state_dict() for each in (tmp_path / "saved", path)))


def test_bad_requests_are_refused(llama, tmp_path):
    for error, words, options in (
        (ValueError, "matches no module", {"skip": "mlp"}),
        (ValueError, "quantization_config is not for", {"quantization_config": {}}),
        (ValueError, "activation_format", {"activation_format": "int4"}),
        (ValueError, "parallel", {"parallel": "data"}),
        (RuntimeError, "torchrun", {"parallel": "tensor"}),
        (ValueError, "calls for", {"intermediate_size": 64}),
        (ValueError, "calls for", {"vocab_size": 97}),
    ):
        with pytest.raises(error, match=words):
            nt.from_pretrained(llama[1], **options)
    with pytest.warns(UserWarning, match="has no 4-bit layers"):
        nt.from_pretrained(llama[1].with_name("floats"))
    awq = {"q_proj": lambda w: modelopt(w) | {"pre_quant_scale": torch.ones(64)}}
    with pytest.raises(ValueError, match=r"q_proj.*AWQ"):
        nt.from_pretrained(published(llama[0], tmp_path, awq))


@pytest.mark.parametrize(
    ("device", "backend", "mode"),
    [
        pytest.param("cpu", "aot_eager", None, marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", "reduce-overhead", marks=ON_GPU),
    ],
)
def test_generate_compiles_to_one_graph_with_the_static_cache(device, backend, mode, tmp_path):
    torch.compiler.reset()
    model = nt.from_pretrained(converted(float_model("qwen3_moe"), tmp_path)).to(device)
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=mode)
    config._compile_all_devices = True
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    ids = torch.tensor([[5, 17, 40]], device=device)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = model.generate(ids, cache_implementation="static", compile_config=config, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert torch.equal(compiled, model.generate(ids, **options))


@on_gpu
@pytest.mark.parametrize("model_type", ["gemma4", "llama", "llama4", "nemotron_h"])
def test_a_model_loads_straight_onto_a_gpu(model_type, tmp_path):
    pytest.importorskip("accelerate")
    original = float_model(model_type)
    path = converted(original, tmp_path)
    model = nt.from_pretrained(path, device_map="cuda:0")
    assert {model.get_submodule(name).device for name in kinds(model)} == {torch.device("cuda:0")}
    assert_close(model, original)
    assert_same_state(model.state_dict(), nt.from_pretrained(path).state_dict())


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_is_spread_over_two_gpus(llama):
    places = {"model.embed_tokens": 0, "model.layers.0": 0, "model.rotary_emb": 0}
    model = nt.from_pretrained(
        llama[1], device_map=places | {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    )
    assert [layer.mlp.device.index for layer in model.model.layers] == [0, 1]
    assert_close(model, llama[0])
