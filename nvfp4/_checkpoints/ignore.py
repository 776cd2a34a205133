"""Lists a model's float layers so that each loader finds them, whatever it has renamed them to.

vLLM translates the stored names in the list to its own. transformers does not, and matches the list against
its module names, so compressed-tensors' list also gets a pattern for each layer that it may rename.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from nvfp4._checkpoints import conventions, roles
from nvfp4._checkpoints.conventions import Convention

# transformers adds, drops and reorders these at the start of a name.
_WRAPPERS = r"((model|language_model|backbone|llm)\.)*"
_RENAMED = {
    "block_sparse_moe": "mlp",
    "blocks": "layers",
    "ffn": "mlp",
    "attn": "self_attn",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
}
# It may also give a tower or a projector a wholly new name, which still has one of the usual words.
_ANY_TOWER = rf"re:([^.\d][^.]*\.)*([^.]*_)?({'|'.join(roles.TOWER_WORDS)})([._].*)?$"


def _pattern(module: str) -> str:
    """Returns a pattern for a module and all that is beneath it, under any of its names."""
    renamed = _RENAMED | {"gate": "router"}
    parts = re.sub(f"^{_WRAPPERS}", "", module).split(".")
    tail = r"\.".join(f"({part}|{renamed[part]})" if part in renamed else re.escape(part) for part in parts)
    return rf"re:{_WRAPPERS}{tail}(\..*)?$"


def _keeps_its_name(name: str) -> bool:
    parts = name.split(".")
    usual = name == "lm_head" or (parts[0] == "model" and "language_model" not in parts)
    return usual and not _RENAMED.keys() & parts


def ignore_list(
    convention: Convention, kept: Collection[str], quantized: Collection[str], config: Mapping[str, Any] = {}
) -> list[str]:
    """Returns the config's `ignore`, given the stored names of the float matrices and of the 4-bit layers."""
    # A tied lm_head has no tensor of its own, but is a linear layer all the same.
    heads = [
        f"{name.partition('model.embed_tokens')[0]}lm_head" for name in kept if ".model.embed_tok" in name
    ]
    names = list(dict.fromkeys([*(head for head in ("lm_head", *heads) if head not in quantized), *kept]))

    def module(name: str) -> str | None:
        return roles.side_module(name, config) or roles.experts_of(name)

    # Loaders name the insides of towers, MTP layers and experts in their own ways, so these are listed whole.
    touched = {None, *map(module, quantized)}
    wholes = {name: whole for name in names if (whole := module(name)) not in touched and whole}
    if convention != conventions.COMPRESSED_TENSORS:
        return [*names, *dict.fromkeys(f"{whole}.*" for name, whole in wholes.items() if whole != name)]
    multimodal = any(map(roles.tower_of, (*kept, *quantized)))
    moved = [name for name in names if multimodal or name in wholes or not _keeps_its_name(name)]
    patterns = [_pattern(each) for each in dict.fromkeys(wholes.get(name, name) for name in moved)]
    if multimodal and not any(map(roles.tower_of, quantized)):
        patterns.append(_ANY_TOWER)
    return [*names, *dict.fromkeys(patterns)]
