"""One warp's products of a stage, with 16-bit `mma.sync`. It decodes its own rows, and reads all of x."""

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.specs import Gemm
from nvfp4.cuda_kernels.mainloop.decode import Chunk, make_decode_steps, make_read_chunk
from nvfp4.cuda_kernels.mainloop.load_cp_async import TOKEN_BYTES, swizzled
from nvfp4.cuda_kernels.mainloop.pipeline import Stage
from nvfp4.cuda_kernels.mainloop.synchronous import MultiplyStage
from nvfp4.cuda_kernels.ptx import mma
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import device, static_fold


def make_multiply_stage(spec: Gemm) -> MultiplyStage:
    tile = spec.tile
    weight_bytes, x_bytes = spec.layout.chunk_bytes, tile.x_chunk_bytes
    read_chunk = make_read_chunk(spec.layout, tile.strips)
    decode = make_decode_steps(spec.layout, spec.x_dtype, tile.strips, 1, spec.decoder, spec.one_multiply)
    multiply = mma.multiply_16_bit(spec.x_dtype, tile.tokens, tile.strips, TOKEN_BYTES)

    @device
    def multiply_step(step: int, acc: Accumulators, chunk: Chunk, x: int, lane: int) -> Accumulators:
        row = swizzled((lane & 7) + 8 * (lane >> 4), 2 * step + ((lane >> 3) & 1))
        return multiply(acc, decode(chunk, step), x + row)

    multiply_steps = static_fold(CHUNK_K // 16, multiply_step)

    @device
    def multiply_chunk(i: int, acc: Accumulators, stage: Stage, lane: int) -> Accumulators:
        chunk = read_chunk(stage.panel + i * weight_bytes, stage.strip, lane)
        return multiply_steps(acc, chunk, stage.x + i * x_bytes, lane)

    return static_fold(tile.chunks, multiply_chunk)
