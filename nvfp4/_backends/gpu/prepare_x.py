"""Puts x in the form that a kernel reads: in place if it can be, or else in a workspace."""

import math
from typing import Any

from nvfp4._backends.gpu.memory import Memory
from nvfp4._backends.gpu.quantize import decode
from nvfp4._backends.signatures import ALIGNMENT
from nvfp4._core.interop import Origin, byte_strides, pointer
from nvfp4.cuda_kernels.host.launch import elementwise as launch
from nvfp4.cuda_kernels.host.launch.pack import arrange, arranged_bytes
from nvfp4.cuda_kernels.host.layouts.fp8_panels import STEP_K
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.operands import Slabs, Tokens
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.host.specs import Fp8TokensArguments, Rows, Scalar
from nvfp4.reference.arrays import Array, ceil_div, dtype_name, to_numpy
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.rounding import round_operand
from nvfp4.reference.tensor import QuantizedTensor

# A loader that gathers has 32 bits for the pitch, and 32 for a token's place in units of 16 bytes.
_MAX_PITCH, MAX_GATHERED_BYTES = 1 << 32, 1 << 36


def _multiplier_bytes(q: QuantizedTensor) -> int:
    return 4 * math.prod(q.global_scale.shape)


def slabs_of(
    memory: Memory, q: QuantizedTensor, schedule: Schedule, rows: Rows, overwritten: bool = False
) -> Slabs:
    """Returns quantized x for a block-scaled tensor core: in place, or else arranged in a workspace.

    The kernel reads NVFP4 in place if each chunk's scales are an aligned word, unless its results would
    leave x `overwritten`.
    """
    m, k, divides = math.prod(q.shape[:-1]), q.shape[-1], q.global_kind == "divide"
    scale = memory.scalar(q.global_scale, "global_scale")
    source = memory.stage(q.codes, "codes"), memory.stage(q.scales, "scales")
    if q.format == "nvfp4" and k % CHUNK_K == 0 and not overwritten:
        return Slabs(*source, m, scale, q.format, in_place=True, divides=divides)
    code_bytes, scale_bytes = arranged_bytes(schedule, k)
    codes = memory.scratch(code_bytes + scale_bytes + _multiplier_bytes(q))
    x = Slabs(
        codes, codes + code_bytes, m, scale._replace(pointer=codes + code_bytes + scale_bytes), q.format
    )
    arrange(memory.queue, schedule, source, scale, divides, rows._replace(m=m, row_blocks=k // BLOCK), x)
    return x


def tokens_of(memory: Memory, x: Any, origin: Origin) -> Tokens:
    """Returns x as 16-bit rows that 16-byte copies can read."""
    m, k = math.prod(x.shape[:-1]), x.shape[-1]
    if isinstance(x, QuantizedTensor):
        workspace = memory.scratch(2 * m * k + _multiplier_bytes(x))
        multiplier = decode(memory, x, "bfloat16", workspace, multiplier_out=workspace + 2 * m * k)
        return Tokens(workspace, m, 2 * k, "bfloat16", multiplier)
    if origin.device is None:
        x = round_operand(to_numpy(x))
    elif x.itemsize > 2:
        workspace = memory.scratch(2 * m * k)
        launch.narrow(memory.queue, dtype_name(x.dtype), memory.stage(x, "x"), workspace, m * k // BLOCK)
        return Tokens(workspace, m, 2 * k, "bfloat16")
    address, pitch = _float_rows(memory, x, origin)
    return Tokens(address, m, pitch, dtype_name(x.dtype))


def _float_rows(memory: Memory, x: Array, origin: Origin) -> tuple[int, int]:
    """Returns the address and the pitch of x's rows, after a copy if they are not contiguous and aligned."""
    row_bytes = x.shape[-1] * x.itemsize
    if origin.device is not None and x.ndim == 2:
        pitch, step = byte_strides(x)
        near = row_bytes <= pitch < _MAX_PITCH and pitch * x.shape[0] <= MAX_GATHERED_BYTES
        if step == x.itemsize and near and (pitch | pointer(x)) % ALIGNMENT == 0:
            return pointer(memory.use(x, "x")), pitch
    return memory.stage(x, "x"), row_bytes


def fp8_tokens_of(memory: Memory, x: Any, origin: Origin, rows: Rows) -> Tokens:
    """Returns x in a workspace, as `compute="fp8"` takes it."""
    m, k = math.prod(x.shape[:-1]), x.shape[-1]
    if isinstance(x, QuantizedTensor):
        dtype, source = x.format, (memory.stage(x.codes, "codes"), k)
        scale, divides = memory.scalar(x.global_scale, "global_scale"), x.global_kind == "divide"
    else:
        dtype, source, scale, divides = (
            dtype_name(x.dtype),
            _float_rows(memory, x, origin),
            Scalar(0, 1.0),
            False,
        )
    pitch = ceil_div(k, STEP_K) * STEP_K
    codes = memory.scratch(m * (pitch + 4))
    arguments = Fp8TokensArguments(
        x=source[0],
        x_pitch=source[1],
        codes=codes,
        pitch=pitch,
        scales=codes + m * pitch,
        rows=rows._replace(m=m, row_blocks=k // BLOCK),
        global_pointer=scale.pointer,
        global_value=scale.value,
        global_stride=scale.stride,
        divide=divides,
    )
    launch.fp8_tokens(memory.queue, dtype, arguments)
    return Tokens(codes, m, pitch, "fp8", scales=arguments.scales)
