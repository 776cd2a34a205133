"""Bytes on their way between memories and registers, with a record of which are uninitialised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

UNWRITTEN = -1  # This marks a byte that was never written. A read puts its own number in the data it returns.
GARBAGE = 0xFF  # what unwritten bytes hold


@dataclass(slots=True)
class Data:
    """An array of bytes, with marks that say which of them are uninitialised.

    `marks` is None if every byte is initialised. Otherwise it holds 0 for an initialised byte, and for any
    other the number of the uninitialised read that it stems from.
    """

    bytes: np.ndarray
    marks: np.ndarray | None = None

    @classmethod
    def marked(cls, values: np.ndarray, marks: np.ndarray) -> "Data":
        return cls(values, marks if np.count_nonzero(marks) else None)

    def __getitem__(self, index: Any) -> "Data":
        return self.rearranged(lambda array: array[index])

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Data":
        return (
            Data(move(self.bytes)) if self.marks is None else Data.marked(move(self.bytes), move(self.marks))
        )

    def placed(self, shape: tuple[int, ...], index: Any) -> "Data":
        """Returns an array of this shape that has the data at `index`, and zeros elsewhere."""

        def place(array: np.ndarray) -> np.ndarray:
            whole = np.zeros(shape, array.dtype)
            whole[index] = array
            return whole

        return self.rearranged(place)

    def nibbles(self) -> "Data":
        """Splits each byte along the last axis into two, with the low nibble first."""
        both = np.stack([self.bytes & 15, self.bytes >> 4], -1).reshape(*self.bytes.shape[:-1], -1)
        return Data(both, None if self.marks is None else self.marks.repeat(2, -1))

    def filled(self, byte: int) -> np.ndarray:
        return self.bytes if self.marks is None else np.where(self.marks != 0, np.uint8(byte), self.bytes)

    @property
    def origin(self) -> int:
        return 0 if self.marks is None else int(self.marks.max())


def concatenate(parts: Sequence[Data]) -> Data:
    values = np.concatenate([part.bytes for part in parts])
    if all(part.marks is None for part in parts):
        return Data(values)
    marks = [np.zeros(part.bytes.shape, np.int32) if part.marks is None else part.marks for part in parts]
    return Data(values, np.concatenate(marks))


def trace_product(product: Callable[..., np.ndarray], operands: Sequence[Data]) -> Data:
    """Runs a float32 matrix product, and returns its bytes as [..., 4] with their marks.

    An output counts as uninitialised if it changes when the operands' uninitialised bytes go from all zeros
    to all ones, which is NaN in every format that has one.
    """
    result = product(*(operand.filled(0xFF) for operand in operands)).view(np.uint32)
    data = Data(np.ascontiguousarray(result)[..., None].view(np.uint8))
    if origin := max(operand.origin for operand in operands):
        changed = result != product(*(operand.filled(0) for operand in operands)).view(np.uint32)
        return Data.marked(data.bytes, np.repeat(changed[..., None], 4, -1) * np.int32(origin))
    return data
