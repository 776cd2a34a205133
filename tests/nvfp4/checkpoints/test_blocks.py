import numpy as np
import pytest

import nvfp4
from nvfp4 import reference
from tests.nvfp4.checkpoints import builders as b
from tests.nvfp4.checkpoints.builders import HIDDEN, INNER, MLP, opened
from tests.support import assert_bits, assert_same_tensor, random_x

GPT_OSS = {"limit": 7.0, "alpha": 1.702, "beta": 1.0}


def run(ckpt, x, *routing, name=MLP, **options):
    p = ckpt.pack(name, backend="reference", **options)
    return (nvfp4.moe if routing else nvfp4.mlp)(x, p.w_gate_up, p.w_down, *routing, **p.options)


def routing(rng, count):
    return rng.integers(0, count, (5, 2)), rng.random((5, 2), np.float32)


@pytest.mark.parametrize("style", b.STYLES)
def test_a_dense_block_with_biases(tmp_path, rng, style):
    tensors, weights = b.dense(rng, style)
    up_bias, down_bias, x = b.floats(rng, INNER), b.floats(rng, HIDDEN), random_x(rng, 5, HIDDEN)
    tensors |= {f"{MLP}.up_proj.bias": up_bias, f"{MLP}.down_proj.bias": down_bias}
    wanted = reference.mlp(x, *weights, bias=(None, up_bias), down_bias=down_bias)
    assert_bits(run(opened(tmp_path, tensors), x), wanted)


@pytest.mark.parametrize("style", b.STYLES)
def test_a_fused_weight_has_the_gate_first(tmp_path, rng, style):
    fused, down = b.quantized(rng, style, 2 * INNER, HIDDEN), b.quantized(rng, style, HIDDEN, INNER)
    bias = b.floats(rng, 2 * INNER)
    tensors = b.stored(f"{MLP}.gate_up_proj", fused) | b.stored(f"{MLP}.down_proj", down)
    ckpt = opened(tmp_path, tensors | {f"{MLP}.gate_up_proj.bias": bias})
    block, halves = ckpt.block(MLP), np.split(nvfp4.dequantize(fused), 2)
    for which, name in enumerate(("gate", "up")):
        assert_bits(nvfp4.dequantize(getattr(block, name)), halves[which])
        assert_same_tensor(ckpt[f"{MLP}.{name}_proj"], getattr(block, name))
        assert_bits(block.bias[which], np.split(bias, 2)[which])
        assert_bits(ckpt.bias(f"{MLP}.{name}_proj"), block.bias[which])


@pytest.mark.parametrize("names", [tuple(b.SHAPES), ("w1", "w3", "w2")])
@pytest.mark.parametrize(
    ("style", "kind", "recipe"),
    [("modelopt", "multiply", "modelopt"), ("ct", "divide", "compressed_tensors")],
)
def test_experts_use_their_calibration_only_when_asked(tmp_path, rng, style, kind, recipe, names):
    tensors, stacks = b.experts(rng, style, calibrated=True, names=names)
    shared, shared_weights = b.dense(rng, style, f"{MLP}.shared_expert")
    ckpt, x, route = opened(tmp_path, tensors | shared), random_x(rng, 5, HIDDEN), routing(rng, 3)
    assert ckpt.blocks == [MLP, f"{MLP}.shared_expert"]
    assert_bits(run(ckpt, x, *route), reference.moe(x, *stacks, *route))
    scales = {"x_global_scale": [1, 2, 3], "hidden_global_scale": [2, 3, 4], "global_kind": kind}
    wanted = reference.moe(x, *stacks, *route, activation_format="nvfp4", recipe=recipe, **scales)
    assert_bits(run(ckpt, x, *route, activation_format="nvfp4"), wanted)
    assert ckpt.pack(MLP, activation_format="nvfp4", backend="reference").options["recipe"] == recipe
    found = reference.mlp(x, *shared_weights, activation_format="nvfp4")
    assert_bits(run(ckpt, x, name=f"{MLP}.shared_expert", activation_format="nvfp4"), found)
    assert_same_tensor(ckpt.block(f"{MLP}.experts.1").up, stacks[1][1])


@pytest.mark.parametrize(("style", "wider"), [("modelopt", 3), ("ct", 2)])
def test_x_gets_the_wider_of_two_input_scales(tmp_path, rng, style, wider):
    for scales in ((2, 3, 5), (3, 2, 5)):
        block = opened(tmp_path, b.dense(rng, style, input_scales=scales)[0]).block(MLP)
        assert (block.x_global_scale, block.hidden_global_scale) == (wider, 5)


def gpt_oss_tensors(layout, name, q):
    if layout == "modelopt":
        return {
            name: q.codes.swapaxes(1, 2),
            f"{name}_weight_scale": q.scales.swapaxes(1, 2).view("float8_e4m3fn"),
            f"{name}_weight_scale_2": np.array(q.global_scale),
        }
    joint = "_weight." if layout == "openai" else "_"
    return {f"{name}{joint}blocks": q.codes.reshape(*q.scales.shape, 16), f"{name}{joint}scales": q.scales}


@pytest.mark.parametrize("config", [None, {"model_type": "gpt_oss", "hidden_act": "silu"}])
@pytest.mark.parametrize("layout", ["transformers", "openai", "modelopt"])
def test_gpt_oss_interleaves_and_clamps(tmp_path, rng, layout, config):
    style = "modelopt" if layout == "modelopt" else "mxfp4"
    fused, down = b.quantized(rng, style, 2, 2 * INNER, HIDDEN), b.quantized(rng, style, 2, HIDDEN, INNER)
    names = ("mlp1", "mlp2") if layout == "openai" else ("experts.gate_up_proj", "experts.down_proj")
    biases, tensors = (b.floats(rng, 2, 2 * INNER), b.floats(rng, 2, HIDDEN)), {}
    for name, q, bias in zip(names, (fused, down), biases, strict=True):
        tensors |= gpt_oss_tensors(layout, f"{MLP}.{name}", q) | {f"{MLP}.{name}_bias": bias}
    gate, up = (
        nvfp4.QuantizedTensor(
            fused.codes[:, i::2], fused.scales[:, i::2], fused.global_scale, format=down.format
        )
        for i in (0, 1)
    )
    x, route = random_x(rng, 5, HIDDEN) * 16, routing(rng, 2)
    bias = biases[0][:, 0::2], biases[0][:, 1::2]
    wanted = reference.moe(x, gate, up, down, *route, bias=bias, down_bias=biases[1], **GPT_OSS)
    ckpt = opened(tmp_path, tensors, config)
    assert ckpt.blocks == [MLP]
    assert_bits(run(ckpt, x, *route), wanted)
    with pytest.raises(ValueError, match="row order is not known"):
        opened(tmp_path, tensors, {"model_type": "other"}).block(MLP)


def test_llama_4_stacks_have_the_gate_first(tmp_path, rng):
    fused, down = (b.quantized(rng, "modelopt", 2, *shape) for shape in ((64, HIDDEN), (HIDDEN, 32)))
    tensors = gpt_oss_tensors("modelopt", f"{MLP}.experts.gate_up_proj", fused)
    tensors |= gpt_oss_tensors("modelopt", f"{MLP}.experts.down_proj", down)
    block = opened(tmp_path, tensors, {"text_config": {"model_type": "llama4_text"}}).block(MLP)
    assert_bits(nvfp4.dequantize(block.up), nvfp4.dequantize(fused)[:, 32:])
    assert (block.limit, block.alpha, block.beta, block.bias) == (None, 1, 0, None)


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"hidden_act": "swish", "swiglu_limit": 0, "swiglu_limits": [0, 0]}, (None, 1, 0)),
        ({"swiglu_limit": 10}, (10, 1, 0)),
        ({"model_type": "deepseek_v4"}, (10, 1, 0)),
        ({"model_type": "hy_v4", "swiglu_limit": 10}, (None, 1, 0)),
        ({"model_type": "gpt_oss", "swiglu_limit": 5, "swiglu_alpha": 1.5}, (5, 1.5, 1)),
        ({"text_config": {"swiglu_limit": 3}, "vision_config": {"hidden_act": "gelu"}}, (3, 1, 0)),
        ({"hidden_act": "gelu"}, "'gelu', not SwiGLU"),
        ({"hidden_act": "relu2"}, "'relu2', not SwiGLU"),
        ({"text_config": {"model_type": "gemma3n_text"}}, "activation_sparsity_pattern"),
        ({"swiglu_limits": [0, 7]}, "swiglu_limits"),
        ({"swiglu_alpha": 1.7}, "swiglu_alpha"),
        ({"swiglu_limit": "7"}, "swiglu_limit is '7'"),
    ],
)
def test_the_activation_comes_from_the_config(tmp_path, rng, config, wanted):
    ckpt = opened(tmp_path, b.dense(rng, "ct")[0], config)
    if isinstance(wanted, str):
        with pytest.raises(ValueError, match=f"{MLP}: .*{wanted}"):
            ckpt.block(MLP)
    else:
        options = ckpt.pack(MLP, backend="reference").options
        assert options == dict(zip(("limit", "alpha", "beta"), wanted, strict=True))


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_act": "silu", "hidden_activation": "gelu_pytorch_tanh"},
        {"hidden_act": "gelu_new"},
        {"text_config": {"model_type": "gemma3_text"}},
    ],
)
def test_geglu(tmp_path, rng, config):
    tensors, stacks = b.experts(rng, "ct")
    x, route = random_x(rng, 5, HIDDEN), routing(rng, 3)
    wanted = reference.moe(x, *stacks, *route, activation="geglu")
    assert_bits(run(opened(tmp_path, tensors, config), x, *route), wanted)


@pytest.mark.parametrize("names", [("up_proj", "down_proj"), ("fc1", "fc2")])
@pytest.mark.parametrize("config", [{"hidden_act": "relu2"}, {"llm_config": {"model_type": "nemotron_h"}}])
def test_a_block_with_no_gate(tmp_path, rng, capsys, names, config):
    tensors, (_, up, down) = b.dense(rng, "modelopt", input_scales=(1, 2, 3), names=("unused", *names))
    bias, x = b.floats(rng, INNER), random_x(rng, 5, HIDDEN)
    ckpt = opened(tmp_path, tensors | {f"{MLP}.{names[0]}.bias": bias}, config)
    block = ckpt.block(MLP)
    assert ckpt.blocks == [MLP] and block.gate is None and block.activation == "relu2"
    assert (block.x_global_scale, block.hidden_global_scale) == (2, 3)
    assert_bits(run(ckpt, x), reference.mlp(x, None, up, down, bias=bias, activation="relu2"))
    assert b.audit(tmp_path, capsys)["ok"]
    b.save(tmp_path, tensors | b.stored(f"{MLP}.{names[1]}", b.quantized(rng, "modelopt", HIDDEN, 64), 3))
    assert [error["kind"] for error in b.audit(tmp_path, capsys)["errors"]] == ["shape"]


def test_what_is_not_a_quantized_gated_block_is_refused(tmp_path, rng):
    tensors = {name: t for name, t in b.dense(rng, "nf4")[0].items() if "down" not in name}
    for name in (f"{MLP}.down_proj", "attn.gate_proj", "plain.up_proj", "plain.down_proj"):
        tensors[f"{name}.weight"] = b.floats(rng, HIDDEN, INNER)
    ckpt = opened(tmp_path, tensors | b.dense(rng, "nf4", "whole")[0])
    assert ckpt.blocks == [MLP, "whole"]
    with pytest.raises(ValueError, match="down_proj: the layer is not quantized"):
        ckpt.block(MLP)
    with pytest.raises(ValueError, match=r"whole: .*nf4 weights take float"):
        ckpt.pack("whole", activation_format="nvfp4", backend="reference")
    with pytest.raises(ValueError, match="activation_format='w4a4' is unknown"):
        ckpt.pack("whole", activation_format="w4a4", backend="reference")
