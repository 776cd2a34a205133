"""Which of a folder's files make up the model."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import nvfp4
from tests.nvfp4.checkpoints import builders as b
from tests.support import assert_bits

SINGLE, INDEX, SHARD = "model.safetensors", "model.safetensors.index.json", "model-00001-of-00001.safetensors"
ADAPTER, MISTRAL = "adapter_model.safetensors", "consolidated.safetensors"


@pytest.mark.parametrize("hub", [False, True])
@pytest.mark.parametrize(
    ("files", "indexes", "config", "chosen"),
    [
        ([SINGLE, SHARD], {INDEX: SHARD}, {}, SINGLE),
        ([SINGLE], {INDEX: SHARD}, {}, SINGLE),
        ([SINGLE, ADAPTER, MISTRAL, "model.fp16.safetensors"], {}, {}, SINGLE),
        ([SHARD, MISTRAL], {INDEX: SHARD, f"{MISTRAL}.index.json": MISTRAL}, {}, SHARD),
        ([SHARD, MISTRAL], {}, {}, SHARD),
        ([MISTRAL, ADAPTER], {}, {}, MISTRAL),
        ([MISTRAL, "old.safetensors"], {f"{MISTRAL}.index.json": MISTRAL}, {}, MISTRAL),
        ([SINGLE, MISTRAL], {}, {"transformers_weights": MISTRAL}, MISTRAL),
    ],
)
def test_the_choice_of_files(tmp_path, capsys, monkeypatch, hub, files, indexes, config, chosen):
    for number, name in enumerate(files):
        save_file({"a.weight": np.float32([number])}, tmp_path / name)
    for name, shard in indexes.items():
        (tmp_path / name).write_text(json.dumps({"weight_map": {"a.weight": shard}}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    if hub:
        b.serve_as_hub(tmp_path, monkeypatch)
    assert nvfp4.open_checkpoint("owner/model" if hub else tmp_path)["a"] == files.index(chosen)
    unread = {note["file"] for note in b.audit(tmp_path, capsys)["notes"] if note["kind"] == "unread"}
    assert unread == {str(tmp_path / name) for name in files if name != chosen}


def test_an_adapter_does_not_stand_in_for_a_pickled_model(tmp_path):
    save_file({"a.weight": np.float32([1])}, tmp_path / ADAPTER)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match="pickles are never opened"):
        nvfp4.open_checkpoint(tmp_path)


def test_the_config_cannot_name_weights_elsewhere(tmp_path):
    with pytest.raises(ValueError, match=r"config\.json: transformers_weights is '\.\./"):
        b.opened(tmp_path, {"a.weight": np.float32([1])}, {"transformers_weights": f"../{SINGLE}"})


def test_mistral_s_own_config_is_heeded(tmp_path, rng):
    (tmp_path / "params.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    with pytest.raises(ValueError, match=r"params\.json: quant_method gptq"):
        b.opened(tmp_path, b.dense(rng, "ct")[0])


@pytest.mark.parametrize("hub", [False, True])
def test_a_tensor_that_the_index_omits(tmp_path, rng, monkeypatch, hub):
    tensors = {f"layers.0.{name}": b.floats(rng, 4, 16) for name in ("a.weight", "b.weight", "a.bias")}
    source = b.save(tmp_path / "source", tensors, {}, 2)
    index = json.loads((source / INDEX).read_text())
    del index["weight_map"]["layers.0.a.bias"]
    (source / INDEX).write_text(json.dumps(index))
    if hub:
        b.serve_as_hub(source, monkeypatch)
    source = "owner/model" if hub else source
    assert b.convert(source, tmp_path / "out") == 0
    for path in (source, tmp_path / "out"):
        assert_bits(nvfp4.open_checkpoint(path).bias("layers.0.a"), tensors["layers.0.a.bias"])


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", SINGLE, INDEX, "tokenizer.json"])
def test_a_link_to_nothing_is_named(tmp_path, rng, capsys, name):
    source = b.save(tmp_path / "source", {f"{c}_proj.weight": b.floats(rng, 4, 16) for c in "qk"}, shards=2)
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to("../blobs/gone")
    assert b.convert(source, tmp_path / "out") == 2
    assert f"{name}: it is a link to ../blobs/gone, which is missing" in capsys.readouterr().err
    assert b.audit(source, capsys)["ok"] == (name == "tokenizer.json")


def test_the_hub_s_reason_is_kept(tmp_path, monkeypatch):
    def gated(*arguments, **options):
        raise OSError("401 Client Error.\n\nCannot access gated repo.\nPlease log in.") from OSError("proxy")

    b.serve_as_hub(tmp_path, monkeypatch)
    monkeypatch.setattr(sys.modules["huggingface_hub"], "hf_hub_download", gated)
    with pytest.raises(
        ValueError, match=r"401 Client Error\. Cannot access gated repo\. Please log in.*proxy"
    ):
        nvfp4.open_checkpoint("owner/model")
