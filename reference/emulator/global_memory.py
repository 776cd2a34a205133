"""Global memory that knows the bounds of every allocation and which bytes have been written."""

import itertools
import weakref
from collections.abc import Iterator

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError

_REGION_BITS = 40  # allocations lie this far apart, so that no overrun lands in another


def byte_addresses(addresses: np.ndarray, nbytes: int) -> np.ndarray:
    """[accesses, nbytes] for accesses that must be aligned to their size."""
    addresses = addresses.astype(np.int64)
    if (addresses % nbytes).any():
        raise EmulationError(f"misaligned {nbytes}-byte access at {addresses[addresses % nbytes != 0][0]:#x}")
    return addresses[:, None] + np.arange(nbytes)


class Buffer:
    """An allocation. Its address is valid for as long as this object lives."""

    def __init__(self, pointer: int, nbytes: int) -> None:
        self.pointer, self.data, self.written = pointer, np.zeros(nbytes, np.uint8), np.zeros(nbytes, bool)


class GlobalMemory:
    def __init__(self) -> None:
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self._regions = itertools.count(1)

    def allocate(self, nbytes: int) -> Buffer:
        region = next(self._regions)
        buffer = self._buffers[region] = Buffer(region << _REGION_BITS, nbytes)
        return buffer

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        buffer.data[:], buffer.written[:] = np.frombuffer(array.tobytes(), np.uint8), True
        return buffer

    def _locate(self, addresses: np.ndarray) -> Iterator[tuple[Buffer, np.ndarray, np.ndarray]]:
        """For each allocation touched: it, which of the addresses, and their offsets."""
        regions, left = addresses >> _REGION_BITS, np.ones(addresses.shape, bool)
        while left.any():
            region = int(regions[left][0])
            buffer, inside = self._buffers.get(region), regions == region
            if buffer is None:
                raise EmulationError(f"out of bounds: no allocation holds {addresses[inside][0]:#x}")
            offsets = addresses[inside] - buffer.pointer
            if offsets.max() >= len(buffer.data):
                raise EmulationError(
                    f"out of bounds: byte {offsets.max()} of a {len(buffer.data)}-byte allocation"
                )
            yield buffer, inside, offsets
            left &= ~inside

    def read(self, addresses: np.ndarray) -> np.ndarray:
        """One byte for each int64 address."""
        values = np.empty(addresses.shape, np.uint8)
        for buffer, inside, offsets in self._locate(addresses):
            if not (written := buffer.written[offsets]).all():
                raise EmulationError(f"byte {offsets[written.argmin()]} of an allocation is uninitialised")
            values[inside] = buffer.data[offsets]
        return values

    def write(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for buffer, inside, offsets in self._locate(addresses):
            buffer.data[offsets], buffer.written[offsets] = values[inside], True
