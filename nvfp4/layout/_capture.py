"""Reads a dump of registers."""

import os
from pathlib import Path

import numpy as np

from nvfp4.layout._checks import one_of, whole
from nvfp4.layout._fragment import DTYPES, Fragment, bits_of, checked_fragment
from nvfp4.reference.formats import unpack_nibbles

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray
ORDERS = ("lane", "register")

_WORD = 4  # bytes in a register
_OTHER_FORMATS = (".npz", ".pt", ".pth", ".pkl", ".safetensors", ".txt", ".csv", ".json", ".gz", ".zip")


def _read(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if is_npy:
        try:
            return np.load(path, allow_pickle=False)
        except ValueError as error:
            pickled = "allow_pickle" in str(error)
            reason = (
                "holds Python objects, which are never unpickled" if pickled else f"cannot be read ({error})"
            )
            raise ValueError(f"it {reason}; save the values again, or their bits as integers") from None
    if path.suffix.lower() == ".npy":
        raise ValueError("it has no .npy header; write it with numpy.save, or name raw bytes .bin")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"{path.suffix} files are not read; save one array as .npy, or as raw bytes")
    return np.fromfile(path, np.uint8)


def _check_dtype(array: np.ndarray, dtype: str) -> None:
    """Checks that a dump can hold `dtype`.

    Integers count as raw bits. So does void, which is how .npy keeps bfloat16 and FP8.
    """
    found = array.dtype
    bits = bits_of(dtype)
    if found.kind in "iu":
        fits = 8 * found.itemsize in (8, 32, bits)
    elif found.type is np.void:
        fits = found.names is None and 8 * found.itemsize == bits
    else:
        fits = found.newbyteorder("=") == DTYPES[dtype] and bits >= 8
    if not fits:
        raise ValueError(
            f"it holds {found.name}, but the layout holds {dtype}; give the layout the dump's dtype, "
            "or save the registers' bits as uint32"
        )


def _bytes(array: np.ndarray) -> np.ndarray:
    little = array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
    return np.ascontiguousarray(little).reshape(-1).view(np.uint8)


def _check_shape(array: np.ndarray, threads: int, registers: int, order: str) -> None:
    items = registers * _WORD // array.itemsize
    wanted = (threads, items) if order == "lane" else (registers, threads * _WORD // array.itemsize)
    if array.shape[-2:] == wanted and array.size:
        return
    if order == "lane" and array.shape[-2:] == (registers, threads):
        remedy = "if it is [register, lane], pass order='register'"
    elif order == "lane" and array.shape[-2] == threads and array.shape[-1] > items:
        stored = array.shape[-1] * array.itemsize // _WORD
        remedy = f"give the layout a larger shape, or pass registers={stored} to skip the rest"
    else:
        remedy = "check the layout and its dtype, and save registers by lane, not the matrix"
    raise ValueError(
        f"it has shape {array.shape}, but {threads} lanes of {registers} registers are "
        f"[..., {wanted[0]}, {wanted[1]}] of {array.dtype.name}; {remedy}"
    )


def _slot_count(size: int, offset: int, stride: int, length: int, slots: int | None, what: str) -> int:
    if stride < length:
        raise ValueError(
            f"slot_stride={stride} is less than a slot's {length} bytes ({what}); a slot is a whole "
            "fragment, so to space the lanes out, pass registers"
        )
    count = max((size - offset - length) // stride + 1, 1) if slots is None else whole(slots, "slots")
    if (end := offset + (count - 1) * stride + length) > size:
        raise ValueError(
            f"it has {size} bytes, but {count} x {length} ({what}) from offset {offset}, {stride} apart, "
            f"end at {end}; check the layout, offset, slot_stride and slots"
        )
    if slots is None and size not in (end, offset + count * stride):
        raise ValueError(
            f"its {size} bytes leave {size - end} over after {count} x {length} ({what}) "
            f"from offset {offset}, {stride} apart; check the layout, offset and slot_stride, "
            f"or pass slots={count} to ignore them"
        )
    return count


class Capture:
    """A dump of registers, read through its layout. It has one or more *slots*, each a whole fragment.

    In raw little-endian bytes, register r of a lane is at
    `offset + slot * slot_stride + 4 * (lane * registers + r)`. An array is [..., lane, register], of values
    or of their bits, and its leading axes are the slots. A flat one counts as raw bytes.

    Args:
        source: the path of a .npy or raw file, or bytes, or a NumPy array.
        offset: the number of bytes before the first slot.
        slot_stride: the bytes from the start of one slot to the next. By default there is no gap.
        registers: the number of registers stored for each lane. Those beyond the layout's are skipped.
        slots: the number of slots to read. By default they must fill the dump.
        order: "register" if the dump is [register, lane] instead.

    Attributes:
        layout: the layout that the dump was read through.
        values: the matrices, [slot, row, column], in the layout's dtype.
    """

    def __init__(
        self,
        source: Source,
        layout: Fragment,
        *,
        offset: int = 0,
        slot_stride: int | None = None,
        registers: int | None = None,
        slots: int | None = None,
        order: str = "lane",
    ) -> None:
        self.layout = checked_fragment(layout, "layout")
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the dump"
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | np.ndarray):
            raise TypeError(f"source is a {type(source).__name__}; pass a path, bytes or a NumPy array")
        try:
            if isinstance(source, str | os.PathLike):
                array = _read(Path(source))
            else:
                array = source if isinstance(source, np.ndarray) else np.frombuffer(source, np.uint8)
            words = self._words(array, offset, slot_stride, registers, slots, one_of(order, "order", ORDERS))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        held = words.view(np.uint8)
        held = (unpack_nibbles(held) if layout.dtype == "e2m1" else held).view(DTYPES[layout.dtype])
        self.values = held[:, *layout._holders()]

    def _words(
        self,
        array: np.ndarray,
        offset: int,
        stride: int | None,
        stored: int | None,
        slots: int | None,
        order: str,
    ) -> np.ndarray:
        """Returns the dump's 32-bit words as [slot, thread, register]."""
        threads, needed = self.layout.threads, self.layout.registers
        stored = needed if stored is None else whole(stored, "registers", least=needed)
        _check_dtype(array, self.layout.dtype)
        if array.ndim > 1:
            if offset or stride is not None:
                raise ValueError(
                    f"offset and slot_stride are for raw bytes, but it is an array of shape {array.shape}; "
                    "leave them out, or flatten it"
                )
            _check_shape(array, threads, stored, order)
        data = _bytes(array)
        length = threads * stored * _WORD
        offset = whole(offset, "offset", _WORD, least=0)
        stride = length if stride is None else whole(stride, "slot_stride", _WORD)
        count = _slot_count(len(data), offset, stride, length, slots, f"{threads} lanes x {stored} registers")
        words = np.lib.stride_tricks.sliding_window_view(data[offset:], length)[::stride][:count].copy()
        shape = (count, threads, stored) if order == "lane" else (count, stored, threads)
        words = words.view("<u4").reshape(shape)
        return np.ascontiguousarray(words if order == "lane" else words.swapaxes(1, 2))

    def __repr__(self) -> str:
        return f"<Capture of {len(self.values)} x {self.layout.name}>"
