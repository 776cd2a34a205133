"""Turns a text file into the sequences of tokens that a model is calibrated or scored on."""

import os
import unicodedata
from pathlib import Path

import torch
from torch import Tensor

CONTEXT = 2048


def windows(path: Path, model: str, context: int = CONTEXT) -> list[Tensor]:
    """Returns the file's tokens under the tokenizer of `model`, in batches [1, at most `context`].

    Each starts with the token that begins a text, if the tokenizer adds one, since such models depend on it.
    """
    import transformers

    model = os.path.expanduser(model)
    try:
        text = unicodedata.normalize("NFC", path.expanduser().read_text("utf-8-sig")).strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}); save it as UTF-8 text") from None
    config = transformers.AutoConfig.from_pretrained(model).get_text_config()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < 2:
        raise ValueError(f"{path} has {len(ids)} tokens, but at least 2 are needed; name a longer text")
    if min(context, len(ids)) > (limit := getattr(config, "max_position_embeddings", None) or context):
        raise ValueError(f"{model} takes at most {limit} tokens at once; pass --context {limit}")
    step = context - len(start)
    return [torch.tensor([start + ids[first : first + step]]) for first in range(0, len(ids), step)]
