"""A real model's MLP blocks. NVFP4_TEST_MODEL may name a local folder, to spare the download."""

import os

import pytest

import nvfp4
from nvfp4 import reference
from nvfp4.cli import models
from tests.support import assert_same_tensor, random_x, run_and_compare

MODEL = os.environ.get("NVFP4_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 150])
@pytest.mark.too_big_to_emulate
def test_three_layers_give_the_oracle_s_bits(rng, backend, quantizer, m):
    layers = list(models.mlp_layers(MODEL, 3))
    assert len(layers) == 3
    for layer in layers:
        weights = layer.gate, layer.up, models._Tensors(MODEL).matrix(f"{layer.name}.down_proj.weight")
        gate, up, down = quantized = [nvfp4.quantize(quantizer(weight)) for weight in weights]
        for q, weight in zip(quantized, weights, strict=True):
            assert_same_tensor(q, reference.quantize(weight))
        x = quantizer(random_x(rng, m, gate.shape[1]))
        for given in (nvfp4.quantize(x), x):
            hidden = run_and_compare("gate_up_swiglu", given, [gate, up], backend)
        run_and_compare("gemm", hidden, [down], backend)
