"""We open what their exporters write, and their readers open what `nvfp4 convert` writes."""

import json

import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.entrypoints.convert import (
    CompressedTensorsDequantizer,
    ModelOptConverter,
    convert_checkpoint,
)
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file

import nvfp4
from nvfp4.cli import main
from tests.peers.libraries import CompressedTensors, ModelOpt, assert_decoded, dequantize_nf4
from tests.support import assert_bits, assert_same_tensor

TOKENS = torch.arange(8)[None]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": 1}
FAMILIES = ["llama", "phi3", "qwen3_moe"]  # These have separate, fused and routed projections.
SETTINGS = {
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 3, "head_dim": 32},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
}
load = transformers.AutoModelForCausalLM.from_pretrained


def float_model(folder, family="llama"):
    """Each matrix has its own range, so that a global scale which is wrongly shared shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **SETTINGS.get(family, {}))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.data *= 0.5 + 2 * torch.rand(())
    model.save_pretrained(folder / "float")
    return load(folder / "float")


def converted(folder, convention):
    assert main(["convert", str(folder / "float"), str(folder / "ours"), "--convention", convention]) == 0
    return folder / "ours"


def quantized_layers(folder):
    assert main(["audit", str(folder)]) == 0
    layers = {n: q for n, q in nvfp4.open_checkpoint(folder).items() if isinstance(q, nvfp4.QuantizedTensor)}
    assert len(layers) >= 4
    return layers


def modelopt_export(folder, family, preset):
    model = mtq.quantize(float_model(folder, family), getattr(mtq, preset), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder / "theirs")
    return folder / "theirs"


@pytest.mark.parametrize("preset", ["W4A16_NVFP4_CFG", "NVFP4_DEFAULT_CFG"])
@pytest.mark.parametrize("family", FAMILIES)
def test_modelopt_s_export(tmp_path, family, preset):
    folder = modelopt_export(tmp_path, family, preset)
    stored, ckpt = load_file(folder / "model.safetensors"), nvfp4.open_checkpoint(folder)
    for name, q in quantized_layers(folder).items():
        parts = (stored[f"{name}.{part}"] for part in ("weight", "weight_scale", "weight_scale_2"))
        assert_decoded(ModelOpt, nvfp4.dequantize(q), ModelOpt.dequantize(*parts))
        calibrated = None if "A16" in preset else (stored[f"{name}.input_scale"].item(), "multiply")
        assert ckpt.input_scale(name) == calibrated


@pytest.mark.parametrize("family", [*FAMILIES, "gpt_oss"])
def test_convert_writes_what_modelopt_exports(tmp_path, family):
    folders = modelopt_export(tmp_path, family, "W4A16_NVFP4_CFG"), converted(tmp_path, "modelopt")
    theirs, ours = (load_file(folder / "model.safetensors") for folder in folders)
    assert set(ours) == set(theirs)
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape)
        assert_bits(tensor.flatten().view(torch.uint8), theirs[name].flatten().view(torch.uint8))
    for file, key in [("config.json", "quantization_config"), ("hf_quant_config.json", "quantization")]:
        theirs, ours = (json.loads((folder / file).read_text())[key] for folder in folders)
        ours.get("producer", {}).pop("written_by", None)
        assert ours == theirs


@pytest.mark.parametrize(
    ("preset", "format", "recipe"),
    [("NVFP4A16", "nvfp4", "compressed_tensors"), ("MXFP4A16", "mxfp4", "even")],
)
def test_compressed_tensors_export(tmp_path, preset, format, recipe):
    """The library only compresses, so the test sets the scales, as llm-compressor would."""
    model, wanted = float_model(tmp_path), {}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            x, global_scale = layer.weight.data, None
            if format == "nvfp4":
                global_scale = layer.weight_global_scale.data = CompressedTensors.global_from_amax(
                    x.abs().max()
                )
            layer.weight_scale.data = CompressedTensors.block_scales(x, scheme, global_scale)
            wanted[name] = nvfp4.quantize(x, format, recipe=recipe)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")
    compressor.decompress_model(model)

    layers = quantized_layers(tmp_path / "theirs")
    assert set(layers) == set(wanted)
    for name, q in layers.items():
        assert_bits(q.codes, wanted[name].codes)
        assert_bits(q.scales, wanted[name].scales)
        assert_bits(nvfp4.dequantize(q, "bfloat16"), model.get_submodule(name).weight.data)


def assert_near_source(folder, formats):
    """A misplaced scale or nibble is far outside the rounding error of each format."""
    assert main(["audit", str(folder / "theirs")]) == 0
    source, ckpt = nvfp4.open_checkpoint(folder / "float"), nvfp4.open_checkpoint(folder / "theirs")
    found = {name: layer.format for name, layer in ckpt._model.layers.items() if layer.format}
    assert set(found.values()) == formats
    for name, format in found.items():
        wanted = source[name].astype(np.float32)
        values = ckpt[name] if "8" in format else nvfp4.dequantize(ckpt[name])
        assert np.linalg.norm(values - wanted) < (0.04 if "8" in format else 0.15) * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("family", "preset", "format"),
    [
        ("llama", "FP8_DEFAULT_CFG", "fp8"),
        ("gpt_oss", "FP8_DEFAULT_CFG", "fp8"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8"),
        ("llama", "MXFP8_DEFAULT_CFG", "mxfp8"),
        ("llama", "MXFP4_DEFAULT_CFG", "mxfp4"),
    ],
)
def test_modelopt_s_other_formats(tmp_path, family, preset, format):
    model = mtq.quantize(float_model(tmp_path, family), getattr(mtq, preset), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path / "theirs")
    assert_near_source(tmp_path, {format})


def test_modelopt_s_mixed_precision(tmp_path):
    fp8 = {"num_bits": (4, 3), "axis": None}
    rules = [{"quantizer_name": f"*self_attn*.{side}_quantizer", "cfg": fp8} for side in ("weight", "input")]
    settings = mtq.NVFP4_DEFAULT_CFG | {"quant_cfg": [*mtq.NVFP4_DEFAULT_CFG["quant_cfg"], *rules]}
    model = mtq.quantize(float_model(tmp_path), settings, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path / "theirs")
    assert_near_source(tmp_path, {"nvfp4", "fp8"})


@pytest.mark.parametrize("double", [False, True])
def test_bitsandbytes_export(tmp_path, double):
    float_model(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    model = load(tmp_path / "float", quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path / "theirs")
    for name, q in quantized_layers(tmp_path / "theirs").items():
        weight = model.get_submodule(name).weight
        assert weight.quant_state.nested == double
        assert_bits(nvfp4.dequantize(q, "bfloat16"), dequantize_nf4(weight.data, weight.quant_state))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_transformers_loads_what_we_convert(tmp_path, family):
    float_model(tmp_path, family)
    folder = converted(tmp_path, "compressed-tensors")
    model, problems = load(folder, output_loading_info=True)
    assert not any(problems.values())
    model(TOKENS)  # The first call decompresses the weights.
    for name, q in quantized_layers(folder).items():
        assert_bits(nvfp4.dequantize(q, "bfloat16"), model.get_submodule(name).weight.data)


@pytest.mark.parametrize("family", FAMILIES)
def test_compressed_tensors_decodes_what_we_convert(tmp_path, family):
    """This reader needs no model, so it also takes the experts, whose global scales transformers drops."""
    float_model(tmp_path, family)
    folder = converted(tmp_path, "compressed-tensors")
    convert_checkpoint(folder, tmp_path / "theirs", CompressedTensorsDequantizer(folder), 1, "cpu")
    decoded = load_file(tmp_path / "theirs/model.safetensors")
    for name, q in quantized_layers(folder).items():
        assert_bits(nvfp4.dequantize(q, "bfloat16"), decoded[f"{name}.weight"])


@pytest.mark.parametrize("family", FAMILIES)
def test_compressed_tensors_imports_our_modelopt_folder(tmp_path, family):
    """It goes by our config, and stores the reciprocal of each global scale."""
    float_model(tmp_path, family)
    folder = converted(tmp_path, "modelopt")
    convert_checkpoint(folder, tmp_path / "theirs", ModelOptConverter.from_pretrained(folder), 1, "cpu")
    imported = quantized_layers(tmp_path / "theirs")
    for name, q in quantized_layers(folder).items():
        inverted = nvfp4.from_packed(q.codes, q.scales, 1 / q.global_scale, global_kind="divide")
        assert_same_tensor(imported[name], inverted)
