"""Global memory that knows the bounds of every allocation and which bytes have been written."""

import itertools
import weakref
from collections.abc import Iterator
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


class GlobalMemory:
    def __init__(self) -> None:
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

    def _buffer(self, lowest: int, highest: int) -> Buffer:
        buffer = self._buffers.get(lowest >> _REGION_BITS)
        if buffer is None:
            raise EmulationError(f"out of bounds: no allocation holds {lowest:#x}")
        if (last := highest - buffer.pointer) >= len(buffer.data):
            raise EmulationError(f"out of bounds: byte {last} of a {len(buffer.data)}-byte allocation")
        return buffer

    def _locate(self, addresses: np.ndarray) -> Iterator[tuple[Buffer, Any, np.ndarray]]:
        """Yields each allocation that is addressed, an index of the addresses in it, and their offsets."""
        if not addresses.size:
            return
        lowest, highest = int(addresses.min()), int(addresses.max())
        if lowest >> _REGION_BITS == highest >> _REGION_BITS:
            buffer = self._buffer(lowest, highest)
            yield buffer, ..., addresses - buffer.pointer
            return
        regions = addresses >> _REGION_BITS
        for region in np.unique(regions):
            some = addresses[inside := regions == region]
            buffer = self._buffer(int(some.min()), int(some.max()))
            yield buffer, inside, some - buffer.pointer

    def fetch(self, addresses: np.ndarray) -> Data:
        """Returns the byte at each int64 address, and marks those that were never written."""
        values, written = np.empty(addresses.shape, np.uint8), np.empty(addresses.shape, bool)
        for buffer, inside, offsets in self._locate(addresses):
            values[inside], written[inside] = buffer.data[offsets], buffer.written[offsets]
        if np.count_nonzero(written) == written.size:
            return Data(values)
        return Data(np.where(written, values, GARBAGE), np.where(written, 0, UNWRITTEN))

    def describe(self, address: int) -> str:
        buffer = self._buffer(address, address)
        return f"byte {address - buffer.pointer} of a {len(buffer.data)}-byte allocation"

    def read(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the byte at each int64 address, and raises if any was never written."""
        data = self.fetch(addresses)
        if data.marks is not None:
            raise EmulationError(f"{self.describe(int(addresses[data.marks != 0][0]))} is uninitialised")
        return data.bytes

    def write(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for buffer, inside, offsets in self._locate(addresses):
            if not buffer.data.flags.writeable:
                raise EmulationError(f"{self.describe(int(addresses[inside].min()))} is read-only")
            buffer.data[offsets], buffer.written[offsets] = values[inside], True
