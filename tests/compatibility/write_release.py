"""`python -m tests.compatibility.write_release NAME` records what this checkout stores and offers.

Run it on a release's own commit. What it wrote is never edited afterwards.
"""

import json
import pickle
import sys
import tempfile

import numpy as np
import torch
import transformers

import nvfp4
import nvfp4.torch
from nvfp4.cli import main
from tests.compatibility import stored, surface
from tests.compatibility.stored import HIDDEN

rng = np.random.default_rng(0)


def values(*shape):
    return rng.standard_normal(shape, np.float32) / 8


def tensors():
    formats = "nvfp4", "mxfp4", "fp4", "nf4", "fp8"
    return {format: nvfp4.quantize(values(HIDDEN, HIDDEN), format) for format in formats} | {
        "nvfp4-divide": nvfp4.quantize(values(HIDDEN, HIDDEN), recipe="compressed_tensors"),
        "nvfp4-stack": nvfp4.stack(nvfp4.quantize(values(4, 32)) for _ in range(3)),
        "nvfp4-grouped": nvfp4.quantize(values(6, 32), expert_offsets=[2, 2, 5]),
        "nf4-flat": nvfp4.quantize(values(3, 25), "nf4"),
    }


def tiny_model(family):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "vocab_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": HIDDEN}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **experts if "moe" in family else {})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_models(folder):
    for family, style in [*(("llama", s) for s in stored.MODULES if s != "fp4"), ("qwen3_moe", "modelopt")]:
        model = tiny_model(family)
        nvfp4.torch.replace_mlps(model, **stored.MODULES[style])
        model.save_pretrained(folder / f"saved-{family}-{style}")
    for family in ("llama", "qwen3_moe"):
        with tempfile.TemporaryDirectory() as floats:
            tiny_model(family).save_pretrained(floats)
            for convention in ("modelopt", "compressed-tensors"):
                destination = folder / f"converted-{family}-{convention}"
                assert main(["convert", floats, str(destination), "--convention", convention, "--quiet"]) == 0


def write(folder):
    torch.manual_seed(0)
    for part in ("pickles", "state_dicts", "models"):
        (folder / part).mkdir(parents=True)
    for name, q in tensors().items():
        (folder / f"pickles/{name}.pickle").write_bytes(pickle.dumps(q))
    names = [*(f"mlp-{style}" for style in stored.MODULES), "moe-modelopt", "moe-compressed_tensors"]
    modules = {name: stored.new_module(name, values) for name in names}
    for name, module in modules.items():
        torch.save(module.state_dict(), folder / f"state_dicts/{name}.pt")
    write_models(folder / "models")

    models = sorted((folder / "models").iterdir())
    contents = {
        "pickles": {path.stem: stored.of_pickle(path) for path in sorted(folder.glob("pickles/*"))},
        "state_dicts": {name: stored.of_module(module) for name, module in modules.items()},
        "folders": {path.name: stored.of_folder(path) for path in models},
        "models": {p.name: stored.of_state(nvfp4.torch.load_model(p)[0].state_dict()) for p in models},
    }
    offered = {"modules": {m: surface.names(m) for m in surface.MODULES}, "commands": surface.commands()}
    for name, record in (("contents", contents), ("surface", offered)):
        (folder / f"{name}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    write(stored.RELEASES / sys.argv[1])
