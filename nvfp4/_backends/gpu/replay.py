"""A call that differs from an earlier one only in its addresses reuses that one's launches.

Checks and planning take several times as long as a launch, and but for overlap they depend only on what the
signature holds.
"""

from collections.abc import Callable
from itertools import accumulate
from operator import call
from typing import Any, NamedTuple, cast

from nvfp4._backends.gpu.memory import LibraryMemory, extent, protect
from nvfp4._backends.signatures import Arguments
from nvfp4._core.interop import pointer, stream_handle
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.cuda_kernels.runtime.recording import Prepared, Recorder
from nvfp4.reference.arrays import Array, ceil_div, dtype_name, on_device
from nvfp4.reference.tensor import QuantizedTensor

_WORKSPACE_ALIGNMENT = 512  # Each workspace would have this from torch's or CuPy's allocator.


class _Quantized(NamedTuple):
    """How to put a QuantizedTensor together again. Its checks have passed already."""

    constants: dict[str, Any]
    arrays: dict[str, int]  # the other fields, as indices among a call's arrays

    def build(self, arrays: list[Array]) -> QuantizedTensor:
        q = object.__new__(QuantizedTensor)
        vars(q).update(self.constants, **{field: arrays[index] for field, index in self.arrays.items()})
        return q


class Recording(NamedTuple):
    """A recorded call. Its launches' regions are the call's arrays, its new results and its workspaces.

    Attributes:
        apart: the pairs of arrays that must not overlap, as their two indices and their two sizes.
        allocators: they make each new result, and then one array for all workspaces.
        workspaces: where each begins in that array.
        results: each one's index among the arrays, or those of its parts.
        needs_no_care: whether the weights' memory is safe on the default stream, which no graph captures.
    """

    gpu: Gpu
    memory: type[LibraryMemory]
    launches: list[Prepared]
    apart: list[tuple[int, int, int, int]]
    allocators: list[Callable[[], Array]]
    workspaces: list[int]
    results: list[int | _Quantized]
    needs_no_care: bool

    def replay(self, arguments: Arguments, weights: tuple[Any, ...], given_stream: Any) -> list[Any] | None:
        """Returns the results, or None if the call must be checked in full."""
        gpu, kind, launches, apart, allocators, workspaces, results, needs_no_care = self
        given, addresses = arguments.arrays, arguments.addresses
        for first, second, first_bytes, second_bytes in apart:
            if -second_bytes < addresses[second] - addresses[first] < first_bytes:
                return None
        current = kind.current_stream(gpu.index)
        stream = current if given_stream is None else cast(int, stream_handle(given_stream))
        if stream == current:
            made = [*map(call, allocators)]
        else:
            gpu.follow(stream, current)
            with kind.scope(gpu.index, stream, current):
                made = [*map(call, allocators)]

        arrays, addresses = given + made, [*addresses, *map(kind.address, made)]
        if workspaces:
            start = addresses.pop()
            addresses += [start + distance for distance in workspaces]
        try:
            if gpu.is_current():
                for launch in launches:
                    launch.launch(addresses, stream)
            else:
                with gpu:
                    for launch in launches:
                        launch.launch(addresses, stream)
        finally:
            if stream or current or not needs_no_care:
                lent, pooled = given if stream != current else (), arrays if kind.ignores_graphs else ()
                protect(gpu, stream, weights, lent, pooled)
        return [arrays[each] if type(each) is int else each.build(arrays) for each in results]  # type: ignore[union-attr]


def _identity(array: Array) -> tuple[Any, ...]:
    """Returns what an array shares with a view of all of it, such as a check may have made."""
    return pointer(array), tuple(array.shape), array.dtype


def _arrays_in(result: Any) -> dict[str, Array]:
    fields = vars(result) if isinstance(result, QuantizedTensor) else {"": result}
    return {name: value for name, value in fields.items() if on_device(value)}


def _recipe(result: Any, places: dict[tuple[Any, ...], int]) -> int | _Quantized:
    arrays = {name: places[_identity(array)] for name, array in _arrays_in(result).items()}
    if not isinstance(result, QuantizedTensor):
        return arrays[""]
    return _Quantized({name: value for name, value in vars(result).items() if name not in arrays}, arrays)


def _prepare(
    memory: LibraryMemory, recorder: Recorder, arguments: Arguments, results: list[Any]
) -> Recording | None:
    given = arguments.arrays
    returned = {_identity(array) for result in results for array in _arrays_in(result).values()}
    new = [array for array in memory.made if _identity(array) in returned]
    workspaces = [array for array in memory.made if _identity(array) not in returned]
    places = {_identity(array): index for index, array in enumerate(given + new)}
    regions = [extent(array) for array in given + new + workspaces]
    launches = recorder.prepare(regions)
    if not launches or not returned <= places.keys():
        return None

    written = range(len(given) - arguments.outs, len(given))
    apart = [(i, j, len(regions[i]), len(regions[j])) for j in written for i in range(j) if regions[i]]
    sizes = (ceil_div(array.nbytes, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT for array in workspaces)
    *starts, end = accumulate(sizes, initial=0)
    forms = [(tuple(array.shape), dtype_name(array.dtype)) for array in new]
    forms += [((end,), "uint8")] if workspaces else []
    allocators = [memory.allocator(memory.gpu.index, *form) for form in forms]
    recipes = [_recipe(result, places) for result in results]
    needs_no_care = not any(w._home for w in memory.weights)
    return Recording(memory.gpu, type(memory), launches, apart, allocators, starts, recipes, needs_no_care)


def record(
    memory: LibraryMemory, work: Callable[[Any], list[Any]], arguments: Arguments
) -> tuple[list[Any], Recording | None]:
    """Runs a checked call. Returns its results, and its recording if launches were all that it took."""
    recorder = Recorder(memory.gpu)
    memory.queue = memory.queue._replace(device=cast(Device, recorder))
    with memory:
        results = work(memory)
    # The values of an array on the host have gone into the launches.
    repeatable = memory.in_place and all(map(on_device, arguments.arrays))
    return results, _prepare(memory, recorder, arguments, results) if repeatable else None
