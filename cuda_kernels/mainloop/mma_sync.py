"""One warp's products of a stage, with 16-bit `mma.sync`. It decodes its own rows, and reads all of x."""

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.specs import Gemm
from nvfp4.cuda_kernels.mainloop.decode import Chunk, chunk_reader, steps_decoder
from nvfp4.cuda_kernels.mainloop.load_cp_async import TOKEN_BYTES, swizzled
from nvfp4.cuda_kernels.ptx import mma
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold


def stage_multiplier(spec: Gemm) -> DeviceFunction:
    """`sums = f(sums, the stage's x, this warp's panel in it, strip, lane)`."""
    tile = spec.tile
    read_chunk = chunk_reader(spec.layout, tile.strips)
    weight_bytes, chunk_bytes = spec.layout.chunk_bytes, tile.x_chunk_bytes
    decode = steps_decoder(spec.layout, spec.x_dtype, tile.strips, 1)
    multiply = mma.multiply_16_bit(spec.x_dtype, tile.tokens, tile.strips, TOKEN_BYTES)

    @device
    def multiply_step(step: int, sums: Accumulators, chunk: Chunk, x: int, lane: int) -> Accumulators:
        row = swizzled((lane & 7) + 8 * (lane >> 4), 2 * step + ((lane >> 3) & 1))
        return multiply(sums, decode(chunk, step), x + row)

    multiply_steps = static_fold(CHUNK_K // 16, multiply_step)

    @device
    def multiply_chunk(i: int, sums: Accumulators, x: int, panel: int, strip: int, lane: int) -> Accumulators:
        return multiply_steps(
            sums, read_chunk(panel + i * weight_bytes, strip, lane), x + i * chunk_bytes, lane
        )

    return static_fold(tile.chunks, multiply_chunk)
