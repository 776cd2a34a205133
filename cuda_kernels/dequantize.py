"""NVFP4 to floats, a word of eight codes at a time. It also prepares quantized x for a 16-bit tensor core."""

from nvfp4.cuda_kernels.elementwise import read_scalar, write_multipliers
from nvfp4.cuda_kernels.groups import expert_of
from nvfp4.cuda_kernels.minifloats import decode_e2m1, decode_e4m3
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import divide, multiply
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, static_map, u32, u64
from nvfp4.cuda_kernels.specs import ITEM_BYTES, Dequantize, DequantizeArguments, has_dependent_launch

Words = tuple[tuple[int, int, int], ...]


@device
def _value(i: int, codes: int, step: float) -> float:
    return multiply(decode_e2m1(codes >> (4 * i)), step)


@device
def _load(i: int, args: DequantizeArguments, first: int) -> tuple[int, int, int]:
    """The index, codes and scale of a thread's word i. Beyond the end it is the last word again."""
    index = min(first + u64(i) * threads.block_threads(), args.words - u64(1))
    return (
        index,
        memory.load_word(args.codes + index * u64(4)),
        memory.load_byte(args.scales + (index >> u64(1))),
    )


def _word_storer(dtype: str) -> DeviceFunction:
    per_vector, word_bytes = 16 // ITEM_BYTES[dtype], 8 * ITEM_BYTES[dtype]
    store, values = memory.store_results(dtype, per_vector), static_map(per_vector, _value)

    @device
    def store_vector(i: int, out: int, index: int, codes: int, step: float) -> None:
        store(out + index * u64(word_bytes) + u64(16 * i), values(codes >> (4 * per_vector * i), step), 0, 1)

    return static_map(8 // per_vector, store_vector)


def build(spec: Dequantize, target: str) -> DeviceFunction:
    per_thread, dependent, grouped = spec.words_per_thread, has_dependent_launch(target), spec.grouped
    store_word = _word_storer(spec.dtype)

    @device
    def finish(i: int, args: DequantizeArguments, first: int, loaded: Words, global_scale: float) -> None:
        index, codes, scale = loaded[i]
        if grouped:
            expert = expert_of(args.rows, u32(index // u64(2 * args.rows.row_blocks)))
            if expert < args.rows.experts:
                global_scale = read_scalar(args.global_pointer, args.global_value, args.global_stride, expert)
            else:
                codes, scale, global_scale = u32(0), u32(0), f32(1)
        step = decode_e4m3(scale)
        if args.multiplier_out == 0:
            step = divide(step, global_scale) if args.divide else multiply(step, global_scale)
        if index == first + u64(i) * threads.block_threads():
            store_word(args.out, index, codes, step)

    load_all, finish_all = static_map(per_thread, _load), static_map(per_thread, finish)

    def kernel(args: DequantizeArguments) -> None:
        if dependent:
            threads.follow_previous_kernel()
        first = (
            u64(threads.block_index()) * u64(threads.block_threads() * per_thread) + threads.thread_index()
        )
        scale = read_scalar(args.global_pointer, args.global_value, 0, 0)
        finish_all(args, first, load_all(args, first), scale)
        if args.multiplier_out != 0:
            write_multipliers(args)

    return kernel
