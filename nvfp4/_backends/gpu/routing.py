"""The GPU side of `moe`, apart from its GEMMs."""

import math
from dataclasses import replace
from typing import Any

from nvfp4._backends.gpu.memory import Memory, writable_in_place
from nvfp4._backends.signatures import ALIGNMENT
from nvfp4._core.interop import Origin
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.launch import elementwise as launch
from nvfp4.reference.arrays import Array, dtype_name
from nvfp4.reference.tensor import QuantizedTensor

_MAX_SLOTS = 2**31 - 256  # Slots become the rows of a GEMM.


class Router:
    """Sorts one call's slots by expert, then gathers x and combines the results in that order.

    A *slot* is one of a token's top-k choices. For host arrays, what the methods return has been copied back.

    Attributes:
        offsets: each expert's end row.
        sources: the address of each row's token, for a GEMM that gathers its own rows.
    """

    def __init__(self, memory: Memory, experts: int, origin: Origin, ids: Array) -> None:
        self._memory, self._origin = memory, origin
        self.on_host = origin.device is None
        self.rows_origin = Origin("numpy") if self.on_host else origin.inner  # Only the GEMMs read those.
        self._leading = tuple(ids.shape[:-1])
        self._tokens, self._top_k = math.prod(self._leading), ids.shape[-1]
        self.slots = slots = self._tokens * self._top_k
        if experts > specs.MAX_ROUTED_EXPERTS or slots > _MAX_SLOTS:
            raise ValueError(
                f"there are {experts} experts and {slots} choices of one, but a call takes "
                f"{specs.MAX_ROUTED_EXPERTS} and {_MAX_SLOTS}; split it"
            )
        self._rows = memory.scratch(8 * slots)
        self.sources, offsets = self._rows + 4 * slots, memory.empty((experts,), "int32")
        arguments = specs.SortArguments(
            ids=memory.stage(ids, "topk_ids"),
            rows=self._rows,
            sources=self.sources,
            offsets=memory.pointer(offsets),
            slots=slots,
            top_k=self._top_k,
            experts=experts,
        )
        launch.sort(memory.queue, ids.itemsize, arguments)
        self.offsets = memory.hand_over(offsets, self.rows_origin)
        self._end = arguments.offsets + 4 * (experts - 1)

    def _gather_rows(self, array: Array, piece_bytes: int, whole: bool) -> Array:
        """Returns a row of `array` for each slot. Only with `whole` are the rows of skipped slots written."""
        memory = self._memory
        width = array.shape[-1]
        out = memory.empty((self.slots, width), dtype_name(array.dtype))
        arguments = specs.GatherArguments(
            x=memory.stage(array, "x"),
            out=memory.pointer(out),
            rows=self._rows,
            end=0 if whole else self._end,
            tokens=self._tokens,
            top_k=self._top_k,
            pieces=width * array.itemsize // piece_bytes,
        )
        launch.gather(memory.queue, piece_bytes, arguments)
        return memory.hand_over(out, self.rows_origin)

    def gather(self, x: Any) -> Any:
        """Returns a row of x for each slot. That of a skipped slot is written only if it will be read."""
        if isinstance(x, QuantizedTensor):
            codes, scales = self._gather_rows(x.codes, 8, True), self._gather_rows(x.scales, 1, True)
            return replace(x, codes=codes, scales=scales, expert_offsets=None)
        return self._gather_rows(x, ALIGNMENT, self.on_host or x.itemsize > 2)

    def combine(self, results: Array, weights: Array, outs: list[Array] | None) -> Array:
        """Returns each token's sum of its rows of `results` times their `weights`, in `outs` if given.

        `results` is left undefined.
        """
        memory = self._memory
        n = results.shape[1]
        dtype = dtype_name(results.dtype)
        if outs is None or self.on_host:
            out = memory.empty((*self._leading, n), dtype)
        else:
            (out,) = writable_in_place(memory, outs, {"topk_weights": weights})
        aligned = (n * results.itemsize | memory.pointer(out)) % ALIGNMENT == 0
        spec = specs.Combine(
            dtype, dtype_name(weights.dtype), ALIGNMENT // results.itemsize if aligned else 1
        )
        rows = memory.stage(results, "results")
        arguments = specs.CombineArguments(
            results=rows,
            weights=memory.stage(weights, "topk_weights"),
            out=memory.pointer(out),
            rows=self._rows,
            end=self._end,
            tokens=self._tokens,
            top_k=self._top_k,
            pieces=n // spec.piece_values,
            discards=(rows | n * results.itemsize) % specs.LINE_BYTES == 0,
        )
        launch.combine(memory.queue, spec, arguments)
        return memory.deliver([out], self._origin, outs)[0]
