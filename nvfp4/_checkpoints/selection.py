"""Chooses which layers a conversion quantizes, and which of them share a global scale."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from nvfp4._checkpoints import conventions, namings
from nvfp4._checkpoints.files import FLOATS
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.model import Model
from nvfp4.reference.formats import BLOCK

# A file does not say which matrices are linear layers. They are those within the numbered layers, or with a
# projection's name, less the embeddings, heads and routers.
_INNER = re.compile(rf"(^|\.)\d+\.|(_proj|(^|\.)({'|'.join(namings.NUMBERED)}))$")
_NOT_LINEAR = re.compile(
    r"(^|\.)(lm_head|shared_head|router|gate|\w*expert_gate)(\.|$)"
    r"|(^|[._])(emb|embed|embeddings?|embed_\w+|wte|wpe|\w*norm|\w*bias|\w*table|conv\w*)$"
)
# These families keep their matrices as [K, N], in Conv1D modules and not in linear layers.
_CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")
# Servers fuse each of these into one matrix, with one global scale.
_FUSED = (
    namings.SEPARATE[:2],
    namings.NUMBERED[:2],
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


class Selection(NamedTuple):
    """The division of a model's matrices into those that are quantized and those that are not.

    Attributes:
        groups: the layers to quantize; those of a group share a global scale.
        kept: the names of the matrices that stay as floats.
        ragged: the names in `kept` that were selected, but whose K is not a multiple of 16.
    """

    groups: list[list[Layer]]
    kept: list[str]
    ragged: list[str]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _is_matrix(layer: Layer) -> bool:
    entry = layer.entry(layer.convention.weight)
    axes = 3 if layer.convention == conventions.FLOAT_STACK else 2
    return entry.dtype in FLOATS and len(entry.shape) == axes and all(entry.shape)


def _group(name: str) -> tuple[str, str]:
    """Returns a key that is equal for the layers that a server fuses into one matrix."""
    prefix, _, last = name.rpartition(".")
    return prefix, next((fused[0] for fused in _FUSED if last in fused), last)


def select(model: Model, include: Sequence[str], exclude: Sequence[str]) -> Selection:
    if model.scheme.format or any(layer.format for layer in model.layers.values()):
        raise ValueError(f"{model.label} is quantized already; convert the float model that it came from")
    if (family := model.config.get("model_type")) in _CONV1D_FAMILIES:
        raise ValueError(f"{model.label} is a {family} model, which has Conv1D in place of linear layers")
    matrices = [layer for layer in model.layers.values() if _is_matrix(layer)]
    linear = [layer for layer in matrices if _INNER.search(layer.name) and not _NOT_LINEAR.search(layer.name)]
    if not linear:
        raise ValueError(
            f"{model.label} has no linear layers to quantize; name a transformer's float weights"
        )
    for patterns, among in ((include, linear), (exclude, matrices)):
        for pattern in patterns:
            if not any(_matches(layer.name, pattern) for layer in among):
                raise ValueError(
                    f"{pattern!r} matches no layer that can be quantized; "
                    f"patterns are for whole names such as {linear[0].name}, so try '*.mlp'"
                )
    groups: dict[tuple[str, str], list[Layer]] = {}
    ragged = []
    for layer in linear:
        included = not include or any(_matches(layer.name, pattern) for pattern in include)
        if not included or any(_matches(layer.name, pattern) for pattern in exclude):
            continue
        if layer.entry(layer.convention.weight).shape[-2 if layer.transposed else -1] % BLOCK:
            ragged.append(layer.name)
        else:
            groups.setdefault(_group(layer.name), []).append(layer)
    if not groups:
        reason = f"K is not a multiple of {BLOCK} in any" if ragged else "the patterns leave none"
        raise ValueError(f"there are no layers to quantize in {model.label}: {reason}")
    chosen = {layer.name for group in groups.values() for layer in group}
    return Selection(list(groups.values()), [m.name for m in matrices if m.name not in chosen], ragged)
