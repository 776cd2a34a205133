"""Writes safetensors shards a tensor at a time. The library's own writer needs a whole shard in memory."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nvfp4._checkpoints.files import DTYPES, LENGTH_BYTES, Entry, tensor_bytes
from nvfp4._checkpoints.sources import INDEX, SINGLE


class Slot(NamedTuple):
    """The name, dtype and shape of a tensor that is to be written."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.dtype, self.shape)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8", newline="\n")


def _write_header(path: Path, slots: Sequence[Slot]) -> dict[str, Entry]:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    # With the widest dtypes first, every tensor is aligned.
    for slot in sorted(slots, key=lambda slot: (-DTYPES[slot.dtype].itemsize, slot.name)):
        span = offset, offset + slot.nbytes
        header[slot.name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    base = LENGTH_BYTES + len(text)
    return {
        name: Entry(path, dtype, shape, *(base + end for end in header[name]["data_offsets"]))
        for name, dtype, shape in slots
    }


class Writer:
    """Writes the headers and the index when it is constructed, and then takes the tensors in any order."""

    def __init__(self, folder: Path, shards: Sequence[Sequence[Slot]]) -> None:
        self._unwritten: dict[str, Entry] = {}
        for number, slots in enumerate(shards, 1):
            name = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            self._unwritten |= _write_header(folder / name, slots)
        if len(shards) > 1:
            size = sum(slot.nbytes for slots in shards for slot in slots)
            places = {name: entry.path.name for name, entry in sorted(self._unwritten.items())}
            write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})

    def write(self, name: str, values: np.ndarray) -> None:
        entry = self._unwritten.pop(name)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if data.size != entry.stop - entry.start:
            raise RuntimeError(f"{name} came to {data.size} bytes, but was planned as {entry}")
        with entry.path.open("r+b") as file:
            file.seek(entry.start)
            file.write(data.data)

    def check_complete(self) -> None:
        if self._unwritten:
            raise RuntimeError(f"{next(iter(self._unwritten))} was planned, but never written")
