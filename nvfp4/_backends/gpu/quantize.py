"""The GPU side of `quantize` and `dequantize`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nvfp4._backends.gpu.memory import Memory
from nvfp4._backends.select import trusts_conversions
from nvfp4._core.interop import Origin
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.launch import elementwise as launch
from nvfp4.cuda_kernels.host.specs import Scalar
from nvfp4.reference.arrays import Array, dtype_name, on_device, to_numpy
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.quantization import Request, finite_amax, global_from_amax, tensor_of
from nvfp4.reference.tensor import QuantizedTensor, has_expert_globals


def _global_source(memory: Memory, request: Request, maxima: Array) -> tuple[Scalar, int, Any]:
    """Returns the scalar that the kernel makes its global scale from, and which of `specs.FROM_*` it is.

    The third result is the global scale to store, or None if only the kernel will know it.
    """
    if request.global_scale is not None:
        how = specs.FROM_RECIPROCAL if request.needs_reciprocal else specs.FROM_GLOBAL
        return memory.scalar(request.global_scale, "global_scale"), how, request.global_scale
    if request.amax is None:
        return Scalar(memory.pointer(maxima), 0.0, 0 if request.offsets is None else 4), specs.FROM_AMAX, None
    known = None if on_device(request.amax) else global_from_amax(request, request.amax)
    return memory.scalar(request.amax, "amax"), specs.FROM_AMAX, known


def quantize(
    memory: Memory, x: Array, origin: Origin, request: Request, check_finite: bool
) -> QuantizedTensor:
    """Quantizes a GPU array, with the hardware's conversions if the card has them and they are trusted."""
    # Only a rehearsal brings the emulator here, and that must not start a self-check.
    hardware_cvt = memory.device.index is not None and trusts_conversions(memory.device)
    return quantize_in(memory, x, origin, request, check_finite, hardware_cvt)


def quantize_in(
    memory: Memory, x: Array, origin: Origin, request: Request, check_finite: bool, hardware_cvt: bool
) -> QuantizedTensor:
    """Quantizes x in the given memory. Host x is copied in, and its result is copied out.

    `hardware_cvt` is whether to round with Blackwell's own conversions.
    """
    queue = memory.queue
    blocks = math.prod(x.shape) // BLOCK
    result = partial(memory.hand_over, origin=origin)
    if check_finite:
        memory.wait("check_finite=True")
    if request.format == "nf4":
        return _quantize_nf4(memory, x, origin, request, check_finite)
    rows = memory.rows(x.shape, request.offsets)
    searches = check_finite or (request.amax is None and request.global_scale is None)
    maxima = memory.empty((rows.experts + 1,), "float32") if searches else None
    source, how, stored = _global_source(memory, request, maxima)
    values = memory.stage(x, "x")
    dtype = dtype_name(x.dtype)
    if searches:
        search = specs.AmaxArguments(x=values, maxima=memory.pointer(maxima), blocks=blocks, rows=rows)
        launch.amax(queue, dtype, search)
    if check_finite and not np.isfinite(memory.download(maxima)[-1]):
        finite_amax(to_numpy(x), check_finite=True)  # This raises, and names the position.

    codes, scales = memory.codes_and_scales(x.shape, request.format)
    each = request.offsets is not None and (request.amax is None or request.amax.ndim == 1)
    found = memory.empty((rows.experts,) if each else (), "float32") if stored is None else None
    arguments = specs.QuantizeArguments(
        x=values,
        codes=memory.pointer(codes),
        scales=memory.pointer(scales),
        blocks=blocks,
        source_pointer=source.pointer,
        source_value=source.value,
        source_stride=source.stride,
        source=how,
        global_out=0 if found is None else memory.pointer(found),
        rows=rows,
    )
    if request.method == "search":
        launch.for_each(queue, specs.Search(dtype, request.recipe), arguments, blocks)
    else:
        launch.quantize(queue, dtype, request.recipe, hardware_cvt, arguments)
    stored = stored if found is None else result(found)
    return tensor_of(request, x.shape, result(codes), result(scales), stored)


def _quantize_nf4(
    memory: Memory, x: Array, origin: Origin, request: Request, check_finite: bool
) -> QuantizedTensor:
    codes, scales = memory.codes_and_scales(x.shape, "nf4")
    arguments = specs.Nf4Arguments(
        values=memory.stage(x, "x"),
        codes=memory.pointer(codes),
        scales=memory.pointer(scales),
        size=math.prod(x.shape),
    )
    launch.nf4(memory.queue, "quantize", dtype_name(x.dtype), arguments)
    if check_finite and np.isnan(memory.download(scales)).any():
        finite_amax(to_numpy(x), check_finite=True)
    codes, scales = (memory.hand_over(part, origin) for part in (codes, scales))
    return tensor_of(request, x.shape, codes, scales, request.global_scale)


def decode(memory: Memory, q: QuantizedTensor, dtype: str, out: int, multiplier_out: int = 0) -> Scalar:
    """Launches the kernel that writes the values of `q` to the address `out`.

    If `multiplier_out` is given, the global scales are left there as factors and not applied, so the values
    are exact. The result then describes those factors.
    """
    scale = memory.scalar(q.global_scale, "global_scale")
    codes, scales = memory.stage(q.codes, "codes"), memory.stage(q.scales, "scales")
    rows = (
        specs.Rows(experts=math.prod(q.global_scale.shape))
        if multiplier_out
        else memory.rows(q.shape, q.expert_offsets)
    )
    size = math.prod(q.shape)
    divide = q.global_kind == "divide"
    if q.format == "nf4":
        nf4_arguments = specs.Nf4Arguments(
            values=out,
            codes=codes,
            scales=scales,
            size=size,
            global_pointer=scale.pointer,
            global_value=scale.value,
            divide=divide,
        )
        launch.nf4(memory.queue, "dequantize", dtype, nf4_arguments)
    else:
        arguments = specs.DequantizeArguments(
            codes=codes,
            scales=scales,
            out=out,
            words=size // 8,
            global_pointer=scale.pointer,
            global_value=scale.value,
            global_stride=scale.stride,
            divide=divide,
            multiplier_out=multiplier_out,
            rows=rows,
        )
        launch.dequantize(memory.queue, q.format, dtype, arguments)
    return scale._replace(pointer=multiplier_out)


def dequantize(memory: Memory, q: QuantizedTensor, origin: Origin, dtype: str) -> Array:
    """Returns the values of a tensor that is on a GPU, as a new array of its library."""
    values = memory.empty(q.shape, dtype)
    if not has_expert_globals(q):
        decode(memory, q, dtype, memory.pointer(values))
        return origin.export(values)
    # The kernel takes one global scale, so each expert has a launch. Indexing a borrowed array gives views,
    # where its own library might make copies.
    parts = {"codes": q.codes, "scales": q.scales, "global_scale": q.global_scale}
    q = replace(q, **{name: memory.use(part, name) for name, part in parts.items() if on_device(part)})
    expert_bytes = math.prod(q.shape[1:]) * values.itemsize
    for expert in range(q.shape[0]):
        decode(memory, q[expert], dtype, memory.pointer(values) + expert * expert_bytes)
    return origin.export(values)
