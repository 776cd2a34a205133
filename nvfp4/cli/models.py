"""Finds the float gate and up weights of a model, for the demo."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_GATE = re.compile(r"(.+)\.(gate_proj|w1|gate_up_proj)\.weight")
_UP = {"gate_proj": "up_proj", "w1": "w3"}


class Layer(NamedTuple):
    name: str
    gate: np.ndarray
    up: np.ndarray


def _from_hub(model: str) -> Callable[[str], Path | None]:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError:
        raise ValueError(
            f"{model} is not a folder, and downloading needs `pip install huggingface_hub`"
        ) from None

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(model, name))
        except Exception as error:  # the hub's errors come from whichever HTTP library it uses
            if isinstance(error, EntryNotFoundError) and (
                name == _INDEX or not isinstance(error, LocalEntryNotFoundError)
            ):
                return None
            reason = str(error).strip().splitlines()[0]
            raise ValueError(f"{model} is not a folder, and could not be downloaded: {reason}") from None

    return fetch


class _Tensors:
    """A model's tensors by name. From the hub, only the files that are read get downloaded."""

    def __init__(self, model: str) -> None:
        self._model, folder = model, Path(model).expanduser()
        if folder.is_dir():
            self._fetch = lambda name: folder / name if (folder / name).is_file() else None
            shards = sorted(path.name for path in folder.glob("*.safetensors"))
        elif folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
            raise ValueError(f"{model} is neither a folder nor a Hugging Face name such as owner/model")
        else:
            self._fetch = _from_hub(model)
            shards = [_SINGLE]
            if index := self._fetch(_INDEX):
                self.files: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
                return
        self.files = {name: shard for shard in shards for name in self._open(shard).keys()}  # noqa: SIM118

    def _open(self, shard: str) -> safe_open:
        path = self._fetch(shard)
        if path is None:
            raise ValueError(f"{self._model} has no {shard}; the demo reads only safetensors")
        try:
            return safe_open(path, "numpy")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def matrix(self, name: str) -> np.ndarray:
        if name not in self.files:
            raise ValueError(f"{self._model} has no {name}")
        shard = self._open(self.files[name])
        header = shard.get_slice(name)
        if header.get_dtype() not in ("BF16", "F16", "F32") or len(header.get_shape()) != 2:
            found = f"{header.get_dtype()} {header.get_shape()}"
            raise ValueError(
                f"{name} is {found}, not a float matrix; the demo takes a model that is not quantized"
            )
        return shard.get_tensor(name)


def mlp_layers(model: str, count: int) -> Iterator[Layer]:
    """The first `count` SwiGLU layers of a local folder or a Hugging Face model."""
    tensors = _Tensors(model)
    gates = [match for name in tensors.files if (match := _GATE.fullmatch(name))]
    if not gates:
        raise ValueError(f"{model} has no safetensors with float gate_proj, gate_up_proj or w1 weights")
    gates.sort(key=lambda match: [int(number) for number in re.findall(r"\d+", match[1])])
    for match in gates[:count]:
        prefix, kind, gate = match[1], match[2], tensors.matrix(match[0])
        if kind == "gate_up_proj":
            yield Layer(prefix, *np.split(gate, 2))
        else:
            yield Layer(prefix, gate, tensors.matrix(f"{prefix}.{_UP[kind]}.weight"))
