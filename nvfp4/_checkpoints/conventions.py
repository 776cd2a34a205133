"""Lists how each exporter names a layer's tensors.

A layer's convention is told from the tensors that are present, because a config lists the layers that were
left unquantized only as patterns.
"""

import re
from collections.abc import Iterable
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


FLOAT = Convention(".weight", ".bias")
FLOAT_STACK = Convention("", "_bias")
MODELOPT = Convention(".weight", ".bias", ".weight_scale", ".weight_scale_2", ".input_scale")
MODELOPT_STACK = Convention("", "_bias", "_weight_scale", "_weight_scale_2", "_input_scale")
COMPRESSED_TENSORS = Convention(
    ".weight_packed", ".bias", ".weight_scale", ".weight_global_scale", ".input_global_scale", "divide", (1,)
)
GPT_OSS = Convention("_blocks", "_bias", "_scales")
OPENAI = Convention("_weight.blocks", "_bias", "_weight.scales")
BITSANDBYTES = Convention(".weight", ".bias", ".weight.absmax")
# bitsandbytes stores two more tensors for each layer: the 16 values of the codes, and its settings as JSON.
NF4_CODEBOOK = ".weight.quant_map"
NF4_STATE = ".weight.quant_state.bitsandbytes__nf4"

# The most specific patterns come first. Any one tensor marks a layer, so that the absence of the others is
# noticed.
_MARKS = [
    (re.compile(pattern), convention)
    for pattern, convention in (
        (r"(.+)\.(?:weight_packed|weight_global_scale)", COMPRESSED_TENSORS),
        (r"(.+)\.weight\.(?:absmax|quant_map|quant_state\.bitsandbytes__nf4)", BITSANDBYTES),
        (r"(.+)\.weight_scale(?:_2)?", MODELOPT),
        (r"(.+_proj)_weight_scale(?:_2)?", MODELOPT_STACK),
        (r"(.+_proj)_(?:blocks|scales)", GPT_OSS),
        (r"(.+)_weight\.(?:blocks|scales)", OPENAI),
        (r"(.+)\.weight", FLOAT),
        (r"((?:.+\.)?experts\.\w+_proj)", FLOAT_STACK),
    )
]


def natural_order(name: str) -> list[str | int]:
    """Returns a sort key under which layer 2 comes before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,9})", name))]


def find_layers(tensors: Iterable[str]) -> dict[str, Convention]:
    """Returns each layer's convention. It uses only the tensors' names, so nothing need be downloaded."""
    ranks: dict[str, int] = {}
    for tensor in tensors:
        for rank, (pattern, _) in enumerate(_MARKS):
            if match := pattern.fullmatch(tensor):
                ranks[match[1]] = min(rank, ranks.get(match[1], rank))
                break
    return {name: _MARKS[ranks[name]][1] for name in sorted(ranks, key=natural_order)}
