"""Finds a checkpoint's tensors by name, whichever files they are in."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from nvfp4._checkpoints.faults import Fault, Lost
from nvfp4._checkpoints.files import AGAIN, Entry, Header, Truncated, read_header, read_json, read_tensor
from nvfp4._checkpoints.sources import INDEX_SUFFIX, Source, leaves_folder


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise Fault("damaged", f"it has no weight_map from tensors to files; {AGAIN}", path)
    for shard in set(shards.values()):
        if leaves_folder(shard):
            raise Fault("damaged", f"{shard!r} points outside the folder; do not trust this index", path)
        if not shard.endswith(".safetensors") or "\0" in shard:
            raise Fault("damaged", f"{shard!r} is not a safetensors file; {AGAIN}", path)
    return shards


class Store(Mapping[str, np.ndarray]):
    """A mapping from names to tensors. Each look-up reads into a new array, and no file is kept open.

    Attributes:
        shards: the name of each tensor's file.
        faults: the fault of each file that could not be read, by the file's name. Only a tolerant store
            collects these; any other raises the first.
    """

    def __init__(self, source: Source, files: list[str], tolerant: bool = False, lazy: bool = True) -> None:
        """`files` is one index, or else every shard. A lazy store downloads a shard when it is first read."""
        self.source = source
        self._tolerant = tolerant
        self.faults: dict[str, Fault] = {}
        self._headers: dict[str, Header] = {}
        self.shards: dict[str, str] = {}
        if files[0].endswith(INDEX_SUFFIX):
            self.shards = _read_index(source.require(files[0]))
            for shard in sorted(set(self.shards.values())):
                if tolerant or not lazy or source.holds(shard):
                    self._header(shard)
            return
        for shard in files:
            for name in self._header(shard).entries:
                if (first := self.shards[name]) != shard:
                    detail = f"{name} is in both {first} and {shard}; open one file, or move the other away"
                    raise Fault("damaged", detail, source.label)

    @property
    def files(self) -> set[str]:
        """The names of the safetensors files that belong to the model."""
        return {*self.shards.values(), *self._headers}

    def _header(self, shard: str) -> Header:
        if shard not in self._headers:
            try:
                header = read_header(self.source.require(shard))
            except Fault as fault:
                if not self._tolerant:
                    raise
                self.faults[shard] = fault
                header = fault.header if isinstance(fault, Truncated) else Header({}, {})
            self._headers[shard] = header
            # transformers loads all that a shard holds, whether or not the index lists it.
            if unlisted := {name: shard for name in header.entries if name not in self.shards}:
                self.shards = self.shards | unlisted  # A caller may be iterating over the old one.
        return self._headers[shard]

    def metadata(self, name: str) -> dict[str, str]:
        """Returns the metadata in the header of the file that holds a tensor."""
        return self._header(self.shards[name]).metadata

    def entry(self, name: str) -> Entry:
        if name not in self.shards:
            raise KeyError(f"{self.source.label} has no tensor {name!r}")
        shard = self.shards[name]
        entry = self._header(shard).entries.get(name)
        fault = self.faults.get(shard)
        if fault and not (isinstance(fault, Truncated) and entry and entry.stop <= fault.size):
            raise Lost(fault.kind, f"{name} is lost, since the file is {fault.kind}; {AGAIN}", fault.file)
        if entry is None:
            detail = f"{name} is missing, though the index puts it here; {AGAIN}"
            raise Fault("missing", detail, self.source.describe(shard))
        return entry

    def __getitem__(self, name: str) -> np.ndarray:
        return read_tensor(name, self.entry(name))

    def __contains__(self, name: object) -> bool:
        return name in self.shards

    def __iter__(self) -> Iterator[str]:
        return iter(self.shards)

    def __len__(self) -> int:
        return len(self.shards)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self.source.label}>"
