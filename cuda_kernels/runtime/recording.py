"""Records launches as they are made, so that they can be made again on arrays at other addresses."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from nvfp4.cuda_kernels.runtime.device import Grid, TiledTensor
from nvfp4.cuda_kernels.runtime.driver import check, cu
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.cuda_kernels.runtime.kernel import Kernel, Parameters
from nvfp4.cuda_kernels.runtime.signature import TENSOR_MAP_CODE, KernelSpec, field_values


class PreparedLaunch:
    """A recorded launch. Each pointer or tensor map into one of `regions` moves with that region."""

    def __init__(
        self,
        kernel: Kernel,
        arguments: tuple[Any, ...],
        grid: Grid,
        regions: Sequence[range],
        map_addresses: dict[bytes, int],
    ) -> None:
        self._kernel, self._grid, values = kernel, grid, field_values(arguments)
        self._parameters = parameters = Parameters(kernel.layout, kernel.starts)
        kernel.layout.pack_into(parameters.values, 0, *values)
        self._words = parameters.values.cast("Q")
        # Each is the place to patch, the index of a region, and the distance from that region's start.
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[Any, int, int]] = []
        self._starts: Sequence[int] = ()  # These two are what the last launch had.
        self._stream: int | None = None
        for field, (code, value) in enumerate(zip(kernel.codes, values, strict=True)):
            if code not in ("Q", TENSOR_MAP_CODE):
                continue
            address = int(value) if code == "Q" else map_addresses[value]
            for index, region in enumerate(regions):
                if address in region:
                    source = index, address - region.start
                    if code == "Q":
                        self._pointers.append((kernel.starts[field] // 8, *source))
                    else:
                        self._maps.append((cu.CUtensorMap(parameters.pointers[field]), *source))

    def launch(self, starts: Sequence[int], stream: int) -> None:
        """Launches again, with the regions now at `starts`. The kernel's context must be current."""
        with self._parameters.lock:
            if starts != self._starts:  # In a model's loop, a pool hands out the same addresses each time.
                self._move(starts)
            if stream != self._stream:
                self._arguments = self._kernel.launch_arguments(self._parameters, self._grid, stream)
                self._stream = stream
            check(cu.cuLaunchKernelEx(*self._arguments))

    def _move(self, starts: Sequence[int]) -> None:
        words, self._starts = self._words, ()  # An interruption must not leave the old addresses on record.
        for word, region, distance in self._pointers:
            words[word] = starts[region] + distance
        for tensor_map, region, distance in self._maps:
            check(cu.cuTensorMapReplaceAddress(tensor_map, starts[region] + distance))
        self._starts = starts


class PreparedZero(NamedTuple):
    """A recorded clearing of the first words of a region."""

    region: int
    words: int

    def launch(self, starts: Sequence[int], stream: int) -> None:
        check(cu.cuMemsetD32Async(starts[self.region], 0, self.words, stream))


Prepared = PreparedLaunch | PreparedZero


class Recorder:
    """Stands in for a GPU during one call, and passes everything on to it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._steps: list[Callable[[Sequence[range]], Prepared]] = []
        self._map_addresses: dict[bytes, int] = {}
        self._only_launched = True

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._gpu, name)
        self._only_launched &= not callable(found)
        return found

    def tensor_map(self, tensor: TiledTensor) -> bytes:
        encoded = self._gpu.tensor_map(tensor)
        self._map_addresses[encoded] = tensor.pointer
        return encoded

    def launch(self, spec: KernelSpec, arguments: tuple[Any, ...], grid: Grid, stream: int) -> None:
        self._gpu.launch(spec, arguments, grid, stream)
        kernel, maps = self._gpu.kernel(spec), self._map_addresses
        self._steps.append(lambda regions: PreparedLaunch(kernel, arguments, grid, regions, maps))

    def zero(self, pointer: int, words: int, stream: int) -> None:
        self._gpu.zero(pointer, words, stream)
        self._steps.append(
            lambda regions: PreparedZero([r and r.start for r in regions].index(pointer), words)
        )

    def prepare(self, regions: Sequence[range]) -> list[Prepared]:
        """Returns the launches, or none if the call did more or if an address could mean two regions."""
        spans = sorted((region.start, region.stop) for region in regions if region)
        if not self._only_launched or any(stop > start for (_, stop), (start, _) in pairwise(spans)):
            return []
        return [prepare(regions) for prepare in self._steps]
