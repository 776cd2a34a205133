"""Weights on a GPU, and the calls on them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nvfp4._backends import BACKENDS
from nvfp4._call import Call
from nvfp4._gpu_quantize import decode
from nvfp4._interop import Origin, adopt, byte_strides, origin_of, pointer
from nvfp4._memory import ALIGNMENT, Memory, check_device, is_contiguous, memory_for
from nvfp4._weights import PackedWeights, check_scale_signs
from nvfp4.cuda_kernels import launch, planner
from nvfp4.cuda_kernels.launch import Panels, Slabs, Tokens
from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.cuda_kernels.tiles.base import BlockScaledTile, Tile
from nvfp4.reference.adders import Summation
from nvfp4.reference.arrays import Array, dtype_name, to_numpy
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.rounding import round_operand
from nvfp4.reference.tensor import QuantizedTensor, checked_global, multiplier, tensor_to_numpy


class DeviceWeights(PackedWeights):
    def __init__(
        self, backend: str, device: Device, parts: Sequence[QuantizedTensor], biases: list[Any]
    ) -> None:
        super().__init__(backend, device.index, parts, biases)
        self._device, self._card = device, planner.Card(device.sms, device.bytes_per_nanosecond)
        self._globals = [(checked_global(to_numpy(q.global_scale)), q.global_kind) for q in parts]
        parts = [q if self._holds(origin_of(q)) else tensor_to_numpy(q) for q in parts]
        multipliers = [float(multiplier(*stored)) for stored in self._globals]
        n, k = self.shape
        panels = Panels(0, n, k, self.paired, BACKENDS[backend].layout, (multipliers[0], multipliers[-1]))
        self.nbytes = panels.nbytes

        memory = self._memory(self._origin)
        with memory.scope():
            self._packed, self._bias = memory.empty((self.nbytes,), "uint8"), None
            if any(bias is not None for bias in biases):
                absent = np.full(n, -0.0, np.float32)  # adding it changes no bit
                self._bias = memory.upload(np.stack([absent if b is None else b for b in biases]))
                panels = panels._replace(bias=memory.pointer(self._bias))
            self._panels = panels._replace(pointer=memory.pointer(self._packed))
            sources = [(memory.stage(q.codes, "codes"), memory.stage(q.scales, "scales")) for q in parts]
            signed = memory.upload(np.zeros(1, np.int32))
            launch.repack(memory.queue, "pack", self._panels, sources, memory.pointer(signed))
            if memory.download(signed).any():
                check_scale_signs(parts)

    def _holds(self, origin: Origin) -> bool:
        """Whether arrays from there can be used in place."""
        return origin.device is not None and origin.device == self.device

    def _memory(self, origin: Origin) -> Memory:
        return memory_for(origin if self._holds(origin) else Origin("numpy"), None, self._device)

    def _unpack(self, origin: Origin) -> list[QuantizedTensor]:
        memory, (n, k) = self._memory(origin), self.shape

        def result(array: Array) -> Array:
            if self._holds(origin):
                return origin.export(array)
            return origin.from_numpy(memory.download(array))

        with memory.scope():
            parts = [
                [memory.empty((n, k // per_byte), "uint8") for per_byte in (2, BLOCK)] for _ in self._globals
            ]
            addresses = [(memory.pointer(codes), memory.pointer(scales)) for codes, scales in parts]
            launch.repack(memory.queue, "unpack", self._panels, addresses)
            return [
                QuantizedTensor(result(codes), result(scales), global_scale, global_kind=kind)
                for (codes, scales), (global_scale, kind) in zip(parts, self._globals, strict=True)
            ]

    def _problem(self, m: int) -> planner.Problem:
        return planner.Problem(m, self._panels.total, self.shape[1])

    def _schedule(self, call: Call) -> planner.Schedule:
        # Block-scaled tensor cores take no 16-bit operand.
        portable = self._panels.layout.native and not isinstance(call.x, QuantizedTensor)
        kernel = "sm80" if portable else self.backend
        return planner.choose_schedule(self._problem(call.m), self._card, kernel, call.split_k)

    def _summation(self, call: Call) -> Summation:
        schedule, generation = self._schedule(call), self._device.capability[0]
        decodes_x = isinstance(call.x, QuantizedTensor) and not isinstance(schedule.tile, BlockScaledTile)
        adder = "ampere" if generation < 9 else "hopper" if generation == 9 or decodes_x else "blackwell"
        return Summation(adder, schedule.k_splits)

    def _run(self, call: Call) -> list[Array]:
        memory, on_host = memory_for(call.origin, call.stream, self._device), call.origin.device is None
        if not on_host:
            check_device(call.origin, self._device, "x")
        with memory.scope():
            if call.outs is None or on_host:
                outs = [memory.empty(call.out_shape, call.out_dtype) for _ in range(call.results)]
            else:
                outs = _writable_in_place(memory, call)
            if math.prod(call.out_shape):
                schedule = self._schedule(call)
                native = isinstance(schedule.tile, BlockScaledTile)
                x = _slabs(memory, call, schedule) if native else _tokens(memory, call)
                addresses = [memory.pointer(out) for out in outs]
                launch.matmul(
                    memory.queue, call.op, schedule, x, self._panels, addresses, call.out_dtype, call.gating
                )
            if on_host:
                return call.deliver([memory.download(out) for out in outs])
            return call.outs or [call.origin.export(out) for out in outs]


class PinnedWeights(DeviceWeights):
    """For checks and tuning: every call takes this tile, on a card of `sms` SMs if that is given."""

    def __init__(
        self,
        backend: str,
        device: Device,
        parts: Sequence[QuantizedTensor],
        tile: Tile,
        biases: list[Any] | None = None,
        sms: int | None = None,
    ) -> None:
        super().__init__(backend, device, parts, biases or [None] * len(parts))
        self.tile, self._card = tile, self._card._replace(sms=sms or device.sms)

    def _schedule(self, call: Call) -> planner.Schedule:
        return planner.make_schedule(self._problem(call.m), self._card, self.tile, call.split_k or 1)


def _slabs(memory: Memory, call: Call, schedule: planner.Schedule) -> Slabs:
    """Quantized x as a block-scaled tensor core reads it."""
    q, k = call.x, call.x.shape[-1]
    code_bytes, scale_bytes = launch.arranged_bytes(schedule, k)
    codes = memory.scratch(code_bytes + scale_bytes + 4)
    x = Slabs(codes, codes + code_bytes, call.m, multiplier=codes + code_bytes + scale_bytes)
    source = memory.stage(q.codes, "codes"), memory.stage(q.scales, "scales")
    launch.arrange(
        memory.queue, schedule, source, k, memory.scalar(q.global_scale, "global_scale"), q.global_kind, x
    )
    return x


def _tokens(memory: Memory, call: Call) -> Tokens:
    """x as 16-bit rows that 16-byte copies can read."""
    x, m, k = call.x, call.m, call.x.shape[-1]
    if isinstance(x, QuantizedTensor):
        workspace = memory.scratch(2 * m * k + 4)
        decode(memory, x, "bfloat16", workspace, multiplier_out=workspace + 2 * m * k)
        return Tokens(workspace, m, 2 * k, "bfloat16", multiplier=workspace + 2 * m * k)
    if call.origin.device is None:
        x = round_operand(to_numpy(x))
    elif x.itemsize > 2:
        workspace = memory.scratch(2 * m * k)
        launch.narrow(memory.queue, dtype_name(x.dtype), memory.stage(x, "x"), workspace, m * k // BLOCK)
        return Tokens(workspace, m, 2 * k, "bfloat16")
    elif x.ndim == 2:
        pitch, step = byte_strides(x)
        if step == 2 and pitch >= 2 * k and (pitch | pointer(x)) % ALIGNMENT == 0:
            return Tokens(pointer(x), m, pitch, dtype_name(x.dtype))
    return Tokens(memory.stage(x, "x"), m, 2 * k, dtype_name(x.dtype))


def _extent(array: Array) -> range:
    """The addresses that a non-empty GPU array spans."""
    reach = [stride * (size - 1) for stride, size in zip(byte_strides(array), array.shape, strict=True)]
    start = pointer(array)
    return range(
        start + sum(r for r in reach if r < 0), start + sum(r for r in reach if r > 0) + array.itemsize
    )


def _writable_in_place(memory: Memory, call: Call) -> list[Array]:
    outs: list[Array] = []
    # Quantized x is copied before the first result is written, so it may share their memory.
    others = [] if isinstance(call.x, QuantizedTensor) else [call.x]
    for given in call.outs or ():
        out, origin = adopt(given, "out")
        check_device(origin, memory.queue.device, "out")
        if not is_contiguous(out) or pointer(out) % out.itemsize:
            raise ValueError(
                f"out has strides of {byte_strides(out)} bytes, but on a GPU it must be contiguous "
                "and aligned to its dtype; pass a new array and copy from it"
            )
        if math.prod(call.out_shape):
            mine = _extent(out)
            if any(mine.start < span.stop and span.start < mine.stop for span in map(_extent, others + outs)):
                raise ValueError("out overlaps x or the other result; give it its own memory")
        outs.append(out)
    return outs
