"""NVFP4 to floats, eight values a thread. It also prepares quantized x for a 16-bit tensor core."""

from nvfp4.cuda_kernels.elementwise import item_index, read_scalar
from nvfp4.cuda_kernels.minifloats import decode_e2m1, decode_e4m3
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import divide, multiply
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u64
from nvfp4.cuda_kernels.specs import ITEM_BYTES, Dequantize, DequantizeArguments, has_dependent_launch


@device
def _value(i: int, codes: int, step: float) -> float:
    return multiply(decode_e2m1(codes >> (4 * i)), step)


def build(spec: Dequantize, target: str) -> DeviceFunction:
    per_vector, word_bytes = 16 // ITEM_BYTES[spec.dtype], 8 * ITEM_BYTES[spec.dtype]
    store, values = memory.store_results(spec.dtype, per_vector), static_map(per_vector, _value)
    dependent = has_dependent_launch(target)

    @device
    def store_vector(i: int, address: int, codes: int, step: float) -> None:
        store(address + u64(16 * i), values(codes >> (4 * per_vector * i), step), 0, 1)

    store_word = static_map(8 // per_vector, store_vector)

    def kernel(args: DequantizeArguments) -> None:
        if dependent:
            threads.wait_for_previous_kernel()
            threads.start_next_kernel()
        index = item_index()
        if index >= args.words:
            return
        codes = memory.load_word(args.codes + index * u64(4))
        step = decode_e4m3(memory.load_byte(args.scales + (index >> u64(1))))
        global_scale = read_scalar(args.global_pointer, args.global_value)
        if args.multiplier_out == 0:
            step = divide(step, global_scale) if args.divide else multiply(step, global_scale)
        elif index == 0:
            memory.store_float(
                args.multiplier_out, divide(1.0, global_scale) if args.divide else global_scale
            )
        store_word(args.out + index * u64(word_bytes), codes, step)

    return kernel
