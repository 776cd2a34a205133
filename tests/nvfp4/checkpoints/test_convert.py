import json
import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import nvfp4
from nvfp4._checkpoints.writer import Writer
from nvfp4.cli import main
from tests.nvfp4.checkpoints import builders as b
from tests.nvfp4.checkpoints.builders import MLP, convert, quantized_layers
from tests.support import assert_bits, assert_same_tensor

CONVENTIONS = ["compressed-tensors", "modelopt"]
ATTENTION = "model.layers.0.self_attn"
GROUPS = [
    [f"{MLP}.gate_proj", f"{MLP}.up_proj"],
    [f"{MLP}.down_proj"],
    [f"{ATTENTION}.{part}_proj" for part in "qkv"],
    [f"{ATTENTION}.o_proj"],
    *([f"model.layers.1.mlp.experts.{e}.{part}" for part in ("w1", "w3")] for e in (0, 1)),
    *([f"model.layers.1.mlp.experts.{e}.w2"] for e in (0, 1)),
]
KEPT = ["lm_head", "model.embed_tokens", "model.layers.1.mlp.gate", "model.layers.1.mlp.shared_expert_gate"]


@pytest.fixture
def tensors(rng):
    matrices = {f"{name}.weight": b.floats(rng, 32, 32) for names in (*GROUPS, KEPT) for name in names}
    others = {"model.norm.weight": b.floats(rng, 3), f"{ATTENTION}.q_proj.bias": b.floats(rng, 32)}
    return matrices | others | {"steps": np.array(7), "empty": np.zeros((0, 4), np.float32)}


@pytest.fixture
def source(tmp_path, tensors):
    return b.save(tmp_path / "source", tensors, {"model_type": "llama"})


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_linear_layers_are_quantized_and_the_rest_is_copied(tmp_path, tensors, capsys, convention, shards):
    source, out = b.save(tmp_path / "source", tensors, {"vocab_size": 32}, shards), tmp_path / "a/b"
    for name in ("tokenizer.json", "pytorch_model.bin", ".gitattributes"):
        (source / name).write_text(name)
    assert convert(source, out, "--convention", convention) == 0
    assert "100%" in capsys.readouterr().err
    ckpt, recipe = nvfp4.open_checkpoint(out), convention.replace("-", "_")
    for group in GROUPS:
        weights = [tensors.pop(f"{name}.weight") for name in group]
        amax = np.abs(np.float32(weights)).max()
        for name, weight in zip(group, weights, strict=True):
            assert_same_tensor(ckpt[name], nvfp4.quantize(weight, recipe=recipe, amax=amax))
    for name, tensor in tensors.items():
        assert_bits(ckpt.tensors[name], tensor)
    assert ckpt.config["vocab_size"] == 32 and ckpt.config["quantization_config"]["ignore"] == KEPT
    assert (out / "tokenizer.json").read_text() == "tokenizer.json"
    extra = {"hf_quant_config.json"} if convention == "modelopt" else set()
    assert set(os.listdir(out)) == set(os.listdir(source)) - {"pytorch_model.bin", ".gitattributes"} | extra
    assert os.listdir(out.parent) == ["b"] and out.stat().st_mode == source.stat().st_mode
    report = b.audit(out, capsys)
    assert report["ok"] and not report["notes"]


@pytest.mark.parametrize(
    ("convention", "layout", "settings"),
    [
        (
            "compressed-tensors",
            {"weight_packed": ("U8", [3, 16]), "weight_global_scale": ("F32", [1])},
            {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
        ),
        (
            "modelopt",
            {"weight": ("U8", [3, 16]), "weight_scale_2": ("F32", [])},
            {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16},
        ),
    ],
)
def test_the_stored_format(tmp_path, rng, convention, layout, settings):
    """Old results must stay readable, and `builders` shows that this layout is."""
    file = b.save(tmp_path / "source", {"o_proj.weight": b.floats(rng, 3, 32)}) / "model.safetensors"
    assert convert(file, tmp_path / "out", "--convention", convention) == 0
    with safe_open(tmp_path / "out/model.safetensors", "numpy") as stored:
        slices = {name.removeprefix("o_proj."): stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118
        found = {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
        assert found == layout | {"weight_scale": ("F8_E4M3", [3, 2])}
        assert stored.metadata() == {"format": "pt"}
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config.items() >= (settings | {"ignore": ["lm_head"]}).items()


def test_choosing_layers(tmp_path, tensors, rng, capsys):
    tensors[f"{MLP}.odd_proj.weight"] = b.floats(rng, 8, 24)
    source, out = b.save(tmp_path / "source", tensors), tmp_path / "out"
    patterns = ["--include", "*.0.mlp", "--include", "*.o_proj", "--exclude", "*.down_proj"]
    assert convert(source, out, *patterns, "--quiet") == 0
    assert (
        capsys.readouterr().err
        == f"nvfp4: {MLP}.odd_proj stays as floats, since its K is not a multiple of 16\n"
    )
    assert quantized_layers(out) == {*GROUPS[0], *GROUPS[3]}
    ignored = nvfp4.open_checkpoint(out).config["quantization_config"]["ignore"]
    assert {f"{MLP}.odd_proj", *GROUPS[1], *GROUPS[2]} < set(ignored)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_stacks_of_rows_become_a_layer_for_each_expert(tmp_path, rng, convention):
    fused, down = b.floats(rng, 2, 32, 64), b.floats(rng, 2, 64, 16)
    source = b.save(tmp_path / "s", {f"{MLP}.experts.gate_up_proj": fused, f"{MLP}.experts.down_proj": down})
    assert convert(source, tmp_path / "out", "--convention", convention) == 0
    ckpt = nvfp4.open_checkpoint(tmp_path / "out")
    assert len(ckpt) == 6
    for e in (0, 1):
        whole, own = (nvfp4.quantize(w[e], recipe=convention.replace("-", "_")) for w in (fused, down))
        assert_bits(nvfp4.dequantize(ckpt.block(MLP).up[e]), nvfp4.dequantize(whole)[16:])
        assert_same_tensor(ckpt.block(MLP).down[e], own)


def test_transposed_stacks_stay_stacked(tmp_path, rng, capsys):
    fused, down = b.floats(rng, 2, 64, 32), b.floats(rng, 2, 16, 64)
    source = b.save(tmp_path / "s", {f"{MLP}.experts.gate_up_proj": fused, f"{MLP}.experts.down_proj": down})
    assert convert(source, tmp_path / "out") == 2 and "--convention modelopt" in capsys.readouterr().err
    assert convert(source, tmp_path / "out", "--convention", "modelopt") == 0
    ckpt, name = nvfp4.open_checkpoint(tmp_path / "out"), f"{MLP}.experts.gate_up_proj"
    assert ckpt.tensors[name].shape == (2, 32, 32)
    assert_same_tensor(ckpt[name], nvfp4.quantize(fused.swapaxes(1, 2)))


def test_from_the_hub(tmp_path, source, monkeypatch):
    for name in ("tokenizer.json", "pytorch_model.bin"):
        (source / name).write_text("{}")
    fetched = b.serve_as_hub(source, monkeypatch)
    assert convert("owner/model", tmp_path / "out") == 0
    assert sorted(fetched) == sorted(os.listdir(tmp_path / "out"))
    assert sorted(fetched) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_refusals_change_nothing(tmp_path, source, tensors, capsys, monkeypatch):
    done, new = tmp_path / "done", tmp_path / "new"
    assert convert(source, done) == 0
    tensors[f"{MLP}.up_proj.weight"][3, 4] = np.nan
    b.save(tmp_path / "nan", tensors)
    b.save(tmp_path / "gpt2", tensors, {"model_type": "gpt2"})
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/thesis.txt").write_text("precious")
    (tmp_path / "link").symlink_to(source)
    monkeypatch.chdir(tmp_path / "nan")
    before = snapshot(tmp_path)
    for arguments, reason in [
        ((source, done), "--overwrite"),
        ((source, source, "--overwrite"), "holds the model"),
        ((source, tmp_path / "link", "--overwrite"), "holds the model"),
        ((source, tmp_path, "--overwrite"), "holds the model"),
        ((source, tmp_path / "notes", "--overwrite"), "other things"),
        ((source, tmp_path / "notes/thesis.txt", "--overwrite"), "is a file"),
        ((source, ".", "--overwrite"), "cannot be replaced"),
        ((done, new), "quantized already"),
        ((tmp_path / "gpt2", new), "Conv1D"),
        ((source, new, "--include", "mlp"), "'mlp' matches no layer"),
        ((source, new, "--exclude", "*"), "patterns leave none"),
        ((tmp_path / "nan", done, "--overwrite"), "up_proj: 1 of 1,024 weights is NaN, at [3, 4]"),
    ]:
        capsys.readouterr()
        assert convert(*arguments) == 2
        assert reason in capsys.readouterr().err and snapshot(tmp_path) == before


@pytest.mark.parametrize("linked", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("hops", [1, 2])
def test_a_source_that_links_into_the_destination_is_spared(tmp_path, source, tensors, capsys, linked, hops):
    out = b.save(tmp_path / "out", tensors, {})
    (out / "tokenizer.json").write_text("{}")
    if hops == 2:  # The destination holds only a link, as a snapshot in the hub's cache does.
        (out / linked).rename(tmp_path / "blob")
        (out / linked).symlink_to("../blob")
    (source / linked).unlink(missing_ok=True)
    (source / linked).symlink_to(f"../out/{linked}")
    before = snapshot(tmp_path)
    assert convert(source, out, "--overwrite") == 2
    assert f"{linked} leads there" in capsys.readouterr().err and snapshot(tmp_path) == before


def test_nohup_is_respected(tmp_path, source, monkeypatch):
    monkeypatch.setattr(Writer, "check_complete", lambda self: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert convert(source, tmp_path / "out") == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_overwriting_leaves_no_stale_files(tmp_path, source, tensors):
    out = b.save(tmp_path / "out", tensors, shards=3)
    assert convert(source, out, "--overwrite") == 0
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"] and quantized_layers(out)
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def fill_the_disk():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("step", [(Writer, "write"), (Path, "rename")], ids=["writing", "renaming"])
@pytest.mark.parametrize(
    ("mishap", "status"),
    [
        (fill_the_disk, 2),
        (lambda: signal.raise_signal(signal.SIGINT), 130),
        (lambda: signal.raise_signal(signal.SIGTERM), 143),
        (lambda: signal.raise_signal(signal.SIGHUP), 129),
    ],
)
def test_an_interruption_leaves_the_old_result(tmp_path, source, tensors, monkeypatch, step, mishap, status):
    out, real, calls = b.save(tmp_path / "out", tensors), getattr(*step), []
    before = snapshot(tmp_path)

    def second_fails(*arguments):
        calls.append(None)
        return mishap() if len(calls) == 2 else real(*arguments)

    monkeypatch.setattr(*step, second_fails)
    # A background job ignores SIGINT, and one under nohup ignores SIGHUP.
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with pytest.raises(SystemExit, match=str(status)):
            raise SystemExit(convert(source, out, "--overwrite"))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    assert snapshot(tmp_path) == before


def test_memory_follows_the_largest_tensor_and_not_the_model(tmp_path, rng, monkeypatch):
    weight = b.floats(rng, 1024, 1024)
    names = [f"model.layers.{i}.mlp.{part}.weight" for i in range(8) for part in b.SHAPES]
    source, out = b.save(tmp_path / "source", dict.fromkeys(names, weight)), tmp_path / "out"
    monkeypatch.setattr("nvfp4.reference.parallel._MAX_THREADS", 1)  # each thread has a fixed workspace

    def peak(work):
        tracemalloc.start()
        try:
            assert not work()
            return tracemalloc.get_traced_memory()[1] / weight.nbytes
        finally:
            tracemalloc.stop()

    assert peak(lambda: len(nvfp4.open_checkpoint(source)) - 24) < 0.5
    assert peak(lambda: convert(source, out)) < 4
    assert peak(lambda: main(["audit", str(source)])) < 3
    assert peak(lambda: main(["audit", str(out)])) < 1
