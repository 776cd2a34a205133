"""Fetches a checkpoint's files from a folder or from the Hugging Face hub."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from nvfp4._checkpoints.faults import Fault

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Source(ABC):
    label: str
    local: bool

    @abstractmethod
    def fetch(self, name: str) -> Path | None:
        """Returns a local path to the file, or None if there is no such file."""

    @abstractmethod
    def listing(self) -> list[str]:
        """Returns the names of the top-level files that are not hidden."""

    def describe(self, name: str) -> str:
        """Returns what a message calls the file."""
        return f"{self.label}/{name}"

    def index(self) -> Path | None:
        return self.fetch(INDEX)

    @abstractmethod
    def shards(self) -> list[str]:
        """Returns the names of the safetensors files to read if there is no index."""


class Folder(Source):
    local = True

    def __init__(self, path: Path) -> None:
        self.path, self.label = path.absolute(), str(path)

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def fetch(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def listing(self) -> list[str]:
        return sorted(p.name for p in self.path.iterdir() if p.is_file() and not p.name.startswith("."))

    def shards(self) -> list[str]:
        files = self.listing()
        shards = [name for name in files if name.endswith(".safetensors")]
        if not shards:
            pickled = any(name.endswith(_PICKLES) for name in files)
            remedy = "pickles are never opened, so save the model as safetensors"
            raise ValueError(
                f"{self.label} has no safetensors files; {remedy if pickled else 'name the folder that does'}"
            )
        for name in shards:
            if part := re.fullmatch(r"(.*)-\d+-of-(\d+)\.safetensors", name):
                found = sum(other.startswith(part[1]) and f"-of-{part[2]}." in other for other in shards)
                if found < int(part[2]):
                    detail = f"it has {found} of {int(part[2])} shards and no index; fetch the rest"
                    raise Fault("missing", detail, self.label)
        return shards


class OneFile(Folder):
    """A source that is one safetensors file or one index. The config files beside it still apply."""

    def __init__(self, path: Path) -> None:
        if path.suffix in (*_PICKLES, ".gguf"):
            kind = "GGUF" if path.suffix == ".gguf" else "a pickle"
            raise ValueError(f"{path} is {kind}, which is never opened; use the model's safetensors files")
        super().__init__(path.parent)
        self.name, self.label = path.name, str(path)

    def index(self) -> Path | None:
        return self.path / self.name if self.name.endswith(".index.json") else None

    def shards(self) -> list[str]:
        return [self.name]


class Hub(Source):
    """A model on the Hugging Face hub, each of whose files is downloaded when it is first read."""

    local = False

    def __init__(self, name: str, revision: str | None) -> None:
        self.label = name
        self._revision = revision
        self._snapshot: Path | None = None  # the cache's folder, once a file has been fetched

    def _library(self) -> Any:
        try:
            import huggingface_hub
        except ImportError:
            raise ValueError(
                f"{self.label} is not a folder, and downloading needs `pip install huggingface_hub`"
            ) from None
        return huggingface_hub

    def _failure(self, error: Exception) -> ValueError:
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        return ValueError(f"{self.label} is not a folder, and could not be downloaded: {reason}")

    def fetch(self, name: str) -> Path | None:
        hub = self._library()
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            path = Path(hub.hf_hub_download(self.label, name, revision=self._revision))
        except LocalEntryNotFoundError as error:
            # Offline, an optional file that the model lacks looks the same as one that is not cached.
            if self._snapshot and name in (INDEX, MODELOPT_CONFIG):
                return None
            raise self._failure(error) from None
        except EntryNotFoundError:
            return None
        except Exception as error:  # The hub's errors come from whichever HTTP library it uses.
            raise self._failure(error) from None
        self._snapshot = self._snapshot or path.parent
        if path.parent.parent.name == "snapshots":  # Later files must come from the same commit.
            self._revision = path.parent.name
        return path

    def listing(self) -> list[str]:
        hub = self._library()
        try:
            files = hub.list_repo_files(self.label, revision=self._revision)
        except Exception as error:
            cached = (
                f" To use only what is cached, name the folder {self._snapshot}" if self._snapshot else ""
            )
            raise ValueError(f"{self._failure(error)}{cached}") from None
        return sorted(name for name in files if "/" not in name and not name.startswith("."))

    def shards(self) -> list[str]:
        return [SINGLE]


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"path is a {type(model).__name__}; pass a folder, a file or a Hugging Face name")
    path = Path(model).expanduser()
    if model != "" and (path.is_dir() or path.is_file()):
        if revision is not None:
            raise ValueError(f"{model} is on this machine, and revision is for the hub; leave it out")
        return Folder(path) if path.is_dir() else OneFile(path)
    if isinstance(model, str) and _HUB_NAME.fullmatch(model) and path.suffix != ".safetensors":
        return Hub(model, revision)
    raise ValueError(f"{model} is neither a folder, a file, nor a Hugging Face name such as owner/model")
