"""Puts x in the form that a kernel reads: in place if it can be, or else in a workspace."""

import math
from typing import Any

from nvfp4._backends.gpu.memory import Memory
from nvfp4._backends.gpu.quantize import decode
from nvfp4._backends.signatures import ALIGNMENT
from nvfp4._core.interop import Origin, byte_strides, pointer
from nvfp4.cuda_kernels.host.launch import elementwise as launch
from nvfp4.cuda_kernels.host.launch.pack import arrange, arranged_bytes
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.operands import Slabs, Tokens
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.host.specs import Rows
from nvfp4.reference.arrays import dtype_name, to_numpy
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.rounding import round_operand
from nvfp4.reference.tensor import QuantizedTensor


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
    elif x.ndim == 2:
        pitch, step = byte_strides(x)
        if step == 2 and pitch >= 2 * k and (pitch | pointer(x)) % ALIGNMENT == 0:
            return Tokens(pointer(memory.use(x, "x")), m, pitch, dtype_name(x.dtype))
    return Tokens(memory.stage(x, "x"), m, 2 * k, dtype_name(x.dtype))
