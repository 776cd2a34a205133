"""Tells from a layer's name what part it plays in a model, since a file does not record module types."""

import re
from collections.abc import Container, Mapping
from typing import Any

from nvfp4._checkpoints import namings

# A module outside the numbered layers is a tower or a projector if its name has one of these words.
TOWER_WORDS = (
    *("vision", "visual", "image", "video", "vit", "vpm", "audio", "speech", "sound", "apm", "talker"),
    *("token2wav", "code2wav", "projector", "connector", "aligner", "merger", "merge", "resampler"),
    *("perceiver", "qformer", "mlp1"),
)
_HEAD_OR_ROUTER = re.compile(r"lm_head|shared_head|router|gate|\w*expert_gate")
# DeepSeek-V4's wo_a holds a matrix for each group of heads, and loaders read it directly.
_NOT_LINEAR = re.compile(r"(?:^|_)(?:(?:emb|embeddings?|wte|wpe|wo_a|o_a_proj)$|embed(?:_|$)|conv)")
_ATTENTION_GATES = ("g_proj", "gate_proj", "o_gate_proj", "output_gate_proj")
# Servers fuse each of these into one matrix with one global scale, wherever its first member exists.
_FUSED = (
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    (
        *("k_proj", "q_proj", "v_proj", *_ATTENTION_GATES),
        *("b_proj", "f_a_proj", "g_a_proj", "index_q_proj", "index_k_proj"),
    ),
    (namings.GATE, namings.UP, "dense_h_to_4h"),
    ("w3", "w1"),
    ("fc3", "fc1"),
    ("wk", "wq", "wv", "weights_proj"),
    ("wkv", "wq_a", "wgate"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("q", "k", "v"),
    ("query", "key", "value"),
    ("query_net", "key_net", "value_net"),
    ("key_proj", "value_proj"),
    ("key_value_projection", "key_gate_projection"),
    ("input_mix_weight_down", "block_inject_weight"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def tower_of(name: str) -> str | None:
    """Returns the vision or audio tower, or the projector, that a layer belongs to, or None."""
    parts = name.split(".")
    for index, part in enumerate(parts):
        if part.isdecimal():
            break
        if any(word in TOWER_WORDS for word in part.split("_")):
            return ".".join(parts[: index + 1])
    return None


def draft_of(name: str, config: Mapping[str, Any]) -> str | None:
    """Returns the multi-token prediction (MTP) module that a layer belongs to, or None.

    Some families name it, and others number it after the model's last layer.
    """
    parts = name.split(".")
    for index, part in enumerate(parts):
        if {"mtp", "nextn"} & {*part.split("_")}:
            return ".".join(parts[: index + 1])
    settings = {**config, **(config.get("text_config") or {})}
    count, numbered = settings.get("num_hidden_layers"), re.search(r"(?:^|\.)layers\.(\d{1,9})(?=\.)", name)
    if numbered and type(count) is int and int(numbered[1]) >= count:
        stated = any(value and ("nextn" in key or "mtp" in key) for key, value in settings.items())
        return name[: numbered.end()] if stated else None
    return None


def side_module(name: str, config: Mapping[str, Any]) -> str | None:
    """Returns the tower, projector or MTP module that a layer belongs to. Servers build these as floats."""
    return tower_of(name) or draft_of(name, config)


def experts_of(name: str) -> str | None:
    """Returns the module of routed experts that a layer belongs to, or None."""
    before, found, _ = f".{name}".rpartition(".experts.")
    return f"{before}.experts"[1:] if found else None


def is_linear(name: str) -> bool:
    """Returns whether a matrix is a linear layer that exporters quantize.

    Those lie within the numbered layers or have a projection's name, and are no embedding, head or router.
    """
    *parents, last = name.split(".")
    inner = any(map(str.isdecimal, parents)) or last.endswith("_proj") or last in namings.NUMBERED
    other = last.endswith(("norm", "bias", "table")) or _NOT_LINEAR.search(last)
    return inner and not other and not any(map(_HEAD_OR_ROUTER.fullmatch, (*parents, last)))


def stays_float(name: str, config: Mapping[str, Any] = {}) -> bool:
    """Returns whether a matrix is left as floats unless the user asks for it."""
    return not is_linear(name) or side_module(name, config) is not None


def fused_group(name: str, siblings: Container[str]) -> tuple[str, str]:
    """Returns a key that is equal for the layers that a server fuses. `siblings` has full names."""
    last = name.rpartition(".")[2]
    prefix = name.removesuffix(last)
    return prefix, next((each[0] for each in _FUSED if last in each and prefix + each[0] in siblings), last)
