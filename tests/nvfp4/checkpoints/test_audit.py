"""Each fault is planted once. The audit must name it and nothing else, and the reader must refuse it."""

import json

import numpy as np
import pytest

import nvfp4
from nvfp4.cli import main
from tests.nvfp4.checkpoints import builders as b
from tests.nvfp4.checkpoints.builders import MLP, audit, save

UP = f"{MLP}.experts.1.up_proj"
GLOBALS = {"modelopt": ("weight_scale_2", "input_scale"), "ct": ("weight_global_scale", "input_global_scale")}


def places(findings):
    return [(finding["kind"], finding["layer"], finding["expert"]) for finding in findings]


def expect_one(folder, capsys, kind, refused=True, layer=UP):
    report = audit(folder, capsys)
    assert places(report["errors"]) == [(kind, layer, 1)]
    if refused:
        with pytest.raises(ValueError, match=f"{layer}, expert 1: "):
            nvfp4.open_checkpoint(folder).block(MLP)
    return report["errors"][0]


@pytest.mark.parametrize("style", b.STYLES)
def test_a_sound_checkpoint(tmp_path, rng, capsys, style):
    report = audit(save(tmp_path, b.experts(rng, style, calibrated=True)[0], shards=2), capsys)
    assert report["ok"] and report["layers"] == {"float": 1, style if "4" in style else "nvfp4": 9}
    assert set(report) == {"path", "ok", "layers", "errors", "notes"}
    split = [("split_globals", f"{MLP}.experts.{e}.gate_proj", e) for e in range(3)]
    assert places(report["notes"]) == (split if style in GLOBALS else [])


@pytest.mark.parametrize("style", GLOBALS)
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize(
    ("value", "kind"),
    [(np.nan, "nan"), (0, "zero"), (-1, "negative"), (np.inf, "infinite"), (None, "missing")],
)
def test_an_uncalibrated_expert(tmp_path, rng, capsys, style, which, value, kind):
    tensors, name = b.experts(rng, style, calibrated=True)[0], f"{UP}.{GLOBALS[style][which]}"
    if value is None:
        del tensors[name]
    else:
        tensors[name][...] = value
    assert GLOBALS[style][which] in expect_one(save(tmp_path, tensors), capsys, kind)["message"]


@pytest.mark.parametrize(
    ("style", "value", "kind", "refused"),
    [
        ("modelopt", 0x7F, "nan", True),
        ("ct", 0xFF, "nan", True),
        ("ct", 0xB8, "negative", True),
        ("modelopt", 0, "zero", False),
        ("mxfp4", 0xFF, "nan", True),
        ("nf4", np.nan, "nan", True),
        ("nf4", np.inf, "infinite", True),
        ("nf4", 0, "zero", False),
        ("nf4", -1, "negative", False),
    ],
)
def test_a_bad_block_scale(tmp_path, rng, capsys, style, value, kind, refused):
    tensors = b.experts(rng, style)[0]
    if style == "nf4":
        tensors[f"{UP}.weight.absmax"][5] = value
    else:
        tensors[f"{UP}.weight_scale"].view(np.uint8)[5, 0] = value
    assert "at [5, 0]" in expect_one(save(tmp_path, tensors), capsys, kind, refused)["message"]


@pytest.mark.parametrize("options", [{"recipe": "vllm"}, {"format": "nf4"}, {"format": "mxfp4"}])
def test_a_zero_scale_over_zeros_is_no_fault(tmp_path, rng, capsys, options):
    weight = b.floats(rng, 4, 64)
    weight[1] = 0
    q = nvfp4.quantize(weight, **options)
    assert not q.scales[1].any() and audit(save(tmp_path, b.stored(UP, q)), capsys)["ok"]


@pytest.mark.parametrize("style", b.STYLES)
def test_any_tensor_missing_or_cut_short(tmp_path, rng, capsys, style):
    tensors = b.experts(rng, style, 2)[0]
    for name in (name for name in tensors if name.startswith(UP)):
        rest = {other: tensor for other, tensor in tensors.items() if other != name}
        report = audit(save(tmp_path, rest), capsys)
        assert set(places(report["errors"])) == {("missing", UP, 1)}
        if name.endswith(("weight", "packed", "scale", "absmax")) and tensors[name].size > 1:
            expect_one(save(tmp_path, rest | {name: tensors[name][:-1]}), capsys, "shape")


def test_layers_that_do_not_fit_together(tmp_path, rng, capsys):
    tensors = b.experts(rng, "ct")[0]
    expect_one(save(tmp_path, tensors | b.stored(UP, b.quantized(rng, "ct", 112, 64))), capsys, "shape")
    expect_one(save(tmp_path, {n: t for n, t in tensors.items() if UP not in n}), capsys, "missing")
    biases = {f"{MLP}.experts.{e}.up_proj.bias": b.floats(rng, b.INNER - (e == 1)) for e in range(3)}
    expect_one(save(tmp_path, tensors | biases), capsys, "shape")
    del biases[f"{UP}.bias"]
    expect_one(save(tmp_path, tensors | biases), capsys, "missing")

    report = audit(save(tmp_path, tensors, {"num_experts": 4}), capsys)
    assert places(report["errors"]) == [("missing", f"{MLP}.experts.3.{name}", 3) for name in b.SHAPES]

    down = f"{MLP}.down_proj"
    save(tmp_path, b.dense(rng, "ct")[0] | b.stored(down, b.quantized(rng, "ct", 64, 112)), {})
    assert places(audit(tmp_path, capsys)["errors"]) == [("shape", down, None)]
    with pytest.raises(ValueError, match=r"down_proj: it has shape \[64, 112\].* needs \[64, 128\]"):
        nvfp4.open_checkpoint(tmp_path).block(MLP)


def test_every_fault_of_a_stack_is_listed_with_its_expert(tmp_path, rng, capsys):
    q, name = b.quantized(rng, "modelopt", 4, 32, 64), f"{MLP}.experts.down_proj"
    q.scales[0, 3, 1], q.scales[2, 0, 0], q.scales[2, 1, 1] = 0x7F, 0x7F, 0
    bias = b.floats(rng, 4, 32)
    bias[1, 7] = np.inf
    tensors = {
        name: q.codes.swapaxes(1, 2),
        f"{name}_weight_scale": q.scales.swapaxes(1, 2).view("float8_e4m3fn"),
        f"{name}_weight_scale_2": np.float32([1, 1, 1, -1]),
        f"{name}_bias": bias,
    }
    wanted = [("nan", 0), ("nan", 2), ("zero", 2), ("infinite", 1), ("negative", 3)]
    assert places(audit(save(tmp_path, tensors), capsys)["errors"]) == [(k, name, e) for k, e in wanted]


def test_a_config_that_promises_input_scales(tmp_path, rng, capsys):
    for algorithm, count in (("NVFP4", 3), ("W4A16_NVFP4", 0)):
        config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm}}
        errors = audit(save(tmp_path, b.dense(rng, "modelopt")[0], config), capsys)["errors"]
        assert [error["message"].split(";")[0] for error in errors] == ["input_scale is missing"] * count


def test_a_truncated_file_names_the_layers_lost_and_the_rest_is_still_read(tmp_path, rng, capsys):
    tensors = b.experts(rng, "mxfp4")[0]
    tensors[f"{MLP}.gate.weight"][0, 0] = np.nan
    file = save(tmp_path, tensors) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    report = audit(tmp_path, capsys)
    lost = ("truncated", f"{MLP}.experts.2.up_proj", 2)
    assert places(report["errors"]) == [("truncated", None, None), lost, ("nan", f"{MLP}.gate", None)]
    assert report["errors"][0]["file"] == str(file) and report["layers"]["mxfp4"] == 8


def test_an_index_that_disagrees_with_its_shards(tmp_path, rng, capsys):
    save(tmp_path, {f"{name}.weight": b.floats(rng, 2) for name in "ab"}, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    (tmp_path / shards["b.weight"]).unlink()
    index.write_text(json.dumps({"weight_map": shards | {"sinks": shards["a.weight"]}}))
    errors = audit(tmp_path, capsys)["errors"]
    assert places(errors) == [("missing", None, None), ("missing", "b", None), ("missing", None, None)]
    assert "sinks is missing" in errors[2]["message"]


def test_no_checkpoint_is_status_2(tmp_path, capsys):
    assert main(["audit", str(tmp_path), "--json"]) == 2
    assert "has no safetensors" in capsys.readouterr().err
