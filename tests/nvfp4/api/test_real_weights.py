"""A real model's MLP blocks. NVFP4_TEST_MODEL may name a local folder, to spare the download."""

import os

import pytest

import nvfp4
from nvfp4 import reference
from nvfp4.cli import main, models
from tests.support import assert_same_tensor, random_x, run_and_compare

MODEL = os.environ.get("NVFP4_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 150])
@pytest.mark.too_big_to_emulate
def test_three_layers_give_the_oracle_s_bits(rng, backend, quantizer, m):
    layers, checkpoint = list(models.mlp_layers(MODEL, 3)), nvfp4.open_checkpoint(MODEL)
    assert len(layers) == 3
    for layer in layers:
        weights = layer.gate, layer.up, checkpoint[f"{layer.name}.down_proj"]
        gate, up, down = quantized = [nvfp4.quantize(quantizer(weight)) for weight in weights]
        for q, weight in zip(quantized, weights, strict=True):
            assert_same_tensor(q, reference.quantize(weight))
        x = quantizer(random_x(rng, m, gate.shape[1]))
        for given in (nvfp4.quantize(x), x):
            hidden = run_and_compare("gate_up_swiglu", given, [gate, up], backend)
        run_and_compare("gemm", hidden, [down], backend)


@pytest.mark.slow
def test_converted_it_still_answers_a_question(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    assert main(["convert", MODEL, str(tmp_path)]) == main(["audit", str(tmp_path)]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
