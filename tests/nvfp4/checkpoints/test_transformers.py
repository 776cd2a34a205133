"""transformers loads what `convert` writes, through the real compressed-tensors library."""

import numpy as np
import pytest

import nvfp4
from nvfp4.cli import main
from nvfp4.reference.arrays import to_numpy
from tests.support import assert_bits

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def converted(tmp_path, family, settings, *flags):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "source", max_shard_size="30KB")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "out"), *flags]) == 0
    return torch, transformers, model, nvfp4.open_checkpoint(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "settings", "flags", "count"),
    [
        ("llama", {"tie_word_embeddings": True, "mlp_bias": True}, [], 7),
        ("qwen3", {}, ["--include", "*.mlp"], 3),
        ("phi3", {}, [], 4),
    ],
)
def test_the_loaded_model_has_our_values(tmp_path, family, settings, flags, count):
    torch, transformers, model, ckpt = converted(tmp_path, family, settings, *flags)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(info.values())
    tokens = torch.arange(8)[None]
    logits = loaded(tokens).logits  # the first call decompresses
    quantized = {name: q for name, q in ckpt.items() if isinstance(q, nvfp4.QuantizedTensor)}
    assert len(quantized) == count
    for name, q in quantized.items():
        ours = nvfp4.dequantize(q, "bfloat16")
        assert_bits(loaded.get_submodule(name).weight, ours)
        model.get_submodule(name).weight.data = torch.from_numpy(ours.astype(np.float32)).bfloat16()
    assert_bits(logits, model.eval()(tokens).logits)


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}


@pytest.mark.parametrize(
    ("family", "vision", "flags"),
    [
        ("llava", VISION | {"model_type": "clip_vision_model"}, ["--exclude", "*.down_proj"]),
        ("qwen2_vl", QWEN_VISION, ["--include", "*.mlp"]),
        pytest.param("gemma3", VISION, [], marks=pytest.mark.slow),
        pytest.param("qwen2_vl", QWEN_VISION, ["--include", "visual.*.mlp"], marks=pytest.mark.slow),
    ],
)
def test_every_float_layer_is_found_under_its_new_name(tmp_path, family, vision, flags):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    loader = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(family, text_config=dict(SIZES), vision_config=dict(vision))
    loader.from_config(config).save_pretrained(tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "out"), *flags]) == 0
    assert not any(loader.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())


def test_the_library_decodes_each_expert(tmp_path):
    settings = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    *_, ckpt = converted(tmp_path, "qwen3_moe", settings)
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from safetensors.torch import load_file

    config = QuantizationConfig.model_validate(ckpt.config["quantization_config"])
    compressor, scheme = (
        BaseCompressor.get_value_from_registry(config.format),
        config.config_groups["group_0"],
    )
    tensors = {n: t for file in (tmp_path / "out").glob("*.safetensors") for n, t in load_file(file).items()}
    block = ckpt.block("model.layers.0.mlp")
    assert "model.layers.0.mlp.gate" in config.ignore
    for part in ("gate", "up", "down"):
        for e, ours in enumerate(nvfp4.dequantize(getattr(block, part), "bfloat16")):
            prefix = f"model.layers.0.mlp.experts.{e}.{part}_proj."
            own = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
            assert_bits(to_numpy(compressor.decompress(own, scheme)["weight"]), ours)
