"""The kernel that turns codes into floats. It also prepares quantized x for a 16-bit tensor core.

It works on *words* of eight codes.
"""

from nvfp4.cuda_kernels.common.elementwise import read_scalar, write_multipliers
from nvfp4.cuda_kernels.common.experts import expert_of
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Dequantize, DequantizeArguments
from nvfp4.cuda_kernels.numerics.minifloats import decode_e2m1, decode_e4m3, decode_e8m0
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import divide, multiply
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, static_map, u32, u64
from nvfp4.cuda_kernels.runtime.toolchain import has_dependent_launch
from nvfp4.reference.formats import E2M1, E4M3, E8M0, FORMATS, Format, look_up

Codes = tuple[int, int]  # eight codes: 64 bits of FP8, or 32 of E2M1 and a zero
Words = tuple[tuple[int, Codes, float], ...]


@device
def _e2m1_value(i: int, first: int, codes: Codes, step: float) -> float:
    return multiply(decode_e2m1(codes[0] >> (4 * (first + i))), step)


@device
def _e4m3_value(i: int, first: int, codes: Codes, step: float) -> float:
    return multiply(decode_e4m3(codes[(first + i) // 4] >> (8 * (i % 4))), step)


_CODE_DECODERS = {(E2M1, "low_first"): _e2m1_value, (E4M3, None): _e4m3_value}
_SCALE_DECODERS = {E4M3: decode_e4m3, E8M0: decode_e8m0}


def _make_load_word(form: Format) -> DeviceFunction:
    """Builds `f(i, args, first)`, which returns the index, codes and scale of a thread's word i.

    Beyond the end of the tensor it loads the last word again.
    """
    in_bytes = form.per_byte == 1
    scaled = form.scale is not None
    per_scale = form.k_unit // 8
    decode = look_up(_SCALE_DECODERS, form.scale or E8M0, "device decoder of scales")

    @device
    def load(i: int, args: DequantizeArguments, first: int) -> tuple[int, Codes, float]:
        index = min(first + u64(i) * threads.cta_threads(), args.words - u64(1))
        if in_bytes:
            codes = memory.load_2(args.codes + index * u64(8))
        else:
            codes = memory.load_word(args.codes + index * u64(4)), u32(0)
        step = decode(memory.load_byte(args.scales + index // u64(per_scale))) if scaled else f32(1)
        return index, codes, step

    return load


def _make_store_word(form: Format, dtype: str) -> DeviceFunction:
    """Builds `f(out, index, codes, step)`, which stores a word's eight values times `step` as `dtype`."""
    per_vector = 16 // ITEM_BYTES[dtype]
    word_bytes = 8 * ITEM_BYTES[dtype]
    value = look_up(_CODE_DECODERS, (form.element, form.nibble_order), "device decoder of codes")
    values = static_map(per_vector, value)
    store = memory.store_results(dtype, per_vector)

    @device
    def store_vector(i: int, out: int, index: int, codes: Codes, step: float) -> None:
        store(out + index * u64(word_bytes) + u64(16 * i), values(per_vector * i, codes, step), 0, 1)

    return static_map(8 // per_vector, store_vector)


def build(spec: Dequantize, target: str) -> DeviceFunction:
    """Builds the kernel that dequantizes one format to one dtype."""
    form = FORMATS[spec.format]
    if form.straddles_rows:
        raise NotImplementedError(f"{form.name} may end within a word, so it needs a kernel like NF4's")
    per_thread = spec.words_per_thread
    dependent = has_dependent_launch(target)
    grouped = spec.grouped
    store_word = _make_store_word(form, spec.dtype)

    @device
    def finish(i: int, args: DequantizeArguments, first: int, loaded: Words, global_scale: float) -> None:
        index, codes, step = loaded[i]
        if grouped:
            expert = expert_of(args.rows, u32(index // u64(2 * args.rows.row_blocks)))
            if expert < args.rows.experts:
                global_scale = read_scalar(args.global_pointer, args.global_value, args.global_stride, expert)
            else:
                codes, step, global_scale = (u32(0), u32(0)), f32(0), f32(1)
        if args.multiplier_out == 0:
            step = divide(step, global_scale) if args.divide else multiply(step, global_scale)
        if index == first + u64(i) * threads.cta_threads():
            store_word(args.out, index, codes, step)

    load_all = static_map(per_thread, _make_load_word(form))
    finish_all = static_map(per_thread, finish)

    def kernel(args: DequantizeArguments) -> None:
        if dependent:
            threads.lead_next_kernel()
        first = u64(threads.cta_index()) * u64(threads.cta_threads() * per_thread) + threads.thread_index()
        scale = read_scalar(args.global_pointer, args.global_value, 0, 0)
        finish_all(args, first, load_all(args, first), scale)
        if args.multiplier_out != 0:
            write_multipliers(args)

    return kernel
