"""Files and configs: those that read the same as the original, and those that are refused."""

import json
import sys

import numpy as np
import pytest

import nvfp4
from nvfp4.cli import main
from tests.nvfp4.checkpoints import builders as b
from tests.nvfp4.checkpoints.builders import MLP, STATE, opened
from tests.support import assert_same_tensor

GATE, INDEX = f"{MLP}.gate_proj", "model.safetensors.index.json"


def ct(**changes):
    return {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"} | changes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_configs_as_editors_save_them(tmp_path, rng, encoding):
    tensors, weights = b.dense(rng, "ct")
    config = {"swiglu_limit": 3, "name": "modèle", "quantization_config": ct()}
    b.save(tmp_path, tensors, config, 2)
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True, ensure_ascii=False)
        path.write_text(text + "\n\n", encoding, newline="\r\n")
    ckpt = nvfp4.open_checkpoint(tmp_path)
    assert ckpt.config == config and ckpt.block(MLP).limit == 3
    assert_same_tensor(ckpt[GATE], weights[0])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(
            ({"quant_method": "modelopt", "quant_algo": name}, name)
            for name in ("NVFP4_AWQ", "NVFP4_SVD", "W4A8_NVFP4_FP8", "W4A16_AWQ", "INT8")
        ),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (ct(format="pack-quantized"), "format pack-quantized"),
        (ct(format="mixed-precision", config_groups={"a": {"format": "int-quantized"}}), "int-quantized"),
        (ct(format="naive-quantized", config_groups={"a": {"weights": {"type": "int"}}}), "type 'int'"),
        (ct(config_groups={"a": {"weights": {"symmetric": False}}}), "symmetric False"),
        (ct(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (ct(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "bitsandbytes fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes int8"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "quark"}, "quark"),
        ({"quant_method": "auto-round"}, "auto-round"),
        ({"bits": 4, "mode": "nvfp4"}, "MLX's nvfp4"),
    ],
)
def test_look_alike_configs_are_refused_by_name(tmp_path, rng, settings, named):
    tensors = b.dense(rng, "modelopt")[0]
    for config in ({"quantization_config": settings}, {"text_config": {"quantization_config": settings}}):
        with pytest.raises(ValueError, match=f"config.json: .*{named}.* not supported"):
            opened(tmp_path, tensors, config)


def test_modelopt_s_own_file_is_heeded_even_beside_one_file(tmp_path, rng):
    tensors, weights = b.dense(rng, "modelopt")
    file = b.save(tmp_path, tensors) / "model.safetensors"
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_same_tensor(nvfp4.open_checkpoint(file)[GATE], weights[0])
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    with pytest.raises(ValueError, match="NVFP4_AWQ"):
        nvfp4.open_checkpoint(file)


@pytest.mark.parametrize(
    ("style", "suffix", "tensor", "named"),
    [
        ("modelopt", "pre_quant_scale", np.ones(64, np.float32), "NVFP4_AWQ"),
        ("modelopt", "weight", np.ones((128, 64), "float8_e4m3fn"), "FP8"),
        ("modelopt", "weight_scale", np.ones((128, 4), np.float32), "weight_scale as F32"),
        ("ct", "weight_zero_point", np.ones(1, np.uint8), "asymmetric"),
        ("ct", "weight_packed", np.ones((128, 8), np.int32), "weight_packed as I32"),
        ("nf4", "weight.quant_state.bitsandbytes__fp4", np.ones(1, np.uint8), "bitsandbytes fp4"),
        ("nf4", STATE, b.nf4_state([128, 64], blocksize=128), "blocksize 128"),
        ("nf4", "weight.quant_map", np.linspace(-1, 1, 16, dtype=np.float32), "not NF4's codebook"),
    ],
)
def test_look_alike_tensors_are_refused_by_name(tmp_path, rng, style, suffix, tensor, named):
    with pytest.raises(ValueError, match=f"{named}.* not supported"):
        opened(tmp_path, b.dense(rng, style)[0] | {f"{GATE}.{suffix}": tensor})[GATE]


def with_header(text, data=b""):
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [stop - start], "data_offsets": [start, stop]}


BAD_FILES = {
    "empty": (b"", "truncated"),
    "oversized": ((1 << 62).to_bytes(8, "little") + b"{}", "over the limit"),
    "cut header": (with_header({"a": entry(0, 4)})[:20], "truncated"),
    "cut data": (with_header({"a": entry(0, 4)}, b"12"), "truncated"),
    "not JSON": (with_header(b"{oops"), "damaged"),
    "deep": (with_header(b"[" * 100_000), "damaged"),
    "a list": (with_header([1]), "damaged"),
    "huge shape": (with_header({"a": entry(0, 4, [1 << 40, 1 << 40])}, b"1234"), "damaged"),
    "before the data": (with_header({"a": entry(-4, 0)}), "damaged"),
    "overlap": (with_header({"a": entry(0, 4), "b": entry(2, 4)}, b"1234"), "damaged"),
    "dtype": (with_header({"a": entry(0, 4, dtype="Q4")}, b"1234"), "damaged"),
    "LFS": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_damaged_files(tmp_path, capsys, case):
    data, reason = BAD_FILES[case]
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(ValueError, match=f"model.safetensors: .*{reason}"):
        nvfp4.open_checkpoint(tmp_path)
    assert reason in b.audit(tmp_path, capsys)["errors"][0]["message"]


@pytest.mark.parametrize("name", ["../out/model.safetensors", "a/../../out/model.safetensors", "..\\x", None])
def test_an_index_cannot_point_outside_the_folder(tmp_path, rng, name):
    tensors = b.dense(rng, "ct")[0]
    outside = b.save(tmp_path / "out", tensors) / "model.safetensors"
    (tmp_path / "in/a").mkdir(parents=True)
    (tmp_path / "in" / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, name or str(outside))})
    )
    with pytest.raises(ValueError, match="points outside the folder"):
        nvfp4.open_checkpoint(tmp_path / "in")


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        (INDEX, '{"weight_map": []}', "no weight_map"),
        (INDEX, '{"weight_map": {"a": "pytorch_model.bin"}}', "not a safetensors file"),
        ("config.json", '{"a": 1,}', "not valid JSON"),
        ("config.json", "[]", "not an object"),
        ("config.json", '{"quantization_config": "nvfp4"}', "not an object"),
    ],
)
def test_damaged_json(tmp_path, rng, name, text, reason):
    (b.save(tmp_path, b.dense(rng, "ct")[0], shards=2) / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{reason}"):
        nvfp4.open_checkpoint(tmp_path)


def test_links_are_followed_as_in_the_hub_s_cache(tmp_path, rng):
    tensors, weights = b.dense(rng, "ct")
    (tmp_path / "snapshot").mkdir()
    for path in b.save(tmp_path / "blobs", tensors, shards=2).iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    assert_same_tensor(nvfp4.open_checkpoint(tmp_path / "snapshot")[GATE], weights[0])


def test_shards_that_are_absent_or_doubled(tmp_path, rng):
    b.save(tmp_path, {"a.weight": b.floats(rng, 2), "b.weight": b.floats(rng, 3)}, shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    ckpt = nvfp4.open_checkpoint(tmp_path)
    assert ckpt["a"].shape == (2,)
    with pytest.raises(ValueError, match=r"00002\.safetensors: b: the file is missing"):
        ckpt["b"]
    (tmp_path / INDEX).unlink()
    with pytest.raises(ValueError, match="1 of 2 shards"):
        nvfp4.open_checkpoint(tmp_path)
    (tmp_path / "model-00001-of-00002.safetensors").rename(tmp_path / "copy.safetensors")
    (b.save(tmp_path, {"a.weight": b.floats(rng, 2)}) / "model.safetensors").rename(
        tmp_path / "a.safetensors"
    )
    with pytest.raises(ValueError, match=r"a\.weight is in both"):
        nvfp4.open_checkpoint(tmp_path)


def test_a_file_that_shrinks_after_opening(tmp_path, rng):
    ckpt, file = opened(tmp_path, {"a.weight": b.floats(rng, 64)}), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(ValueError, match=r"truncated within a\.weight"):
        ckpt["a"]


def test_paths_that_are_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x04.")
    for path, reason in [
        (tmp_path, "pickles are never opened"),
        (tmp_path / "pytorch_model.bin", "is a pickle"),
        (tmp_path / "absent", "neither a folder"),
        ("absent.safetensors", "neither a folder"),
        ("", "neither a folder"),
    ]:
        with pytest.raises(ValueError, match=reason):
            nvfp4.open_checkpoint(path)
    with pytest.raises(ValueError, match="revision is for the hub"):
        nvfp4.open_checkpoint(tmp_path, revision="main")
    with pytest.raises(TypeError, match="path is a NoneType"):
        nvfp4.open_checkpoint(None)


def test_a_cached_model_opens_offline(tmp_path, rng, monkeypatch, capsys):
    hub = pytest.importorskip("huggingface_hub")
    from huggingface_hub.errors import LocalEntryNotFoundError

    def cached(model, name="listing", revision=None):
        if not (tmp_path / name).exists():
            raise LocalEntryNotFoundError("offline")
        return tmp_path / name

    monkeypatch.setattr(hub, "hf_hub_download", cached)
    monkeypatch.setattr(hub, "list_repo_files", cached)
    with pytest.raises(ValueError, match="could not be downloaded: offline"):
        nvfp4.open_checkpoint("owner/model")
    b.save(tmp_path, {"o_proj.weight": b.floats(rng, 2, 16)}, {})
    assert nvfp4.open_checkpoint("owner/model")["o_proj"].shape == (2, 16)
    assert main(["convert", "owner/model", str(tmp_path / "out")]) == 2  # it might lack the tokenizer
    assert f"name the folder {tmp_path}" in capsys.readouterr().err


def test_the_hub_gives_only_the_shards_read_and_all_from_one_commit(tmp_path, rng, monkeypatch):
    (tmp_path / "snapshots").mkdir()
    tensors = {"a.weight": b.floats(rng, 2), "b.weight": b.floats(rng, 3)}
    fetched = b.serve_as_hub(b.save(tmp_path / "snapshots/abc", tensors, {}, 2), monkeypatch)
    hub, revisions = sys.modules["huggingface_hub"], []
    download = hub.hf_hub_download
    monkeypatch.setattr(
        hub,
        "hf_hub_download",
        lambda *args, revision: revisions.append(revision) or download(*args, revision),
    )
    ckpt = nvfp4.open_checkpoint("owner/model", revision="v2")
    assert list(ckpt) == ["a", "b"] and fetched == ["config.json", INDEX]
    assert ckpt["b"].shape == (3,) and fetched[2:] == ["model-00002-of-00002.safetensors"]
    assert revisions == ["v2"] + ["abc"] * 4
