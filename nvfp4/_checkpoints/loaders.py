"""Warns of the checkpoints that other libraries are known to misread or refuse, though they are sound."""

import re
from collections.abc import Collection

from nvfp4._checkpoints import conventions, namings, roles
from nvfp4._checkpoints.conventions import Convention


def _split_groups(quantized: Collection[str], kept: Collection[str]) -> list[tuple[str, str]]:
    """Returns pairs of a float layer and a quantized one that a server holds in one matrix or one stack."""
    names = {*quantized, *kept}

    def group(name: str) -> object:
        return roles.experts_of(name) or roles.fused_group(name, names)

    chosen = {group(name): name for name in quantized}
    return [(name, chosen[key]) for name in kept if roles.is_linear(name) and (key := group(name)) in chosen]


def _transformers_mistake(quantized_experts: bool, kept: Collection[str], model_type: str) -> str | None:
    if model_type.startswith("llama4"):  # It builds these experts one by one, and stacks all others.
        stacked = any(name.endswith(f"experts.{namings.GATE_UP}") for name in kept)
        return "makes up Llama 4's float experts in a compressed-tensors model" if stacked else None
    if quantized_experts:
        return "gives wrong values for NVFP4 experts, and raises no error"
    if any(re.search(r"experts\.\d", name) for name in kept):
        return "refuses or makes up the float experts of a compressed-tensors model"
    return None


def misreadings(
    convention: Convention, quantized: Collection[str], kept: Collection[str], model_type: str
) -> list[str]:
    """Returns the warnings for a checkpoint with these NVFP4 layers and float matrices, by stored name."""
    modelopt = convention != conventions.COMPRESSED_TENSORS
    experts = any(map(roles.experts_of, quantized))
    found = []
    # transformers loads neither ModelOpt's convention nor a model that has no model_type.
    if model_type and not modelopt and (mistake := _transformers_mistake(experts, kept, model_type)):
        found.append(f"transformers' own loader {mistake}; use nvfp4.torch.from_pretrained or vLLM")
    if experts and model_type.startswith("gpt_oss"):
        found.append("vLLM has no loader for gpt-oss's experts in NVFP4; use nvfp4.torch.from_pretrained")
    towers = [name for name in quantized if roles.tower_of(name)]
    if towers and (modelopt or model_type.startswith("llama4")):
        found.append(f"vLLM may build {roles.tower_of(towers[0])} as floats; leave it out to serve the model")
    if split := _split_groups(quantized, kept):
        more = f", and {len(split) - 1} more layers are split likewise" if len(split) > 1 else ""
        found.append(
            f"{split[0][0]} is floats and {split[0][1]} is NVFP4{more}; vLLM fuses them and will refuse "
            "the model, so quantize both or neither"
        )
    return found
