"""Lists how each exporter names a layer's tensors. This is the library's one table of stored names.

A layer's convention is told from the tensors that are present, because a config describes the layers only by
patterns. One convention can hold several formats, which the tensors' dtypes then tell apart.
"""

import re
from collections.abc import Collection
from typing import NamedTuple


class Convention(NamedTuple):
    """The suffixes that an exporter adds to a layer's name, with None for a tensor that it does not store."""

    weight: str
    bias: str
    scales: str | None = None
    weight_global: str | None = None
    input_global: str | None = None
    global_kind: str = "multiply"
    global_shape: tuple[int, ...] = ()  # the shape that one global scale is stored with
    others: tuple[str, ...] = ()  # the further tensors that a layer may have

    @property
    def stacked(self) -> bool:
        """Whether the layer is a bare parameter that holds every expert."""
        return not self.weight


# bitsandbytes stores the 16 values of the codes, and its settings as JSON.
NF4_CODEBOOK = ".weight.quant_map"
NF4_STATE = ".weight.quant_state.bitsandbytes__nf4"
NF4_NESTED_SCALES = ".weight.nested_absmax"
NF4_NESTED_CODEBOOK = ".weight.nested_quant_map"
COMFY_SETTINGS = ".comfy_quant"  # ComfyUI has ModelOpt's names, and may add this tensor of JSON.

FLOAT = Convention(".weight", ".bias")
FLOAT_STACK = Convention("", "_bias")
# compressed-tensors gives its FP8 layers these names too.
MODELOPT = Convention(
    ".weight", ".bias", ".weight_scale", ".weight_scale_2", ".input_scale", others=(COMFY_SETTINGS,)
)
MODELOPT_STACK = Convention("", "_bias", "_weight_scale", "_weight_scale_2", "_input_scale")
COMPRESSED_TENSORS = Convention(
    ".weight_packed", ".bias", ".weight_scale", ".weight_global_scale", ".input_global_scale", "divide", (1,)
)
GPT_OSS = Convention("_blocks", "_bias", "_scales")
OPENAI = Convention("_weight.blocks", "_bias", "_weight.scales")
BITSANDBYTES = Convention(
    ".weight",
    ".bias",
    ".weight.absmax",
    others=(NF4_CODEBOOK, NF4_STATE, NF4_NESTED_SCALES, NF4_NESTED_CODEBOOK),
)
DEEPSEEK = Convention(".weight", ".bias", ".scale")
# Despite their name, these scales multiply.
FP8 = Convention(".weight", ".bias", ".weight_scale_inv", others=(".input_scale", ".activation_scale"))
FP8_STACK = Convention("", "_bias", "_scale_inv", others=("_activation_scale",))
MISTRAL_FP8 = Convention(".weight", ".bias", ".qscale_weight", others=(".qscale_act",))
COMFY_FP8 = Convention(".weight", ".bias", ".scale_weight", others=(".scale_input",))

# A layer that has one of these tensors is in a format that cannot be read.
FOREIGN = {
    ".input_quantizer._pre_quant_scale": "NVFP4_AWQ or SmoothQuant",
    ".pre_quant_scale": "NVFP4_AWQ or SmoothQuant",
    "_pre_quant_scale": "NVFP4_AWQ or SmoothQuant",
    ".weight_quantizer.svdquant_lora_a": "NVFP4_SVD",
    ".svdquant_lora_a": "NVFP4_SVD",
    ".qweight": "GPTQ, AWQ or AutoRound",
    ".weight_zero_point": "asymmetric quantization",
    ".weight_g_idx": "activation reordering",
    ".weight_shape": "compressed-tensors' integer pack-quantized format",
    ".weight.quant_state.bitsandbytes__fp4": "bitsandbytes fp4",
    ".SCB": "bitsandbytes int8",
    "._weight_qdata": "torchao's layout",
}


class _Mark(NamedTuple):
    """A sign of a convention: a tensor with one of these suffixes, on a layer whose name ends in `after`."""

    convention: Convention
    suffixes: tuple[str, ...]
    after: str = ""


def _mark(convention: Convention, *more: str, after: str = "") -> _Mark:
    suffixes = (convention.weight_global, convention.scales, *more)
    return _Mark(convention, tuple(filter(None, suffixes)), after)


# The most specific marks come first. Any one tensor marks a layer, so that the absence of the others is
# noticed.
_MARKS = (
    _Mark(COMPRESSED_TENSORS, (COMPRESSED_TENSORS.weight, str(COMPRESSED_TENSORS.weight_global))),
    _mark(BITSANDBYTES, NF4_CODEBOOK, NF4_STATE),
    _mark(MODELOPT),
    _mark(MODELOPT_STACK, after="_proj"),
    _mark(GPT_OSS, GPT_OSS.weight, after="_proj"),
    _mark(OPENAI, OPENAI.weight),
    _mark(FP8),
    _mark(FP8_STACK, after="_proj"),
    _mark(MISTRAL_FP8),
    _mark(COMFY_FP8),
    _mark(DEEPSEEK),
    _Mark(FLOAT_STACK, ("",), "_proj"),
    _mark(FLOAT, FLOAT.weight, *FOREIGN),
)


def natural_order(name: str) -> list[str | int]:
    """Returns a sort key under which layer 2 comes before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,9})", name))]


def _marked_layer(tensor: str, mark: _Mark, tensors: Collection[str]) -> str | None:
    """Returns the layer that `tensor`, which has one of the mark's suffixes, marks, or None."""
    layer = tensor.removesuffix(next(filter(tensor.endswith, mark.suffixes)))
    if not layer or not layer.endswith(mark.after):
        return None
    # Norms and routers have parameters with these names too.
    if mark.convention in (DEEPSEEK, COMFY_FP8) and layer + mark.convention.weight not in tensors:
        return None
    if mark.convention == FLOAT_STACK and layer.split(".")[-2:-1] != ["experts"]:
        return None
    return layer


def find_layers(tensors: Collection[str]) -> dict[str, Convention]:
    """Returns each layer's convention. It uses only the tensors' names, so nothing need be downloaded."""
    ranks: dict[str, int] = {}
    for tensor in tensors:
        for rank, mark in enumerate(_MARKS):
            if tensor.endswith(mark.suffixes) and (layer := _marked_layer(tensor, mark, tensors)):
                ranks[layer] = min(rank, ranks.get(layer, rank))
                break
    return {name: _MARKS[ranks[name]].convention for name in sorted(ranks, key=natural_order)}
