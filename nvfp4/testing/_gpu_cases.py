"""Defines the cases that need a GPU: streams, graphs, and offsets beyond 32 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nvfp4._core.array_ops import zeros_beside
from nvfp4.reference.arrays import dtype_name
from nvfp4.testing._arrays import Library, mapped, overwrite
from nvfp4.testing._rules import Rules
from nvfp4.testing._trial import Trial

RULES = Rules()

_DELAY_CYCLES = 400_000_000  # a fifth of a second, which outlasts any launch
_SPIN = f"""extern "C" __global__ void spin() {{
    auto start = clock64();
    while (clock64() - start < {_DELAY_CYCLES});
}}"""


class _Stream:
    """A stream that does not wait for the default one, in CuPy or torch."""

    def __init__(self, library: Library) -> None:
        self._module = library.module
        self._cuda = library.module.cuda
        self._is_cupy = library.name == "cupy"
        self._stream = self._cuda.Stream(non_blocking=True) if self._is_cupy else self._cuda.Stream()

    def current(self) -> Any:
        return self._stream if self._is_cupy else self._cuda.stream(self._stream)

    def wait_for_device(self) -> None:
        (self._cuda.Device() if self._is_cupy else self._cuda).synchronize()

    def delay(self) -> None:
        if self._is_cupy:
            self._module.RawKernel(_SPIN, "spin")((1,), (1,), ())
        else:
            self._cuda._sleep(_DELAY_CYCLES)

    def copy(self, array: Any) -> Any:
        return array.copy() if self._is_cupy else array.clone()

    def capture(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Captures `work` in a CUDA graph, and returns its result and a function that replays the graph."""
        if not self._is_cupy:
            graph = self._cuda.CUDAGraph()
            with self._cuda.graph(graph, stream=self._stream):
                return work(), graph.replay
        with self._stream:
            self._stream.begin_capture()
            try:
                result = work()
            finally:
                graph = self._stream.end_capture()
        return result, lambda: graph.launch(self._stream)


@RULES.add("streams")
def current_stream(t: Trial) -> None:
    """The kernel runs on the current stream: after a slow producer of x, and before the result's reader."""
    x, weights = t.inputs(9, 128, 256)
    call = t.bind(weights)
    given = t.library.move(x)
    stream = _Stream(t.library)
    for _ in range(3):  # Early laps load kernels and fill memory pools, which may wait for the device.
        x = t.x(t.values(*x.shape))
        source = t.library.move(x)
        stream.wait_for_device()
        with stream.current():
            stream.delay()
            overwrite(given, source)
            got = mapped(stream.copy, call(given))
        stream.wait_for_device()
        t.judge(got, x, weights)


@RULES.add("graphs")
def graph_replay(t: Trial) -> None:
    """A captured call sees x, and any expert_offsets, as they are at each replay."""
    grouped = "expert_offsets" in t.declared.supports
    stream = _Stream(t.library)
    x, weights, offsets = t.grouped([5, 0, 15], 128, 256) if grouped else (*t.inputs(20, 128, 256), None)
    call = t.bind(weights)
    given = t.library.move(x)
    options = {"expert_offsets": t.library.move(offsets)} if grouped else {}
    stream.wait_for_device()
    with stream.current():
        call(given, **options)
    stream.wait_for_device()
    got, replay = stream.capture(lambda: call(given, **options))
    for lap in range(3):
        x = t.x(t.values(*x.shape))
        overwrite(given, t.library.move(x))
        if offsets is not None:
            offsets = np.roll(np.diff(offsets, prepend=0), 1).cumsum().astype(np.int32)
            overwrite(options["expert_offsets"], t.library.move(offsets))
        stream.wait_for_device()
        replay()
        stream.wait_for_device()
        t.judge(got, x, weights, f"in replay {lap + 1}", expert_offsets=offsets)


@RULES.add("large", when=lambda d: d.max_m is None)
def beyond_32_bits(t: Trial) -> None:
    """x has more than 2**31 values, so its last rows are out of a 32-bit index's reach."""
    x, weights = t.inputs(4, 16, 7168)
    m = t.declared.fit(299_600, 1, 1)[0]
    last = slice(-x.shape[0], None)
    small = t.library.move(x)
    large = mapped(lambda part: zeros_beside(part, (m, part.shape[1]), dtype_name(part.dtype)), small)
    overwrite(large, small, last)
    t.judge(mapped(lambda part: part[last], t.bind(weights)(large)), x, weights, f"as the last rows of {m:,}")
