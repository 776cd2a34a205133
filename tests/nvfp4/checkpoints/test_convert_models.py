"""What `convert` makes of each kind of model, and what it tells the loaders and the user."""

import re
from fnmatch import fnmatch

import numpy as np
import pytest

import nvfp4
from tests.nvfp4.checkpoints import builders as b
from tests.nvfp4.checkpoints.builders import MLP, convert, quantized_layers
from tests.support import assert_bits, assert_same_tensor

TEXT = "language_model.model.layers.0"
EXPERTS = [f"{MLP}.experts.{e}.{name}" for e in (0, 1) for name in b.SHAPES]


@pytest.fixture
def converted(tmp_path, rng):
    def run(names, *flags, config=None):
        tensors = names if isinstance(names, dict) else {f"{n}.weight": b.floats(rng, 16, 16) for n in names}
        assert convert(b.save(tmp_path / "source", tensors, config), tmp_path / "out", "--quiet", *flags) == 0
        return nvfp4.open_checkpoint(tmp_path / "out")

    return run


def ignores(ckpt, module):
    """Follows compressed-tensors' rule for a config of its own, and ModelOpt's wildcards for the other."""
    settings = ckpt.config["quantization_config"]
    if settings["quant_method"] == "modelopt":
        return any(fnmatch(module, pattern) for pattern in settings["ignore"])
    return any(re.match(p[3:], module) if p.startswith("re:") else p == module for p in settings["ignore"])


SIDE_LAYERS = [
    "vision_tower.encoder.layers.0.mlp.up_proj",
    "model.visual.blocks.0.attn.qkv",
    "model.audio_tower.layers.0.fc1",
    "multi_modal_projector.layers.0.fc1",
    "model.connector.modality_projection.out_proj",
    "mlp1.1.linear",
    "mtp.layers.0.mlp.up_proj",
    "model.mtp_layers.0.mlp.up_proj",
    "model.layers.2.eh_proj",
]


@pytest.mark.parametrize("flags", [[], ["--include", "*.mlp"], ["--convention", "modelopt"]])
def test_towers_projectors_and_mtp_layers_stay_floats(tmp_path, converted, flags):
    text = {f"{TEXT}.mlp.up_proj", "model.layers.1.mlp.vision_expert.up_proj"}
    config = {"text_config": {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}}
    ckpt = converted([*text, *SIDE_LAYERS], *flags, config=config)
    assert quantized_layers(tmp_path / "out") == text
    inside = ["model.visual.blocks.0.attn.qkv_proj", "model.layers.2.mtp_block.mlp.up_proj"]
    assert all(ignores(ckpt, name) for name in (*SIDE_LAYERS, *inside, "lm_head"))
    assert not any(ignores(ckpt, name) for name in (*text, "model.language_model.layers.0.mlp.up_proj"))


@pytest.mark.parametrize(("text", "flags"), [([f"{MLP}.up_proj"], ["--include", "vision_tower"]), ([], [])])
def test_a_tower_is_quantized_if_it_is_named_or_is_the_whole_model(tmp_path, converted, text, flags):
    ckpt = converted([*text, SIDE_LAYERS[0]], *flags)
    assert quantized_layers(tmp_path / "out") == {SIDE_LAYERS[0]} and not ignores(ckpt, SIDE_LAYERS[0])


@pytest.mark.parametrize(
    ("stored", "module"),
    [
        (f"{TEXT}.mlp.down_proj", "model.language_model.layers.0.mlp.down_proj"),
        ("backbone.layers.0.mixer.in_proj", "model.layers.0.mixer.in_proj"),
        ("model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.router"),
        ("layers.0.attn.wo_a", "model.layers.0.self_attn.o_a_proj"),
        ("vit.layers.0.mlp.dense_h_to_4h", "model.vision_tower.layers.0.mlp.fc1"),
    ],
)
def test_float_layers_are_ignored_under_transformers_names(converted, stored, module):
    ckpt = converted([stored, "model.layers.1.mlp.down_proj"], "--exclude", stored)
    assert ignores(ckpt, stored) and ignores(ckpt, module)
    assert not ignores(ckpt, "model.language_model.layers.1.mlp.down_proj")


def stacks(rng, names=("experts.gate_up_proj", "experts.down_proj"), transposed=False):
    weights = b.floats(rng, 2, 32, 64), b.floats(rng, 2, 64, 16)
    stored = {
        f"{MLP}.{n}": w.swapaxes(1, 2) if transposed else w for n, w in zip(names, weights, strict=True)
    }
    return stored | {"o_proj.weight": b.floats(rng, 16, 16)}, weights


GRANITE = ("input_linear.weight", "output_linear.weight")


@pytest.mark.parametrize("options", [{}, {"names": GRANITE}, {"transposed": True}])
def test_excluded_stacks_are_ignored_under_the_names_of_their_experts(tmp_path, rng, converted, options):
    ckpt = converted(stacks(rng, **options)[0], "--exclude", "*.experts", config={"model_type": "granitemoe"})
    assert quantized_layers(tmp_path / "out") == {"o_proj"}
    assert all(ignores(ckpt, f"{MLP}.experts.0.{name}") for name in ("w1", "gate_proj", "down_proj"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {"names": GRANITE}),
        ("llama4", {"transposed": True}),
        ("qwen3_vl_moe", {"transposed": True}),
    ],
)
def test_other_families_stacks_become_a_layer_for_each_expert(rng, converted, family, options):
    tensors, (fused, down) = stacks(rng, **options)
    ckpt = converted(tensors, config={"model_type": family})
    assert set(ckpt) == {*EXPERTS, "o_proj"}
    whole = nvfp4.dequantize(nvfp4.quantize(fused[1], recipe="compressed_tensors"))
    assert_bits(nvfp4.dequantize(ckpt[f"{MLP}.experts.1.up_proj"]), whole[16:])
    assert_same_tensor(
        ckpt[f"{MLP}.experts.1.down_proj"], nvfp4.quantize(down[1], recipe="compressed_tensors")
    )


@pytest.mark.parametrize(
    "group",
    [
        "query key value",
        "q_proj k_proj v_proj g_proj",
        "q_proj k_proj v_proj b_proj f_a_proj",
        "q_proj k_proj v_proj index_q_proj index_k_proj",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        "wk weights_proj",
        "wq_a wkv",
        "wkv wgate",
        "fc1 fc3",
    ],
)
def test_layers_that_servers_fuse_share_a_global_scale(converted, group):
    names = [f"layers.0.attn.{last}" for last in (*group.split(), "wq_b")]
    ckpt = converted({f"{name}.weight": np.full((2, 16), i + 1, np.float32) for i, name in enumerate(names)})
    *shared, alone = (ckpt[name].global_scale for name in names)
    assert np.allclose(shared, 2688 / len(shared)) and len(set(shared)) == 1 and alone < shared[0]


@pytest.mark.parametrize(
    ("names", "flags", "family", "warning"),
    [
        (EXPERTS, [], "qwen3_moe", "transformers' own loader gives wrong values"),
        ([*EXPERTS, "o_proj"], ["--exclude", "*.experts"], "qwen3_moe", "makes up the float experts"),
        (EXPERTS, ["--convention", "modelopt"], "gpt_oss", "vLLM has no loader"),
        (EXPERTS, ["--convention", "modelopt", "--exclude", "*.1.*"], "", "vLLM fuses them"),
        (["a.q_proj", "a.k_proj"], ["--exclude", "*.q_proj"], "", "a.q_proj is floats and a.k_proj is NVFP4"),
        (SIDE_LAYERS[:1], ["--convention", "modelopt"], "", "vLLM may build vision_tower as floats"),
        (EXPERTS, [], "llama4", None),
        (EXPERTS, ["--convention", "modelopt"], "qwen3_moe", None),
    ],
)
def test_warnings_about_other_loaders(converted, capsys, names, flags, family, warning):
    converted(names, *flags, config={"model_type": family})
    lines = capsys.readouterr().err.splitlines()
    assert [warning in line for line in lines] == ([True] if warning else [])


@pytest.mark.parametrize("convention", ["compressed-tensors", "modelopt"])
def test_an_fp8_source(tmp_path, rng, capsys, convention):
    names = [f"{MLP}.gate_proj", f"{MLP}.up_proj", "mtp.layers.0.up_proj", f"{MLP}.down_proj"]
    bias = b.floats(rng, 144)
    tensors, values = {f"{names[0]}.bias": bias, f"{names[0]}.input_scale": np.float32([1])}, []
    for name in names:
        own, decoded = b.fp8(
            rng, name, (160, 144) if "down" in name else (144, 160), (128, 128), ".weight_scale_inv"
        )
        tensors, values = tensors | own, [*values, decoded]
    stated = {"quantization_config": {"quant_method": "fp8"}}
    source, out = b.save(tmp_path / "source", tensors, stated | {"text_config": stated}, 3), tmp_path / "out"
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert convert(source, out, "--convention", convention) == 0
    assert "1 in all, become bfloat16" in capsys.readouterr().err
    ckpt, recipe = nvfp4.open_checkpoint(out), convention.replace("-", "_")
    assert_same_tensor(
        ckpt[names[1]], nvfp4.quantize(values[1], recipe=recipe, amax=np.abs(values[:2]).max())
    )
    assert_bits(ckpt[names[2]], values[2].astype("bfloat16"))
    assert_bits(ckpt.bias(names[0]), bias)
    assert len(ckpt.tensors) == 11 and b.audit(out, capsys)["ok"]
    assert not [path for path in out.glob("*.json") if "fp8" in path.read_text().lower()]


@pytest.mark.parametrize("prefix", ["", "experts."])
def test_granite_s_names_in_another_family_stay_floats(tmp_path, rng, converted, capsys, prefix):
    converted(stacks(rng, [prefix + name for name in GRANITE])[0], config={"model_type": "jetmoe"})
    assert quantized_layers(tmp_path / "out") == {"o_proj"}
    assert capsys.readouterr().err.count("is not a known stack of experts") == 2


def test_llama_4_s_float_experts_get_a_warning(rng, converted, capsys):
    converted(stacks(rng, transposed=True)[0], "--exclude", "*.experts", config={"model_type": "llama4"})
    assert "makes up Llama 4's float experts" in capsys.readouterr().err


def test_what_is_left_out_is_named(tmp_path, rng, capsys):
    tensors = {"o_proj.weight": b.floats(rng, 4, 16), "layers.0.moe.up_proj.weight": b.floats(rng, 2, 4, 16)}
    source = b.save(tmp_path / "source", tensors)
    (source / "adapter_model.safetensors").touch()
    assert convert(source, tmp_path / "out", "--quiet") == 0
    first, second = capsys.readouterr().err.splitlines()
    assert "moe.up_proj stays as floats" in first and "adapter_model.safetensors is not among" in second


@pytest.mark.parametrize("unit", ["a_", "a.", "experts.", "_conv", "model."])
def test_a_huge_name_does_not_stall_it(converted, unit):
    assert len(converted([f"layers.0.{unit * 80_000}x", f"{unit * 80_000}x", "o_proj"])) == 3
