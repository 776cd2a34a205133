"""A call that differs from an earlier one only in its addresses reuses that one's launches.

Checks and planning take several times as long as a launch, and but for overlap they depend only on what
the signature holds. Nothing here raises for bad input: whatever is not known to be good takes the full path.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from nvfp4._backends.gpu.memory import ALIGNMENT, CupyMemory, Memory, TorchMemory, extent, memory_for
from nvfp4._core.call import Call
from nvfp4._core.interop import adopt, pointer, stream_handle
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.cuda_kernels.runtime.recording import PreparedLaunch, Recorder
from nvfp4.reference.arrays import Array, dtype_name
from nvfp4.reference.operations import OPERATIONS
from nvfp4.reference.tensor import QuantizedTensor

_MAX_SIGNATURES = 256  # Each set of weights keeps this many, at about 3 KB each.
_TWO_RESULTS = {op.function for op in OPERATIONS.values() if op.results == 2}
_CONSTANTS = (type(None), int, float, str, type, np.number, np.dtype)


@dataclass(slots=True)
class Operands:
    """A call's arrays, and the signature that it shares with every call that has the same launches."""

    signature: tuple[Any, ...]
    arrays: list[Array]  # `outs` come last.
    addresses: list[int]
    outs: list[Array]


def _read_torch(array: Array) -> tuple[int, tuple[Any, ...]]:
    address = array.data_ptr()
    return address, (array.device, array.dtype, array.shape, array.stride(), address % ALIGNMENT)


def _read_cupy(array: Array) -> tuple[int, tuple[Any, ...]]:
    data = array.data
    return data.ptr, (data.device_id, array.dtype, array.shape, array.strides, data.ptr % ALIGNMENT)


@cache
def _reader(kind: type) -> Callable[[Array], tuple[int, tuple[Any, ...]]] | None:
    """Returns the function that reads such an array. A subclass has none, as it could hold more."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return _read_torch
    return _read_cupy if cupy and kind is cupy.ndarray else None


@lru_cache(maxsize=1024, typed=True)  # split_k=True is an error, though it equals 1.
def _token(*options: Any) -> object:
    """Returns an object that stands for these options. One that could change, like a tensor, is an error."""
    torch = sys.modules.get("torch")
    if not all(isinstance(option, (*_CONSTANTS, torch.dtype) if torch else _CONSTANTS) for option in options):
        raise TypeError("an option is not a constant")
    return object()


class _Repeat(NamedTuple):
    """A recorded call. Its launches' regions are the call's arrays, and then its allocations."""

    launches: list[PreparedLaunch]
    apart: list[tuple[int, int, int, int]]  # two arrays that must not overlap: their indices and their bytes
    allocations: list[tuple[tuple[int, ...], str]]  # shape and dtype: any results, and then workspaces
    results: int
    memory: type[TorchMemory | CupyMemory]


class Repeats:
    """The calls that one set of weights has run. It keeps neither them nor any caller's array alive."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._known: dict[tuple[Any, ...], _Repeat] = {}

    @staticmethod
    def read(op: str, x: Any, offsets: Any, out: Any, options: dict[str, Any]) -> Operands | None:
        """Reads the arguments of the function `op`, or returns None if no signature describes them."""
        if out is None:
            outs = []
        elif op not in _TWO_RESULTS:
            outs = [out]
        elif type(out) in (tuple, list) and len(out) == 2:
            outs = list(out)
        else:
            return None
        arrays, form = [x], None
        if type(x) is QuantizedTensor:
            scale, own = x.global_scale, x.expert_offsets
            by_value = type(scale) is np.float32
            arrays = [x.codes, x.scales] if by_value else [x.codes, x.scales, scale]
            form = x.format, x.global_kind, by_value and scale, offsets is None, own is not None and own.shape
            offsets = own if offsets is None else offsets
        if offsets is not None:
            arrays.append(offsets)
        arrays += outs

        try:
            signature, addresses = [op, form, len(outs), _token(*options.values())], []
            for array in arrays:
                kind: type = type(array)
                reader = _reader(kind)
                if reader is None:
                    return None
                address, description = reader(array)
                addresses.append(address)
                signature.append(description)
        except (
            TypeError,
            RuntimeError,
        ):  # A tensor with no address, such as a sparse one, raises the second.
            return None
        return Operands(tuple(signature), arrays, addresses, outs)

    def replay(self, operands: Operands, stream: Any) -> list[Array] | None:
        """Returns the results, or None if the call must take the full path."""
        addresses, results = operands.addresses, operands.outs
        repeat = self._known.get(operands.signature)
        if repeat is None:
            return None
        for first, second, first_bytes, second_bytes in repeat.apart:
            if -second_bytes < addresses[second] - addresses[first] < first_bytes:
                return None

        gpu = self._gpu
        handle = repeat.memory.current_stream(gpu.index) if stream is None else stream_handle(stream)
        assert handle is not None
        if repeat.allocations:
            memory = repeat.memory(gpu, handle)
            with memory.scope():
                made = [memory.empty(shape, dtype) for shape, dtype in repeat.allocations]
            addresses, results = [*addresses, *map(pointer, made)], results or made[: repeat.results]
        if gpu.is_current():
            for launch in repeat.launches:
                launch.launch(addresses, handle)
        else:
            with gpu:
                for launch in repeat.launches:
                    launch.launch(addresses, handle)
        return results

    def record(self, operands: Operands, call: Call, run: Callable[[Memory, Call], list[Any]]) -> list[Any]:
        """Runs a checked call, and keeps its launches if they are all that it takes."""
        arrays, outs = operands.arrays, operands.outs
        here = all(adopt(array, "x")[1].device == self._gpu.index for array in arrays)
        if not here or call.output.request is not None:
            return run(memory_for(call.origin, call.stream, self._gpu), call)
        memory, recorder = memory_for(call.origin, call.stream), Recorder(self._gpu)
        assert isinstance(memory, TorchMemory | CupyMemory)
        memory.queue = memory.queue._replace(device=cast(Device, recorder))
        results = run(memory, call)
        if not memory.in_place:
            return results

        made = ([] if outs else results) + memory.workspaces
        regions = [extent(array) for array in arrays + made]
        if launches := recorder.prepare(regions):
            written = range(len(arrays) - len(outs), len(arrays))
            apart = [
                (i, j, len(regions[i]), len(regions[j])) for j in written for i in range(j) if regions[i]
            ]
            allocations = [(tuple(array.shape), dtype_name(array.dtype)) for array in made]
            if len(self._known) >= _MAX_SIGNATURES:
                self._known.clear()  # This is one step, so threads need no lock.
            self._known[operands.signature] = _Repeat(
                launches, apart, allocations, call.op.results, type(memory)
            )
        return results
