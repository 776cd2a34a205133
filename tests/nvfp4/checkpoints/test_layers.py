import pickle

import numpy as np
import pytest

import nvfp4
from tests.nvfp4.checkpoints import builders as b
from tests.nvfp4.checkpoints.builders import MLP, STATE, opened
from tests.support import assert_bits, assert_same_tensor, output_of, python

GATE = f"{MLP}.gate_proj"


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("style", b.STYLES)
def test_layers_keep_their_bits(tmp_path, rng, style, shards):
    tensors, weights = b.dense(rng, style)
    head, bias = b.floats(rng, 8, 64), b.floats(rng, b.INNER)
    ckpt = opened(tmp_path, tensors | {"lm_head.weight": head, f"{GATE}.bias": bias}, shards=shards)
    assert list(ckpt) == ["lm_head", f"{MLP}.down_proj", GATE, f"{MLP}.up_proj"] and len(ckpt) == 4
    for name, q in zip(b.SHAPES, weights, strict=True):
        assert ckpt[f"{MLP}.{name}"].format == q.format
        assert_same_tensor(ckpt[f"{MLP}.{name}"], q)
    assert_bits(ckpt["lm_head"], head)
    assert_bits(ckpt.bias(GATE), bias)
    assert ckpt.bias("lm_head") is None and ckpt.input_scale(GATE) is None and ckpt.config == {}
    for name, tensor in tensors.items():
        assert_bits(ckpt.tensors[name], tensor)


@pytest.mark.parametrize(("style", "kind"), [("modelopt", "multiply"), ("ct", "divide")])
def test_input_scales_come_with_their_kind(tmp_path, rng, style, kind):
    ckpt = opened(tmp_path, b.experts(rng, style, calibrated=True)[0])
    one = ckpt.input_scale(f"{MLP}.experts.2.down_proj")
    assert one == (4, kind) and isinstance(one[0], np.float32)
    assert_bits(ckpt.input_scale(f"{MLP}.experts.up_proj")[0], np.float32([1, 2, 3]))


@pytest.mark.parametrize("style", b.STYLES)
def test_experts_are_stacked_in_numerical_order(tmp_path, rng, style):
    tensors, stacks = b.experts(rng, style, 11)
    ckpt = opened(tmp_path, tensors, shards=2)
    assert f"{MLP}.experts.up_proj" in ckpt and f"{MLP}.experts.up_proj" not in list(ckpt)
    assert_same_tensor(ckpt[f"{MLP}.experts.up_proj"], stacks[1])
    assert_same_tensor(ckpt[f"{MLP}.experts.10.up_proj"], stacks[1][10])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("inner", [16, 32, 64])  # each of the last two makes one stack square
def test_float_stacks_come_as_rows_whichever_way_they_are_stored(tmp_path, rng, transposed, inner):
    stacks = {"gate_up_proj": b.floats(rng, 2, 2 * inner, 64), "down_proj": b.floats(rng, 2, 64, inner)}
    tensors = {f"{MLP}.experts.{n}": w.swapaxes(1, 2) if transposed else w for n, w in stacks.items()}
    ckpt = opened(tmp_path, tensors)
    for name, weight in stacks.items():
        assert_bits(ckpt[f"{MLP}.experts.{name}"], weight)
    assert_bits(ckpt[f"{MLP}.experts.up_proj"], stacks["gate_up_proj"][:, inner:])


@pytest.mark.parametrize("shape", [(3, 50), (5, 7), (4, 96)])
def test_nf4_of_any_shape(tmp_path, rng, shape):
    q = b.quantized(rng, "nf4", *shape)
    tensors = b.stored(GATE, q)
    assert_bits(nvfp4.dequantize(opened(tmp_path, tensors)[GATE]), nvfp4.dequantize(q))


def test_flat_nf4_is_parted_and_stacked_where_blocks_allow(tmp_path, rng):
    parts = [b.quantized(rng, "nf4", 4, 96) for _ in range(2)]
    tensors = b.stored("odd.gate_up_proj", b.quantized(rng, "nf4", 2, 96))
    for e, q in enumerate(parts):
        tensors |= b.stored(f"experts.{e}.gate_up_proj", q)
    ckpt = opened(tmp_path, tensors)
    assert_bits(nvfp4.dequantize(ckpt["experts.up_proj"]), np.stack([nvfp4.dequantize(q)[2:] for q in parts]))
    with pytest.raises(ValueError, match="straddle gate and up"):
        ckpt["odd.up_proj"]


def test_double_quantization_rounds_the_product_and_then_the_sum(tmp_path, rng):
    q = b.quantized(rng, "nf4", 300, 64)
    table, outer = rng.uniform(-1, 1, 256).astype(np.float32), np.float32([0.07, 0.03])
    codes = rng.integers(0, 256, 300, np.uint8)
    tensors = b.stored(GATE, q) | {
        f"{GATE}.weight": q.codes.reshape(-1, 2).view("bfloat16"),  # as saved from sharded training
        f"{GATE}.weight.absmax": codes,
        f"{GATE}.weight.nested_absmax": outer,
        f"{GATE}.weight.nested_quant_map": table,
        f"{GATE}.{STATE}": b.nf4_state([300, 64], nested_blocksize=256, nested_offset=0.1),
    }
    read = opened(tmp_path, tensors)[GATE]
    absmax = [table[code] * outer[i // 256] + np.float32(0.1) for i, code in enumerate(codes)]
    assert_bits(read.scales, np.float32(absmax)[:, None])
    assert_bits(read.codes, q.codes)


@pytest.mark.parametrize("style", b.STYLES)
def test_a_part_of_a_layer(tmp_path, rng, style):
    q = b.quantized(rng, style, 8, 192)
    layer = opened(tmp_path, b.stored(GATE, q))._model.layers[GATE]
    part = layer.weight((slice(1), slice(2, 5), slice(64, 128)))
    assert_bits(nvfp4.dequantize(part), nvfp4.dequantize(q)[2:5, 64:128])
    assert layer.shape == (8, 192) and set(layer.tensors) == set(b.stored(GATE, q))
    assert part.codes.flags.writeable and part.scales.flags.writeable
    with pytest.raises(ValueError, match="splits a block"):
        layer.weight((slice(None), slice(None), slice(8, 72)))


def test_a_part_of_a_transposed_stack(tmp_path, rng):
    q, name = nvfp4.stack([b.quantized(rng, "modelopt", 8, 64) for _ in range(3)]), "experts.down_proj"
    tensors = {name: q.codes.swapaxes(1, 2), f"{name}_weight_scale": q.scales.swapaxes(1, 2)}
    layer = opened(tmp_path, tensors | {f"{name}_weight_scale_2": q.global_scale})._model.layers[name]
    part = layer.weight((slice(1, 3), slice(4, 8), slice(16, 48)))
    assert_bits(nvfp4.dequantize(part), nvfp4.dequantize(q)[1:, 4:, 16:48])
    assert layer.shape == (3, 8, 64)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_with_no_gate_are_turned_by_the_hidden_size(tmp_path, rng, transposed):
    stacks = {"experts.up_proj": b.floats(rng, 2, 16, 64), "experts.down_proj": b.floats(rng, 2, 64, 16)}
    tensors = {name: w.swapaxes(1, 2) if transposed else w for name, w in stacks.items()}
    with pytest.raises(ValueError, match="to tell N from K"):
        opened(tmp_path, tensors)["experts.up_proj"]
    for name, weight in stacks.items():
        assert_bits(opened(tmp_path, tensors, {"hidden_size": 64})[name], weight)


def test_wrong_names_get_a_hint(tmp_path, rng):
    ckpt = opened(tmp_path, b.dense(rng, "modelopt")[0])
    with pytest.raises(KeyError, match=f"did you mean '{GATE}'"):
        ckpt["layers.0.mlp.gate_proj"]
    with pytest.raises(KeyError, match=r"look in \.tensors"):
        ckpt[f"{GATE}.weight"]
    with pytest.raises(KeyError, match=f"did you mean '{MLP}'"):
        ckpt.block("model.layers.0.ffn")
    assert ckpt.get(3) is None and "model.layers.1.mlp.gate_proj" not in ckpt and "x" not in ckpt.tensors
    with pytest.raises(TypeError):
        ckpt[GATE] = None


def test_it_is_lazy_and_survives_being_sent_to_a_worker(tmp_path, rng):
    ckpt = pickle.loads(pickle.dumps(opened(tmp_path, b.dense(rng, "ct")[0])))
    tensors, weights = b.dense(rng, "ct")
    b.save(tmp_path, tensors)
    ckpt[GATE].codes[:] = 0
    assert_same_tensor(ckpt[GATE], weights[0])


def test_neither_torch_nor_the_hub_is_imported(tmp_path, rng):
    b.save(tmp_path, b.dense(rng, "ct")[0])
    code = (
        f"import sys, nvfp4; nvfp4.open_checkpoint({str(tmp_path)!r}).block({MLP!r}); "
        "print({'torch', 'huggingface_hub', 'numba', 'tqdm'} & set(sys.modules))"
    )
    assert output_of(python("-c", code)) == "set()"
