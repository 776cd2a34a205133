"""Fetches a checkpoint's files from a folder or from the Hugging Face hub."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path, PureWindowsPath
from typing import Any

from nvfp4._checkpoints.faults import Fault
from nvfp4._checkpoints.files import AGAIN

CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG = "config.json", "hf_quant_config.json", "params.json"
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
INDEX_SUFFIX = ".index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")


def leaves_folder(name: str) -> bool:
    """Returns whether a name points outside its folder. A link may, as the hub's cache is made of links."""
    path = PureWindowsPath(name)  # A Windows path takes both kinds of slash.
    return bool(path.anchor) or ".." in path.parts


class Source(ABC):
    label: str

    @abstractmethod
    def fetch(self, name: str) -> Path | None:
        """Returns a local path to the file, or None if there is no such file."""

    @abstractmethod
    def listing(self) -> list[str]:
        """Returns the names of the top-level files that are not hidden."""

    def describe(self, name: str) -> str:
        """Returns what a message calls the file."""
        return f"{self.label}/{name}"

    def holds(self, name: str) -> bool:
        """Returns whether the file can be read without a download."""
        return False

    def require(self, name: str) -> Path:
        """Returns a local path to the file, or raises a fault if there is no such file."""
        if (path := self.fetch(name)) is None:
            raise Fault("missing", f"the file is missing; {AGAIN}", self.describe(name))
        return path

    def weight_files(self, config: dict[str, Any]) -> list[str]:
        """Returns the name of the model's index, or else the names of all its safetensors files.

        Where transformers would find a model, this is the same one.
        """
        if named := config.get("transformers_weights"):
            if not str(named).endswith((".safetensors", f".safetensors{INDEX_SUFFIX}")) or leaves_folder(
                named
            ):
                detail = f"transformers_weights is {named!r}; make it a safetensors file or index beside it"
                raise Fault("damaged", detail, self.describe(CONFIG))
            return [named]
        return next(([name] for name in (SINGLE, INDEX) if self.fetch(name)), None) or self._other_files()

    def unread(self, read: set[str]) -> list[str]:
        """Returns the safetensors files that lie beside the model's own, which are `read`."""
        return [name for name in self.listing() if name.endswith(".safetensors") and name not in read]

    def _other_files(self) -> list[str]:
        """Chooses among files that transformers does not look for, such as Mistral's and diffusers'."""
        files = self.listing()
        pickled = any(name.endswith(_PICKLES) for name in files)
        stored = [name for name in files if name.endswith(".safetensors")]
        shards = [name for name in stored if name.startswith("model-") and _SHARD.search(name)]
        indexes = [name for name in files if name.endswith(f".safetensors{INDEX_SUFFIX}")]
        if len(indexes) == 1 and not shards:
            return indexes
        shards = shards or [name for name in stored if not name.startswith("adapter_model")]
        if not shards and (pickled or not stored):
            remedy = "pickles are never opened, so save the model as safetensors"
            raise ValueError(
                f"{self.label} has no safetensors files of a model; "
                + (remedy if pickled else "name the folder that does")
            )
        for name in shards:
            if part := _SHARD.search(name):
                stem = name[: part.start()]
                found = sum(other.startswith(stem) and f"-of-{part[1]}." in other for other in shards)
                if found < int(part[1]):
                    detail = f"it has {found} of {int(part[1])} shards and no index; fetch the rest"
                    raise Fault("missing", detail, self.label)
        return shards or stored


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self.path, self.label = path.absolute(), str(path)

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def holds(self, name: str) -> bool:
        return (self.path / name).is_file()

    def fetch(self, name: str) -> Path | None:
        path = self.path / name
        if path.is_symlink() and not path.exists():
            raise Fault("missing", f"it is a link to {path.readlink()}, which is missing; {AGAIN}", path)
        return path if path.is_file() else None

    def listing(self) -> list[str]:
        files = (path for path in self.path.iterdir() if path.is_file() or not path.exists())
        return sorted(path.name for path in files if not path.name.startswith("."))


class OneFile(Folder):
    """A source that is one safetensors file or one index. The config files beside it still apply."""

    def __init__(self, path: Path) -> None:
        if path.suffix in (*_PICKLES, ".gguf"):
            kind = "GGUF" if path.suffix == ".gguf" else "a pickle"
            raise ValueError(f"{path} is {kind}, which is never opened; use the model's safetensors files")
        super().__init__(path.parent)
        self.name, self.label = path.name, str(path)

    def weight_files(self, config: dict[str, Any]) -> list[str]:
        return [self.name]

    def unread(self, read: set[str]) -> list[str]:
        return []


class Hub(Source):
    """A model on the Hugging Face hub, each of whose files is downloaded when it is first read."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.label = name
        self._revision = revision
        self._snapshot: Path | None = None  # the cache's folder, once a file has been fetched
        self._fetched: dict[str, Path] = {}

    def _library(self) -> Any:
        try:
            import huggingface_hub
        except ImportError:
            raise ValueError(
                f"{self.label} is not a folder, and downloading needs `pip install huggingface_hub`"
            ) from None
        return huggingface_hub

    def _failure(self, error: Exception) -> ValueError:
        # The hub gives its reason after a status line, or only in the error that caused this one.
        texts = dict.fromkeys(" ".join(str(each).split()) for each in (error, error.__cause__) if each)
        reason = " Cause: ".join(filter(None, texts)) or repr(error)
        return ValueError(f"{self.label} is not a folder, and could not be downloaded: {reason}")

    def fetch(self, name: str) -> Path | None:
        if name in self._fetched:
            return self._fetched[name]
        hub = self._library()
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            path = Path(hub.hf_hub_download(self.label, name, revision=self._revision))
        except LocalEntryNotFoundError as error:
            # Offline, an optional file that the model lacks looks the same as one that is not cached.
            if self._snapshot and name in (SINGLE, INDEX, MODELOPT_CONFIG):
                return None
            raise self._failure(error) from None
        except EntryNotFoundError:
            return None
        except Exception as error:  # The hub's errors come from whichever HTTP library it uses.
            raise self._failure(error) from None
        self._fetched[name] = path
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
