"""Checkpoints that ModelOpt, llm-compressor and bitsandbytes wrote."""

import numpy as np
import pytest

import nvfp4
from nvfp4.cli import main
from tests.nvfp4.checkpoints import builders as b
from tests.support import assert_bits

NVFP4 = [
    f"{exporter}_{name}"
    for exporter in ("ct", "modelopt")
    for name in ("llama_w4a4", "llama_split_scales", "phi3_fused", "qwen3_moe")
] + ["ct_llama_w4a16_sharded", "modelopt_llama_sharded", "modelopt_llama_w4a16", "modelopt_gpt_oss_3d"]
FOLDERS = [*NVFP4, "ct_llama_mxfp4", "bnb_llama_nf4", "bnb_llama_nf4_double"]


def expected(folder, field):
    """By layer, as [N, K] or [E, N, K]."""
    with np.load(folder / "expected.npz") as data:
        found = {key.removesuffix(field): data[key] for key in data if key.endswith(field)}
        dtype = str(data["dequant_dtype"])
    assert len(found) >= 2
    return {name: v.swapaxes(1, 2) if v.ndim == 3 else v for name, v in found.items()}, dtype


def test_every_folder_is_covered(golden):
    assert sorted(FOLDERS) == sorted(p.name for p in (golden / "checkpoints").iterdir() if p.is_dir())


@pytest.mark.parametrize("name", FOLDERS)
def test_it_decodes_to_the_exporter_s_values(golden, name):
    ckpt = nvfp4.open_checkpoint(golden / "checkpoints" / name)
    values, dtype = expected(golden / "checkpoints" / name, ".dequant")
    for layer, wanted in values.items():
        assert_bits(nvfp4.dequantize(ckpt[layer], dtype).astype(np.float32) + 0, wanted + 0)  # -0 + 0 is +0
    assert all(len(weight.shape) in (1, 2, 3) for weight in ckpt.values())


@pytest.mark.parametrize("name", FOLDERS)
def test_a_block_holds_the_exporter_s_gate_up_and_down(golden, name):
    ckpt = nvfp4.open_checkpoint(golden / "checkpoints" / name)
    values, dtype = expected(golden / "checkpoints" / name, ".dequant")
    prefix = ckpt.blocks[-1]
    assert prefix == f"model.layers.{int('sharded' in name)}.mlp"
    if "gpt_oss" in name:
        fused, down = (values[f"{prefix}.experts.{part}_proj"] for part in ("gate_up", "down"))
        wanted = fused[:, 0::2], fused[:, 1::2], down
    elif "fused" in name:
        wanted = *np.split(values[f"{prefix}.gate_up_proj"], 2), values[f"{prefix}.down_proj"]
    else:
        owners = [f"{prefix}.experts.{e}" for e in range(3)] if "moe" in name else [prefix]
        wanted = [np.squeeze([values[f"{o}.{part}_proj"] for o in owners]) for part in ("gate", "up", "down")]
    block = ckpt.block(prefix)
    for q, weight in zip((block.gate, block.up, block.down), wanted, strict=True):
        assert_bits(nvfp4.dequantize(q, dtype).astype(np.float32) + 0, weight + 0)
    assert wanted[0].std() > 2 * wanted[1].std()  # as the gates were made


@pytest.mark.parametrize("name", FOLDERS)
def test_the_audit_passes_and_notes_only_split_globals(golden, capsys, name):
    report = b.audit(golden / "checkpoints" / name, capsys)
    assert report["ok"] and [note["kind"] for note in report["notes"]] == ["split_globals"] * (
        "split" in name
    )


@pytest.mark.parametrize("name", [name for name in NVFP4 if "split" not in name])
def test_convert_writes_the_exporter_s_bytes(golden, tmp_path, name):
    theirs = nvfp4.open_checkpoint(golden / "checkpoints" / name)
    sources = {}
    for layer, weight in expected(golden / "checkpoints" / name, ".source")[0].items():
        stored = (layer, weight.swapaxes(1, 2)) if weight.ndim == 3 else (f"{layer}.weight", weight)
        sources[stored[0]] = stored[1].astype("bfloat16")
    convention = "modelopt" if name.startswith("modelopt") else "compressed-tensors"
    source, out = b.save(tmp_path / "source", sources), tmp_path / "out"
    assert main(["convert", str(source), str(out), "--convention", convention]) == 0
    ours = nvfp4.open_checkpoint(out).tensors
    assert len(ours) == 3 * len(sources)
    for tensor, values in ours.items():
        assert_bits(values, theirs.tensors[tensor])


def test_gpt_oss_mxfp4_decodes_as_in_transformers(golden, tmp_path):
    data, name = np.load(golden / "quant/layouts/gpt_oss.npz"), f"{b.MLP}.experts.gate_up_proj"
    tensors = {f"{name}_blocks": data["blocks"], f"{name}_scales": data["scales"]}
    ckpt = b.opened(
        tmp_path, tensors, {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    )
    assert_bits(nvfp4.dequantize(ckpt[name]) + 0, data["dequant"].swapaxes(1, 2) + 0)
    up = nvfp4.dequantize(ckpt[f"{b.MLP}.experts.up_proj"])
    assert_bits(up + 0, data["dequant"][..., 1::2].swapaxes(1, 2) + 0)
