"""Reads the two kinds of file in a checkpoint: JSON and safetensors.

The safetensors library vouches for each header. The bytes are read here, since it cannot give FP8 to
NumPy, and its memory map would keep every page that was read in the process.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nvfp4._checkpoints.faults import Fault, unsupported

MAX_JSON_BYTES = 100_000_000  # safetensors' own limit on a header
LENGTH_BYTES = 8
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F4": np.dtype(np.uint8),  # A header counts its values, and an array its bytes.
    "C64": np.dtype(np.complex64),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{sign.upper()}{8 * size}": np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)},
}
FLOATS = ("BF16", "F16", "F32", "F64")
AGAIN = "download or export it again"


class Entry(NamedTuple):
    """One tensor's file, dtype and shape, and the range of bytes that it takes in that file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape of the array that is read."""
        return (*self.shape[:-1], self.shape[-1] // 2) if self.dtype == "F4" else self.shape


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


class Truncated(Fault):
    """The fault of a file that is cut short after its header, which still says what it should have held."""

    header: Header
    size: int


def tensor_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * DTYPES[dtype].itemsize // (2 if dtype == "F4" else 1)


def parse_object(text: bytes, file: object, layer: str | None = None) -> dict[str, Any]:
    try:
        value = json.loads(text)  # Given bytes, it recognises byte-order marks and UTF-16.
    except (ValueError, RecursionError) as error:
        raise Fault("damaged", f"not valid JSON ({error}); correct it, or {AGAIN}", file, layer) from None
    if not isinstance(value, dict):
        raise Fault("damaged", f"the JSON is not an object; {AGAIN}", file, layer)
    return value


def read_json(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise Fault("damaged", f"{size:,} bytes is over the limit of {MAX_JSON_BYTES:,}; {AGAIN}", path)
    return parse_object(path.read_bytes(), path)


def _damaged(path: Path, reason: object) -> Fault:
    return Fault("damaged", f"the file is damaged, or is not safetensors ({reason}); {AGAIN}", path)


def _header_text(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        start = file.read(LENGTH_BYTES)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise Fault("damaged", "this is a Git LFS pointer, not the weights; run `git lfs pull`", path)
        if length > MAX_JSON_BYTES:
            raise _damaged(path, f"its header claims {length:,} bytes, over the limit of {MAX_JSON_BYTES:,}")
        if size < LENGTH_BYTES + length:
            raise Fault("truncated", f"the file is truncated at {size:,} bytes, in its header; {AGAIN}", path)
        return file.read(length)


def _check_entry(entry: Entry, base: int) -> None:
    """Raises ValueError if an entry's offsets and shape are invalid or disagree.

    The library cannot do this for a truncated file, which it refuses whole, but an audit reads what is left.
    """
    if entry.start < base or not all(type(n) is int and n >= 0 for n in (*entry.shape, *entry[-2:])):
        raise ValueError
    if entry.dtype in DTYPES and tensor_bytes(entry.dtype, entry.shape) != entry.nbytes:
        raise ValueError
    if entry.dtype == "F4" and (not entry.shape or entry.shape[-1] % 2):
        raise ValueError


def read_header(path: Path) -> Header:
    from safetensors import SafetensorError, safe_open

    size = path.stat().st_size
    text = _header_text(path, size)
    base = LENGTH_BYTES + len(text)
    entries = {}
    try:
        table = json.loads(text)
        metadata = {key: str(value) for key, value in (table.pop("__metadata__", None) or {}).items()}
        for name, info in table.items():
            start, stop = info["data_offsets"]
            entries[name] = Entry(path, info["dtype"], tuple(info["shape"]), base + start, base + stop)
            _check_entry(entries[name], base)
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise _damaged(path, "its header is not a consistent table of tensors") from None
    if (needed := max((entry.stop for entry in entries.values()), default=0)) > size:
        fault = Truncated(
            "truncated", f"the file is truncated at {size:,} of {needed:,} bytes; {AGAIN}", path
        )
        fault.header, fault.size = Header(entries, metadata), size
        raise fault
    try:
        with safe_open(path, "numpy"):
            return Header(entries, metadata)
    except SafetensorError as error:
        raise _damaged(path, error) from None


def read_tensor(name: str, entry: Entry, mapped: bool = False) -> np.ndarray:
    """Reads a tensor into a new array, or else maps it, so that only the part that is used gets read."""
    if entry.dtype not in DTYPES:
        raise unsupported(f"dtype {entry.dtype}, which {name} has,", entry.path)
    if entry.path.stat().st_size < entry.stop:
        raise Fault("truncated", f"the file is truncated within {name}; {AGAIN}", entry.path)
    if mapped and entry.nbytes:
        data = np.asarray(np.memmap(entry.path, np.uint8, "r", entry.start, entry.nbytes))
    else:
        data = np.fromfile(entry.path, np.uint8, entry.nbytes, offset=entry.start)
    return data.view(DTYPES[entry.dtype]).reshape(entry.array_shape)
