"""Tiny checkpoints, spelled out here and written by the safetensors library, so that they share nothing
with the reader."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import nvfp4
from nvfp4.cli import main
from nvfp4.reference.formats import NF4_VALUES

MLP = "model.layers.0.mlp"
HIDDEN, INNER = 64, 128
SHAPES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
STATE = "weight.quant_state.bitsandbytes__nf4"
STYLES = ["modelopt", "ct", "mxfp4", "nf4"]
_OPTIONS = {"ct": {"recipe": "compressed_tensors"}, "mxfp4": {"format": "mxfp4"}, "nf4": {"format": "nf4"}}


def floats(rng, *shape):
    return (rng.standard_normal(shape) * rng.uniform(0.05, 0.2)).astype("bfloat16")


def quantized(rng, style, *shape):
    return nvfp4.quantize(floats(rng, *shape), **_OPTIONS.get(style, {}))


def nf4_state(shape, **changes):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape} | changes
    return np.frombuffer(json.dumps(state).encode(), np.uint8)


def stored(name, q, input_scale=None):
    """A layer's tensors, in the convention that goes with its format and kind."""
    if q.format == "nf4":
        parts = {
            "weight": q.codes.reshape(-1, 1),
            "weight.absmax": q.scales.reshape(-1),
            "weight.quant_map": NF4_VALUES,
            STATE: nf4_state(q.shape),
        }
    elif q.format == "mxfp4":
        parts = {"weight_packed": q.codes, "weight_scale": q.scales}
    else:
        parts = {"weight_scale": q.scales.view("float8_e4m3fn")}
        if q.global_kind == "multiply":
            parts |= {"weight": q.codes, "weight_scale_2": np.array(q.global_scale)}
            parts |= {"input_scale": np.array(input_scale, np.float32)} if input_scale else {}
        else:
            parts |= {"weight_packed": q.codes, "weight_global_scale": np.array([q.global_scale])}
            parts |= {"input_global_scale": np.float32([input_scale])} if input_scale else {}
    return {f"{name}.{suffix}": tensor.copy() for suffix, tensor in parts.items()}


def dense(rng, style, prefix=MLP, input_scales=(None, None, None), names=tuple(SHAPES)):
    """The tensors of a block, and its three weights."""
    weights, tensors = [quantized(rng, style, *shape) for shape in SHAPES.values()], {}
    for name, q, scale in zip(names, weights, input_scales, strict=True):
        tensors |= stored(f"{prefix}.{name}", q, scale)
    return tensors, weights


def experts(rng, style, count=3, calibrated=False, **options):
    """The tensors of routed experts, and their three stacks. Expert e has input scales of e + 1 and e + 2."""
    tensors, weights = {f"{MLP}.gate.weight": floats(rng, count, HIDDEN)}, []
    for e in range(count):
        scales = (e + 1, e + 1, e + 2) if calibrated else (None,) * 3
        own, triple = dense(rng, style, f"{MLP}.experts.{e}", scales, **options)
        tensors |= own
        weights.append(triple)
    return tensors, [nvfp4.stack(part) for part in zip(*weights, strict=True)]


def save(folder, tensors, config=None, shards=1):
    """Neighbouring tensors go to different shards, so that every layer spans several."""
    folder.mkdir(exist_ok=True)
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {n: files[i % shards] if shards > 1 else "model.safetensors" for i, n in enumerate(tensors)}
    for file in set(places.values()):
        save_file({n: t.copy() for n, t in tensors.items() if places[n] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def opened(folder, tensors, config=None, shards=1):
    return nvfp4.open_checkpoint(save(folder, tensors, config, shards))


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def quantized_layers(folder):
    return {name for name, w in nvfp4.open_checkpoint(folder).items() if isinstance(w, nvfp4.QuantizedTensor)}


def fp8(rng, name, shape, tile, suffix=".weight_scale", dtype="float32", weight=".weight"):
    """An FP8 layer with a scale for each tile of its last two axes, and the values that it stands for."""
    codes = (rng.standard_normal(shape) * 50).astype("float8_e4m3fn")
    grid = (*shape[:-2], -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1]))
    if dtype in ("uint8", "float8_e8m0fnu"):
        exponents = rng.integers(115, 125, grid, np.uint8)
        scales, steps = exponents.view(dtype), np.ldexp(1.0, exponents.astype(int) - 127)
    else:
        scales = steps = rng.uniform(0.001, 0.01, grid).astype(dtype)
    rows, columns = np.indices(shape[-2:])
    values = codes.astype(float) * steps.astype(float)[..., rows // tile[0], columns // tile[1]]
    return {name + weight: codes, name + suffix: scales}, values.astype(np.float32)


def audit(path, capsys):
    """The JSON report, once the exit status and the text are seen to agree with it."""
    capsys.readouterr()
    status = main(["audit", str(path), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == main(["audit", str(path)]) == bool(report["errors"]) == (not report["ok"])
    text = capsys.readouterr().out.splitlines()
    for line, finding in zip(text[:-1], report["errors"] + report["notes"], strict=True):
        assert finding["message"] in line and (finding["layer"] or "") in line
        assert finding["expert"] is None or f"expert {finding['expert']}:" in line
    return report


def serve_as_hub(folder, monkeypatch):
    """Stands in for the hub's client. Returns the list to which each download is added."""
    hub, fetched = pytest.importorskip("huggingface_hub"), []
    from huggingface_hub.errors import EntryNotFoundError

    def download(model, name, revision):
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        fetched.append(name)
        return folder / name

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda model, revision: [p.name for p in folder.iterdir()])
    return fetched
