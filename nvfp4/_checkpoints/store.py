"""Finds a checkpoint's tensors by name, whichever files they are in."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath

import numpy as np

from nvfp4._checkpoints.faults import Fault, Lost
from nvfp4._checkpoints.files import AGAIN, Entry, Truncated, read_header, read_json, read_tensor
from nvfp4._checkpoints.sources import Source


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise Fault("damaged", f"it has no weight_map from tensors to files; {AGAIN}", path)
    # Names are checked and links are not, because the hub's cache is made of links.
    for shard in set(shards.values()):
        name = PureWindowsPath(shard)  # A Windows path takes both kinds of slash.
        if name.anchor or ".." in name.parts:
            raise Fault("damaged", f"{shard!r} points outside the folder; do not trust this index", path)
        if name.suffix != ".safetensors" or "\0" in shard:
            raise Fault("damaged", f"{shard!r} is not a safetensors file; {AGAIN}", path)
    return shards


class Store(Mapping[str, np.ndarray]):
    """A mapping from names to tensors. Each look-up reads into a new array, and no file is kept open.

    Attributes:
        shards: the name of each tensor's file.
        faults: the fault of each file that could not be read, by the file's name. Only a tolerant store
            collects these; any other raises the first.
    """

    def __init__(self, source: Source, tolerant: bool = False) -> None:
        self.source = source
        self._tolerant = tolerant
        self.faults: dict[str, Fault] = {}
        self._headers: dict[str, dict[str, Entry]] = {}
        if index := source.index():
            self.shards = _read_index(index)
            for shard in sorted(set(self.shards.values())):
                if tolerant or (source.local and source.fetch(shard)):
                    self._header(shard)
            return
        self.shards = {}
        for shard in source.shards():
            for name in self._header(shard):
                if (first := self.shards.setdefault(name, shard)) != shard:
                    detail = f"{name} is in both {first} and {shard}; open one file, or move the other away"
                    raise Fault("damaged", detail, source.label)

    def _header(self, shard: str) -> dict[str, Entry]:
        if shard not in self._headers:
            try:
                if (path := self.source.fetch(shard)) is None:
                    detail = f"the file is missing, and only safetensors are read; {AGAIN}"
                    raise Fault("missing", detail, self.source.describe(shard))
                self._headers[shard] = read_header(path)
            except Fault as fault:
                if not self._tolerant:
                    raise
                self.faults[shard] = fault
                self._headers[shard] = fault.entries if isinstance(fault, Truncated) else {}
        return self._headers[shard]

    def entry(self, name: str) -> Entry:
        if name not in self.shards:
            raise KeyError(f"{self.source.label} has no tensor {name!r}")
        shard = self.shards[name]
        entry = self._header(shard).get(name)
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
