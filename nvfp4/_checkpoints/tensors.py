"""Reads the tensors of one layer by their suffixes, and names the layer and its file in every fault."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nvfp4._checkpoints.conventions import Convention
from nvfp4._checkpoints.faults import Fault, unsupported
from nvfp4._checkpoints.files import AGAIN, Entry, read_tensor
from nvfp4._checkpoints.store import Store
from nvfp4._checkpoints.values import Flaw


def label(suffix: str) -> str:
    """Returns what a message calls the tensor with this suffix."""
    return suffix[1:] or "the weight"


@dataclass(frozen=True)
class LayerTensors:
    """The stored tensors of one layer. The full name of each is the layer's name followed by a suffix."""

    name: str
    convention: Convention
    store: Store

    def has(self, suffix: str | None) -> bool:
        return suffix is not None and self.name + suffix in self.store

    def file(self, suffix: str | None = None) -> str:
        """Returns a message's name for the file that holds a tensor, which is the weight by default."""
        shard = self.store.shards.get(self.name + (self.convention.weight if suffix is None else suffix))
        return self.store.source.label if shard is None else self.store.source.describe(shard)

    def fault(self, kind: str, detail: str, suffix: str | None = None, expert: int | None = None) -> Fault:
        return Fault(kind, f"{detail}; {AGAIN}", self.file(suffix), self.name, expert)

    def faults(self, flaws: Iterable[Flaw], suffix: str | None) -> list[Fault]:
        return [self.fault(flaw.kind, flaw.detail, suffix, flaw.expert) for flaw in flaws]

    def entry(self, suffix: str, dtypes: tuple[str, ...] | None = None) -> Entry:
        """Returns a tensor's header entry, or raises a fault if it is missing or has none of `dtypes`."""
        if not self.has(suffix):
            raise self.fault("missing", f"{label(suffix)} is missing")
        try:
            entry = self.store.entry(self.name + suffix)
        except Fault as fault:
            raise type(fault)(fault.kind, fault.detail, fault.file, self.name) from None
        if dtypes is not None and entry.dtype not in dtypes:
            what = f"{label(suffix)} as {entry}, in place of {' or '.join(dtypes)},"
            raise unsupported(what, self.file(suffix), self.name)
        return entry

    def read(self, suffix: str, dtypes: tuple[str, ...] | None = None, mapped: bool = False) -> np.ndarray:
        return read_tensor(self.name + suffix, self.entry(suffix, dtypes), mapped)
