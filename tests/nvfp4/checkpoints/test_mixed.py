"""Checkpoints whose layers differ in format. Each layer is read, or refused, by itself."""

import json

import numpy as np
import pytest

import nvfp4
from tests.nvfp4.checkpoints import builders as b
from tests.nvfp4.checkpoints.builders import MLP, audit, opened
from tests.support import assert_bits, assert_same_tensor

Q, GATE = "model.layers.0.self_attn.q_proj", f"{MLP}.gate_proj"
N, K = 200, 320  # Neither is a whole number of 128 x 128 tiles.
STATIC = {"strategy": "tensor_group", "dynamic": "local"}


def modelopt(algorithms, **more):
    listed = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    return {"quantization_config": settings | more}


def compressed(*groups):
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    return {"quantization_config": settings | {"config_groups": dict(enumerate(groups))}}


def fp8_config(**more):
    return {"quantization_config": {"quant_method": "fp8", **more}}


NVFP4_GROUP = {"format": "nvfp4-pack-quantized", "input_activations": STATIC}
TILED_GROUP = {"format": "float-quantized", "weights": {"block_structure": [64, 96]}}


@pytest.mark.parametrize(
    ("tile", "suffix", "dtype", "stored_shape", "config", "format"),
    [
        ((N, K), ".weight_scale", "float32", (), modelopt({Q: "FP8", MLP: "NVFP4"}), "fp8"),
        ((1, K), ".weight_scale", "float32", (N,), modelopt({Q: "FP8_PER_CHANNEL_PER_TOKEN"}), "fp8"),
        ((128, 128), ".weight_scale", "float32", (2, 1, 3, 1), modelopt({Q: "FP8_PB_WO"}), "fp8"),
        ((1, 32), ".weight_scale", "uint8", None, modelopt({Q: "MXFP8"}), "mxfp8"),
        ((1, K), ".weight_scale", "bfloat16", None, compressed(NVFP4_GROUP, {}), "fp8"),
        ((64, 96), ".weight_scale", "float16", None, compressed(NVFP4_GROUP, TILED_GROUP), "fp8"),
        ((128, 128), ".weight_scale_inv", "float32", None, None, "fp8"),
        ((64, 64), ".weight_scale_inv", "float32", None, fp8_config(weight_block_size=[64, 64]), "fp8"),
        ((1, 32), ".weight_scale_inv", "uint8", None, fp8_config(), "mxfp8"),
        ((128, 128), ".scale", "float8_e8m0fnu", None, fp8_config(), "fp8"),
        ((N, K), ".qscale_weight", "bfloat16", (1,), None, "fp8"),
        ((N, K), ".scale_weight", "float32", (), None, "fp8"),
    ],
)
def test_eight_bit_layers_are_decoded(
    tmp_path, rng, capsys, tile, suffix, dtype, stored_shape, config, format
):
    tensors, weights = b.dense(rng, "modelopt", input_scales=(1, 1, 2))
    own, values = b.fp8(rng, Q, (N, K), tile, suffix, dtype)
    if stored_shape is not None:
        own[Q + suffix] = own[Q + suffix].reshape(stored_shape)
    ckpt = opened(tmp_path, tensors | own | {f"{Q}.input_scale": np.array(0.5, np.float32)}, config, 2)
    assert_bits(ckpt[Q], values)
    assert ckpt.input_scale(Q) is None and len(ckpt) == 4
    assert_same_tensor(ckpt.block(MLP).down, weights[2])
    report = audit(tmp_path, capsys)
    assert report["ok"] and report["layers"] == {format: 1, "nvfp4": 3}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("suffix", "tile"), [("_scale_inv", (128, 128)), ("_weight_scale", (1024, 1024))])
def test_stacks_of_fp8_experts(tmp_path, rng, transposed, suffix, tile):
    tensors, wanted = {}, {}
    for name, (n, k) in {"experts.gate_up_proj": (288, 160), "experts.down_proj": (160, 144)}.items():
        own, values = b.fp8(rng, name, (2, k, n) if transposed else (2, n, k), tile, suffix, weight="")
        tensors, wanted[name] = tensors | own, values.swapaxes(1, 2) if transposed else values
    ckpt = opened(tmp_path, tensors)
    for name, values in wanted.items():
        assert_bits(ckpt[name], values)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda scales: scales * np.nan, "nan"),
        (lambda scales: scales * np.inf, "infinite"),
        (lambda scales: -scales, "negative"),
        (lambda scales: scales * 0, "zero"),
        (lambda scales: scales[:, :2], "shape"),
        (lambda scales: scales.T, "shape"),
        (lambda scales: None, "missing"),
    ],
)
def test_bad_fp8_scales(tmp_path, rng, capsys, change, kind):
    tensors = b.fp8(rng, Q, (N, K), (128, 128))[0]
    if (scales := change(tensors.pop(f"{Q}.weight_scale"))) is not None:
        tensors[f"{Q}.weight_scale"] = scales
    with pytest.raises(ValueError, match=f"{Q}: "):
        opened(tmp_path, tensors, fp8_config())[Q]
    assert [(error["kind"], error["layer"]) for error in audit(tmp_path, capsys)["errors"]] == [(kind, Q)]


@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".scale", "int8"), (".weight_scale_inv", "int8"), (".weight_scale", "uint8")]
)
def test_mxfp4_under_the_names_of_fp8(tmp_path, rng, capsys, suffix, dtype):
    tensors, stacks = b.experts(rng, "mxfp4", names=("w1", "w3", "w2"))
    renamed = {"router.scale": b.floats(rng, 3), f"{MLP}.gate.scale": b.floats(rng, 3)}
    for name, tensor in tensors.items():
        if name.endswith("_packed"):
            renamed[name.removesuffix("_packed")] = tensor.view(dtype)
        else:
            scales = name.endswith("_scale")
            renamed[name.replace(".weight_scale", suffix)] = (
                tensor.view("float8_e8m0fnu") if scales else tensor
            )
    ckpt = opened(tmp_path, renamed, fp8_config() | {"model_type": "deepseek_v4"})
    assert_same_tensor(ckpt.block(MLP).up, stacks[1])
    assert_bits(ckpt[f"{MLP}.gate"], tensors[f"{MLP}.gate.weight"])
    assert audit(tmp_path, capsys)["layers"] == {"float": 1, "mxfp4": 9} and "router" not in ckpt


@pytest.mark.parametrize("style", ["modelopt", "ct", "mxfp4"])
def test_the_f4_dtype(tmp_path, rng, capsys, style):
    q = b.quantized(rng, style, 3, 64)
    file = b.save(tmp_path, b.stored(Q, q)) / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    name = next(name for name in header if name.endswith(("weight", "packed")))
    header[name] |= {"dtype": "F4", "shape": [3, 64]}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    assert_same_tensor(nvfp4.open_checkpoint(file)[Q], q)
    assert_bits(nvfp4.open_checkpoint(file).tensors[name], q.codes)
    assert audit(file, capsys)["ok"]


CODES, SCALES = np.ones((4, 32), np.uint8), np.ones((4, 4), "float8_e4m3fn")
LOOK_ALIKE = {"weight": CODES, "weight_scale": SCALES, "weight_scale_2": np.ones((), np.float32)}


@pytest.mark.parametrize(
    ("parts", "config", "named"),
    [
        (LOOK_ALIKE, modelopt({Q: "W4A8_NVFP4_FP8", MLP: "NVFP4"}), "W4A8_NVFP4_FP8"),
        (LOOK_ALIKE, modelopt({"model.layers.0.self_attn": "NVFP4_AWQ"}), "NVFP4_AWQ"),
        (LOOK_ALIKE | {"pre_quant_scale": np.ones(64, np.float32)}, None, "NVFP4_AWQ"),
        ({"weight": CODES.view(np.int8), "weight_scale": np.ones((4, 1), np.float32)}, None, "INT8"),
        ({"weight": CODES.view(np.uint32), "scales": CODES}, None, "MLX"),
        ({"qweight": CODES.view(np.int32), "scales": CODES}, None, "GPTQ"),
        ({"_weight_qdata": CODES, "_weight_scale": SCALES}, None, "torchao"),
        ({"weight": SCALES}, None, "scales are missing"),
        (
            {"weight_packed": CODES.view(np.int32), "weight_shape": np.array([4, 64])},
            compressed(NVFP4_GROUP, {"format": "pack-quantized"}),
            "pack-quantized",
        ),
    ],
)
def test_a_foreign_layer_is_refused_alone(tmp_path, rng, capsys, parts, config, named):
    tensors, weights = b.dense(rng, "modelopt", input_scales=(1, 1, 2))
    ckpt = opened(tmp_path, tensors | {f"{Q}.{suffix}": part for suffix, part in parts.items()}, config)
    assert_same_tensor(ckpt.block(MLP).gate, weights[0])
    assert Q in list(ckpt)
    with pytest.raises(ValueError, match=f"{Q}: .*{named}"):
        ckpt[Q]
    errors = audit(tmp_path, capsys)["errors"]
    assert [(error["kind"], error["layer"]) for error in errors] == [("unsupported", Q)]


def test_a_block_that_is_partly_fp8(tmp_path, rng, capsys):
    tensors = {n: t for n, t in b.dense(rng, "ct", input_scales=(1, 1, 2))[0].items() if "down" not in n}
    ckpt = opened(tmp_path, tensors | b.fp8(rng, f"{MLP}.down_proj", (64, 128), (1, 128))[0])
    with pytest.raises(ValueError, match="down_proj: the layer is FP8, not 4-bit"):
        ckpt.block(MLP)
    assert audit(tmp_path, capsys)["ok"]


@pytest.mark.parametrize(
    ("config", "scales", "missing"),
    [
        (modelopt({MLP: "NVFP4"}), (None,) * 3, 3),
        (modelopt({MLP: "W4A16_NVFP4", Q: "FP8"}), (None,) * 3, 0),
        (modelopt({GATE: "NVFP4", f"{MLP}.down_proj": "W4A16_NVFP4"}), (1, 1, None), 0),
        (modelopt({}, quant_algo="NVFP4", activation_scheme="dynamic"), (None,) * 3, 0),
        (modelopt({}, quant_algo="NVFP4", config_groups={"a": {"input_activations": None}}), (None,) * 3, 0),
        (
            modelopt({}, quant_algo="NVFP4", config_groups={"a": {"input_activations": STATIC}}),
            (None,) * 3,
            3,
        ),
        (compressed(NVFP4_GROUP, TILED_GROUP), (None,) * 3, 3),
        (compressed(NVFP4_GROUP, NVFP4_GROUP | {"input_activations": None}), (1, 1, None), 0),
    ],
)
def test_input_scales_are_required_only_where_promised(tmp_path, rng, capsys, config, scales, missing):
    ckpt = opened(tmp_path, b.dense(rng, "modelopt", input_scales=scales)[0], config)
    assert ckpt.block(MLP).x_global_scale is None
    assert [error["kind"] for error in audit(tmp_path, capsys)["errors"]] == ["missing"] * missing
