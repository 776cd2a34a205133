"""Weights on a GPU, and the calls on them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nvfp4._backends.gpu import tuned
from nvfp4._backends.gpu.memory import (
    LibraryMemory,
    Memory,
    check_device,
    extent,
    memory_for,
    overlap,
    writable_in_place,
)
from nvfp4._backends.gpu.prepare_x import fp8_tokens_of, slabs_of, tokens_of
from nvfp4._backends.select import BACKENDS
from nvfp4._backends.signatures import Repeats
from nvfp4._core.call import Call
from nvfp4._core.interop import Origin, adopt, origin_of
from nvfp4._core.weights import PackedWeights, check_scale_signs
from nvfp4.cuda_kernels.host.families import FAMILIES
from nvfp4.cuda_kernels.host.launch import gemm as launch
from nvfp4.cuda_kernels.host.launch.gemm import Results
from nvfp4.cuda_kernels.host.launch.pack import expand, repack
from nvfp4.cuda_kernels.host.layouts.slabs import FP8_FRAGMENTS
from nvfp4.cuda_kernels.host.operands import Panels, Slabs, Tokens
from nvfp4.cuda_kernels.host.planner.placement import after_any_kernel, after_our_kernel
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, Schedule, make_schedule
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.cuda_kernels.runtime.gpu import Gpu
from nvfp4.reference.adders import Summation
from nvfp4.reference.arrays import Array, on_device, to_numpy
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.fp8 import shifted, weight_shift
from nvfp4.reference.quantization import Request
from nvfp4.reference.tensor import QuantizedTensor, checked_globals, multiplier, tensor_to_numpy


def _overwrites_x(call: Call) -> bool:
    """Says whether a caller's `out` shares GPU memory with its quantized x."""
    parts = [part for part in (call.x.codes, call.x.scales, call.x.global_scale) if on_device(part)]
    outs = [out for out in call.outs or () if on_device(out)]
    return any(overlap(extent(adopt(a, "x")[0]), extent(adopt(b, "out")[0])) for a in parts for b in outs)


def _shifts(q: QuantizedTensor) -> list[int]:
    """Returns the FP8 shift of each matrix."""
    scales = to_numpy(q.scales)
    return [weight_shift(FORMATS[q.format], each) for each in (scales if scales.ndim == 3 else [scales])]


class DeviceWeights(PackedWeights):
    """Weights in a GPU backend's layout, on a real GPU or in the emulator."""

    def __init__(
        self,
        backend: str,
        device: Device,
        parts: Sequence[QuantizedTensor],
        biases: list[Any],
        compute: str | None = None,
    ) -> None:
        super().__init__(backend, device.index, parts, biases, compute)
        self._device = device
        self._card = Card(device.sms, device.bytes_per_nanosecond, device.max_cluster)
        # A subclass may give one call another schedule than the last.
        if isinstance(device, Gpu) and type(self) is DeviceWeights:
            self._repeats = Repeats()
        parts = [q if self._holds(origin_of(q)) else tensor_to_numpy(q) for q in parts]
        self._globals = [
            (checked_globals(to_numpy(q.global_scale), self.experts), q.global_kind) for q in parts
        ]
        first, second = (multiplier(*self._globals[index]) for index in (0, -1))
        (n, k), layout = self.shape[-2:], FP8_FRAGMENTS if compute else BACKENDS[backend].layout
        panels = Panels(0, n, k, self.paired, layout.holding(self.format), experts=self.experts or 0)
        if compute:
            shifts = [_shifts(q) for q in parts]
            first, second = shifted(first, shifts[0]), shifted(second, shifts[-1])
            panels = panels._replace(shifts=tuple(zip(*shifts, strict=True)))
        self.nbytes = panels.matrix_bytes * (self.experts or 1)
        self._expands = not (self.experts or compute or panels.layout.block_scaled)

        with self._memory(self._origin) as memory:
            # A library's pool reuses memory in the order of this stream. The driver's own waits for all.
            self._home = memory.queue.stream if isinstance(memory, LibraryMemory) else None
            self._packed = memory.empty((self.nbytes,), "uint8")
            self._bias = self._multipliers = None
            if self.experts:
                table = np.stack([np.broadcast_to(factor, self.experts) for factor in (first, second)], 1)
                self._multipliers = memory.upload(table)
                panels = panels._replace(expert_multipliers=memory.pointer(self._multipliers))
            else:
                panels = panels._replace(multipliers=(first.item(), second.item()))
            if any(bias is not None for bias in biases):
                absent = np.full(self.shape[:-1], -0.0, np.float32)  # Adding -0 changes no bit.
                self._bias = memory.upload(np.stack([absent if b is None else b for b in biases], -2))
                panels = panels._replace(bias=memory.pointer(self._bias))
            self._panels = panels._replace(pointer=memory.pointer(self._packed))
            sources = [(memory.stage(q.codes, "codes"), memory.stage(q.scales, "scales")) for q in parts]
            signed = memory.upload(np.zeros(1, np.int32))
            repack(memory.queue, "pack", self._panels, sources, memory.pointer(signed))
            if memory.download(signed).any():
                check_scale_signs(parts)

    def _holds(self, origin: Origin) -> bool:
        """Says whether arrays from there can be used in place."""
        return origin.device is not None and origin.device == self.device

    def _memory(self, origin: Origin) -> Memory:
        return memory_for(origin if self._holds(origin) else Origin("numpy"), None, self._device)

    def _unpack(self, origin: Origin) -> list[QuantizedTensor]:
        with self._memory(origin) as memory:
            memory.weights.append(self)
            result = partial(memory.hand_over, origin=origin)
            parts = [memory.codes_and_scales(self.shape, self.format) for _ in self._globals]
            addresses = [(memory.pointer(codes), memory.pointer(scales)) for codes, scales in parts]
            repack(memory.queue, "unpack", self._panels, addresses)
            return [
                QuantizedTensor(
                    result(codes), result(scales), global_scale, format=self.format, global_kind=kind
                )
                for (codes, scales), (global_scale, kind) in zip(parts, self._globals, strict=True)
            ]

    def _expand(self, memory: Memory, part: int, origin: Origin, dtype: str) -> list[Array]:
        memory.weights.append(self)
        values, (scale, kind) = memory.empty(self.shape, dtype), self._globals[part]
        expand(
            memory.queue, self._panels, part, scale.item(), kind == "divide", dtype, memory.pointer(values)
        )
        return [memory.hand_over(values, origin)]

    def _problem(self, m: int, x_format: str | None = None) -> Problem:
        sizes = m, self._panels.total, self.shape[-1], self._panels.experts
        return Problem(*sizes, self.format, None if self.compute else x_format, compute=self.compute)

    def _subject(self, x_format: str | None) -> tuned.Subject:
        return tuned.Subject(self._device.name, self._card, self.backend, self._problem(0, x_format))

    def _schedule(self, call: Call) -> tuple[Schedule, bool]:
        x_format, heavy = call.x.format if isinstance(call.x, QuantizedTensor) else None, False
        if call.output.request is not None:
            light = call.op.gated and launch.is_plain(call.op, call.parameters, self._panels)
            heavy = not light or self.format != "nvfp4"
        family = BACKENDS[self.backend].family_for(x_format, self.compute)
        return tuned.schedule_of(self._subject(x_format), call.m, heavy, family, call.split_k)

    def _weight_shift(self, call: Call, tile: Tile) -> int:
        """A given split keeps its bits in every release, and so do experts, whose default is `split_k=1`."""
        return 0 if call.split_k or self.experts else BACKENDS[self.backend].weight_shift(tile, self.format)

    def _summation(self, call: Call) -> Summation:
        schedule, quantized_x = self._schedule(call)[0], isinstance(call.x, QuantizedTensor)
        adder = FAMILIES[schedule.tile.family].adder(self._device.capability[0], quantized_x)
        shift = self._weight_shift(call, schedule.tile)
        return Summation(adder, schedule.k_splits, compute=self.compute, weight_shift=shift)

    def _launch(self, memory: Memory, call: Call, results: Results, schedule: Schedule | None = None) -> None:
        if not math.prod(call.out_shape):
            return
        schedule, rows = (
            schedule or self._schedule(call)[0],
            memory.rows((call.m, self.shape[-1]), call.offsets),
        )
        x: Slabs | Tokens
        if FAMILIES[schedule.tile.family].block_scaled:
            x = slabs_of(memory, call.x, schedule, rows, _overwrites_x(call))
        elif self.compute:
            x = fp8_tokens_of(memory, call.x, call.origin, rows)
        else:
            x = tokens_of(memory, call.x, call.origin)._replace(m=call.m, sources=call.sources)
        groups = launch.Groups(rows.offsets, call.fills_tail)
        # Quantized x comes from a quantizer or a GEMM, and FP8 compute has a kernel of its own before it.
        follows_ours = call.follows_gemm or self.compute or isinstance(call.x, QuantizedTensor)
        placement = (after_our_kernel if follows_ours else after_any_kernel)(self._card, schedule)
        operands, shift = (x, self._panels, results, groups), self._weight_shift(call, schedule.tile)
        launch.gemm(memory.queue, call.op, call.parameters, schedule, *operands, placement, shift)

    def _floats(self, memory: Memory, call: Call) -> list[Array]:
        if call.outs is None or call.origin.device is None:
            outs = [memory.empty(call.out_shape, call.output.dtype) for _ in range(call.op.results)]
        else:
            # Quantized x may share the results' memory, and is then copied before they are written.
            outs = writable_in_place(
                memory, call.outs, {} if isinstance(call.x, QuantizedTensor) else {"x": call.x}
            )
        self._launch(memory, call, Results(call.output.dtype, [memory.pointer(out) for out in outs]))
        return memory.deliver(outs, call.origin, call.outs)

    def _tensors(self, memory: Memory, call: Call, request: Request) -> list[QuantizedTensor]:
        pairs = [memory.codes_and_scales(call.out_shape, "nvfp4") for _ in range(call.op.results)]
        codes, scales = zip(*pairs, strict=True)
        # A Blackwell backend's self-check has covered the card's own conversions.
        hardware_cvt = self._panels.layout.block_scaled and self._device.capability >= (10, 0)
        pointers = list(map(memory.pointer, codes)), tuple(map(memory.pointer, scales))
        global_scale = memory.scalar(request.global_scale, "out_global_scale")
        self._launch(memory, call, Results("nvfp4", *pointers, request, global_scale, hardware_cvt))
        return [call.tensor(*(memory.hand_over(part, call.origin) for part in pair)) for pair in pairs]

    def _open(self, origin: Origin, stream: int | None) -> Memory:
        if origin.device is not None:
            check_device(origin, self._device, "x")
        return memory_for(origin, stream, self._device)

    def _run(self, memory: Memory, call: Call) -> list[Any]:
        memory.weights.append(self)
        request = call.output.request
        return self._floats(memory, call) if request is None else self._tensors(memory, call, request)


class PinnedWeights(DeviceWeights):
    """Weights whose every call takes one tile, for checks and tuning. `sms` overrides the card's SM count."""

    split_k = 1  # This is for calls that name none.

    def __init__(
        self,
        backend: str,
        device: Device,
        parts: Sequence[QuantizedTensor],
        tile: Tile,
        biases: list[Any] | None = None,
        sms: int | None = None,
    ) -> None:
        super().__init__(backend, device, parts, biases or [None] * len(parts), tile.compute)
        self.tile = tile
        self._card = self._card._replace(sms=sms or device.sms)

    def _schedule(self, call: Call) -> tuple[Schedule, bool]:
        return make_schedule(
            self._problem(call.m), self._card, self.tile, call.split_k or self.split_k
        ), False
