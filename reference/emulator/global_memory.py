"""Global memory that knows the bounds of every allocation and which bytes have been written."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nvfp4.reference.emulator.data import GARBAGE, UNWRITTEN, Data
from nvfp4.reference.emulator.errors import EmulationError

_REGION_BITS = 40  # Allocations lie 2**40 bytes apart, so that no overrun lands in another.


def check_alignment(addresses: np.ndarray, nbytes: int) -> None:
    if np.count_nonzero(addresses & (nbytes - 1)):
        raise EmulationError(f"misaligned {nbytes}-byte access at {addresses[addresses % nbytes != 0][0]:#x}")


def byte_addresses(addresses: np.ndarray, nbytes: int) -> np.ndarray:
    """Returns the address of each [access, byte]. The int64 `addresses` must be aligned to `nbytes`."""
    check_alignment(addresses, nbytes)
    return addresses[:, None] + np.arange(nbytes)


class Buffer:
    """An allocation. Its address is valid for as long as this object lives."""

    def __init__(self, pointer: int, data: np.ndarray, written: bool) -> None:
        self.pointer, self.data, self.written = pointer, data, np.full(len(data), written)

    def holds(self, address: int) -> bool:
        return 0 <= address - self.pointer < len(self.data)

    def describe(self, address: int) -> str:
        return f"byte {address - self.pointer} of a {len(self.data)}-byte allocation"


class GlobalMemory:
    """`find` is asked about an address that no allocation holds. It may return the host's bytes around it."""

    def __init__(self, find: Callable[[int], np.ndarray | None] = lambda address: None) -> None:
        self._find = find
        self._found: list[Buffer] = []
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self._regions = itertools.count(1)

    def _add(self, data: np.ndarray, written: bool) -> Buffer:
        region = next(self._regions)
        buffer = self._buffers[region] = Buffer(region << _REGION_BITS, data, written)
        return buffer

    def allocate(self, nbytes: int) -> Buffer:
        return self._add(np.zeros(nbytes, np.uint8), False)

    def upload(self, array: np.ndarray) -> Buffer:
        return self._add(np.frombuffer(array.tobytes(), np.uint8).copy(), True)

    def adopt(self, array: np.ndarray) -> Buffer:
        """Maps the array's own memory, from its first element to its last. No stride may be negative."""
        lowest, end = np.lib.array_utils.byte_bounds(array)
        first = np.atleast_1d(array)[(slice(1),) * max(array.ndim, 1)].reshape(-1).view(np.uint8)
        return self._add(np.lib.stride_tricks.as_strided(first, (end - lowest,), (1,)), True)

    def _buffer(self, addresses: np.ndarray) -> Buffer:
        """Returns the allocation that holds the lowest of some addresses."""
        address = int(addresses.min())
        buffer = self._buffers.get(address >> _REGION_BITS)
        if buffer and buffer.holds(address):
            return buffer
        for found in self._found:
            if found.holds(address):
                return found
        if (data := self._find(address)) is not None:
            self._found.append(Buffer(data.ctypes.data, data, True))
            return self._found[-1]
        if buffer is None:
            raise EmulationError(f"out of bounds: no allocation holds {address:#x}")
        last = addresses[addresses >> _REGION_BITS == address >> _REGION_BITS].max()
        raise EmulationError(f"out of bounds: {buffer.describe(last)}")

    def _locate(self, addresses: np.ndarray) -> list[tuple[Buffer, Any, np.ndarray]]:
        """Returns each allocation that is addressed, an index of the addresses in it, and their offsets."""
        if not addresses.size:
            return []
        buffer = self._buffer(addresses)
        if buffer.holds(int(addresses.max())):
            return [(buffer, ..., addresses - buffer.pointer)]
        parts, left = [], np.ones(addresses.shape, bool)
        while left.any():
            buffer = self._buffer(addresses[left])
            inside = left & (addresses < buffer.pointer + len(buffer.data))
            parts.append((buffer, inside, addresses[inside] - buffer.pointer))
            left &= ~inside
        return parts

    def fetch(self, addresses: np.ndarray) -> Data:
        """Returns the byte at each int64 address, and marks those that were never written."""
        values, written = np.empty(addresses.shape, np.uint8), np.empty(addresses.shape, bool)
        for buffer, inside, offsets in self._locate(addresses):
            values[inside], written[inside] = buffer.data[offsets], buffer.written[offsets]
        if np.count_nonzero(written) == written.size:
            return Data(values)
        return Data(np.where(written, values, GARBAGE), np.where(written, 0, UNWRITTEN))

    def describe(self, address: int) -> str:
        return self._buffer(np.array(address)).describe(address)

    def read(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the byte at each int64 address, and raises if any was never written."""
        data = self.fetch(addresses)
        if data.marks is not None:
            raise EmulationError(f"{self.describe(int(addresses[data.marks != 0][0]))} is uninitialised")
        return data.bytes

    def write(self, addresses: np.ndarray, values: np.ndarray, defined: bool = True) -> None:
        for buffer, inside, offsets in self._locate(addresses):
            if not buffer.data.flags.writeable:
                raise EmulationError(f"{self.describe(int(addresses[inside].min()))} is read-only")
            buffer.data[offsets], buffer.written[offsets] = values[inside], defined
