"""Takes a tiny model of each architecture through convert, from_pretrained, save_pretrained and back."""

import json
import math
import warnings

import pytest

import nvfp4
from tests.nvfp4.torch.architectures import ARCHITECTURES, assert_close, converted, float_model
from tests.nvfp4.torch.support import assert_same_state, nt
from tests.support import ROOT

QUICK = ("gemma4", "gpt_oss", "llama4", "minimax_m3_vl", "mixtral", "nemotron_h", "phi3")
pytestmark = pytest.mark.filterwarnings("ignore:.*(own loader|vLLM)")
NAMES = {"swiglu": "SwiGLU", "geglu": "GeGLU", "relu2": "squared ReLU"}


def table():
    """The rows of the table of supported models."""
    section = (
        (ROOT / "docs/torch.md").read_text("utf-8").partition("## Supported models")[2].partition("\n#")[0]
    )
    return [line for line in section.splitlines() if line.startswith("|")][2:]


def row(model_type, model):
    blocks = [module for module in model.modules() if isinstance(module, nt.MLP | nt.MoE)]
    kinds = sorted({"experts" if isinstance(block, nt.MoE) else "dense" for block in blocks})
    activations = sorted({("clamped " if block.limit else "") + NAMES[block.activation] for block in blocks})
    cells = ARCHITECTURES[model_type][0], f"`{model_type}`", " and ".join(kinds), ", ".join(activations)
    return f"| {' | '.join(cells)} |"


def stored(folder):
    checkpoint = nvfp4.open_checkpoint(folder)
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in checkpoint.tensors.items()}


def test_the_docs_list_exactly_these_architectures():
    assert [line.split("`")[1] for line in table()] == list(ARCHITECTURES)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES],
)
def test_a_model_stays_in_4_bits_through_loading_and_saving(model_type, tmp_path):
    original = float_model(model_type)
    path = converted(original, tmp_path, *["--convention", "modelopt"] * (model_type == "gpt_oss"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*decoded to floats")
        model = nt.from_pretrained(path)
    assert type(model) is type(original)
    assert_close(model, original)

    layers = nvfp4.open_checkpoint(path).values()
    four_bit = sum(math.prod(q.shape) for q in layers if isinstance(q, nvfp4.QuantizedTensor))
    matrices = [
        sum(p.numel() for n, p in m.named_parameters() if not n.endswith("bias")) for m in (original, model)
    ]
    assert matrices[0] - matrices[1] == four_bit
    assert model.num_parameters() == original.num_parameters()
    assert not any(isinstance(m, nt.Linear) for n, m in model.named_modules() if n.endswith("down_proj"))

    model.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved") == stored(path)
    settings = [
        json.loads((each / "config.json").read_text())["quantization_config"]
        for each in (tmp_path / "saved", path)
    ]
    for each in settings:
        each["ignore"].sort()
    assert settings[0] == settings[1]
    again = nt.from_pretrained(tmp_path / "saved")
    assert_same_state(again.state_dict(), model.state_dict())
    assert_close(again, original)
    assert row(model_type, model) in table()

    if model_type != "gpt_oss":  # For it, convert gives all experts one global scale.
        nt.quantize_model(original)
        assert_same_state(original.state_dict(), model.state_dict())
