import json
import re
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import nvfp4
from nvfp4._backends import select
from nvfp4.cli import main, models
from tests.nvfp4.checkpoints.builders import serve_as_hub
from tests.support import ROOT, assert_bits, needs_toolchain, output_of, python


def fingerprints(text):
    return re.findall(r"fingerprint +(\w+)", text)


@pytest.fixture
def weights(rng):
    names = [f"model.layers.{layer}.mlp.{part}_proj.weight" for layer in (10, 2) for part in ("gate", "up")]
    return {name: rng.standard_normal((40, 64)).astype("bfloat16") for name in names}


@pytest.mark.lengthy
def test_the_demo_runs_as_a_module():
    assert "OK." in output_of(python("-m", "nvfp4", "demo", "--layers", 1))


@pytest.mark.too_big_to_emulate
def test_every_backend_has_the_same_fingerprints(backend, capsys):
    assert main(["demo", "--backend", backend, "--layers", "2"]) == 0
    here = capsys.readouterr().out
    assert f"backend {backend}" in here and len(set(fingerprints(here))) == 2
    assert main(["demo", "--backend", "reference", "--layers", "2", "--tokens", "9"]) == 0
    assert fingerprints(capsys.readouterr().out) == fingerprints(here)


@needs_toolchain
def test_with_no_gpu_the_demo_emulates_both_blackwell_kernels(monkeypatch, capsys):
    monkeypatch.setattr(select, "_gpu_present", lambda: False)
    assert main(["demo", "--layers", "1"]) == 0
    runs = re.findall(
        r"on (\w+) \(emulated\): all 1,024 values equal .* SHA-256 (\w+)", capsys.readouterr().out
    )
    assert [backend for backend, _ in runs] == ["sm100", "sm120"] and runs[0][1] == runs[1][1]


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    right = nvfp4.gate_up_swiglu
    monkeypatch.setattr(nvfp4, "gate_up_swiglu", lambda *args, **options: -right(*args, **options))
    assert main(["demo", "--layers", "1"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_sharded_folder(tmp_path, weights, capsys):
    for index, (name, tensor) in enumerate(weights.items()):
        save_file({name: tensor}, tmp_path / f"model-{index}.safetensors")
    layers = list(models.mlp_layers(str(tmp_path), 3))
    assert [layer.name for layer in layers] == ["model.layers.2.mlp", "model.layers.10.mlp"]
    assert_bits(layers[0].up, weights["model.layers.2.mlp.up_proj.weight"])
    assert main(["demo", "--model", str(tmp_path)]) == 0
    assert "model.layers.10.mlp: 32 tokens, K=64, N=40" in capsys.readouterr().out


def test_a_fused_weight_has_the_gate_first(tmp_path, rng):
    fused = rng.standard_normal((80, 64), np.float32)
    save_file({"layers.0.mlp.gate_up_proj.weight": fused}, tmp_path / "model.safetensors")
    (layer,) = models.mlp_layers(str(tmp_path), 1)
    assert_bits(layer.gate, fused[:40])
    assert_bits(layer.up, fused[40:])


def test_only_the_shards_in_use_are_downloaded(tmp_path, weights, monkeypatch):
    shards = {name: f"layer-{name.split('.')[2]}.safetensors" for name in weights}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    fetched = serve_as_hub(tmp_path, monkeypatch)
    assert main(["demo", "--model", "owner/model", "--layers", "1"]) == 0
    assert set(fetched) == {"model.safetensors.index.json", "layer-2.safetensors"}


def test_bad_models_get_one_clear_line(tmp_path, weights, capsys, monkeypatch):
    def complaint(model):
        assert main(["demo", "--model", str(model)]) == 2
        return capsys.readouterr().err

    file = tmp_path / "model.safetensors"
    assert "neither a folder" in complaint(tmp_path / "missing")
    assert "has no safetensors" in complaint(tmp_path)
    file.write_bytes(b"not a model")
    assert "is damaged" in complaint(tmp_path)
    codes = {name: np.zeros((40, 32), np.uint8) for name in weights}
    save_file(codes, file)
    assert "its scales are missing" in complaint(tmp_path)
    scales = {f"{name}_scale": np.zeros((40, 4), np.uint8) for name in weights}
    save_file(codes | scales | {f"{name}_scale_2": np.ones((), np.float32) for name in weights}, file)
    assert "not quantized" in complaint(tmp_path)
    save_file({name: tensor for name, tensor in weights.items() if "gate" in name}, file)
    assert "has no model.layers.2.mlp.up_proj.weight" in complaint(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in complaint("owner/model")


def test_info_and_the_readme_give_the_same_evidence(capsys):
    assert main(["info"]) == 0
    rows = re.findall(r"^(sm\d+) +(.*?)  +(.*)", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) == 4
    for row in rows:
        assert "| `{}` | {} | {} |".format(*row) in (ROOT / "README.md").read_text()


def test_ctrl_c_is_reported(monkeypatch, capsys):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(nvfp4, "pack", interrupted)
    assert main(["demo"]) == 130
    assert capsys.readouterr().err == "nvfp4: interrupted\n"


_WITHOUT_THE_EXTRA = """
import sys
sys.modules["cuda"] = None
from nvfp4._backends import select
from nvfp4.cli import main
select._gpu_present = lambda: True
for command in (*(f"{name} --backend sm90" for name in ("demo", "bench", "selftest")), "check-conversions"):
    print("status", main(command.split()), file=sys.stderr)
print("status", main("demo --layers 1 --backend reference".split()), file=sys.stderr)
"""


@pytest.mark.lengthy
def test_without_the_cuda_extra_each_gpu_command_names_it():
    errors = python("-c", _WITHOUT_THE_EXTRA).communicate(timeout=300)[1]
    assert re.fullmatch(r"(nvfp4: .*install the `cuda` extra.*\nstatus 2\n){4}status 0\n", errors), errors
