"""The kernel that turns one matrix of `layouts.panels` into row-major floats, as `dequantize` gives them.

A CTA takes one chunk. Lane t of a row takes the row's block t, which it collects from all four lanes' words.
"""

from nvfp4.cuda_kernels.host.layouts.panels import SCALE_ROTATION
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Expand, ExpandArguments
from nvfp4.cuda_kernels.numerics.minifloats import decode_e2m1, decode_e4m3, decode_e8m0, decode_nf4
from nvfp4.cuda_kernels.pack.weights_fragments import CODE_MOVERS, Place, find_place, row_of, unpack_scale
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.ptx.arithmetic import divide, multiply, rotate_left
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, static_map, u32, u64
from nvfp4.reference.formats import BLOCK, E2M1, NF4, look_up

Words = tuple[int, ...]


@device
def _nvfp4_scale(strip_scales: int, half: int, block: int) -> float:
    word = rotate_left(memory.load_word(strip_scales + u64(4 * (block >> 1))), 32 - SCALE_ROTATION)
    return decode_e4m3(unpack_scale((word >> (16 * half + 8 * (block & 1))) & 0xFF))


@device
def _mxfp4_scale(strip_scales: int, half: int, block: int) -> float:
    return decode_e8m0(memory.load_byte(strip_scales + u64(2 * half + (block >> 1))))


@device
def _nf4_scale(strip_scales: int, half: int, block: int) -> float:
    return memory.load_float(strip_scales + u64(4 * half))


@device
def _no_scale(strip_scales: int, half: int, block: int) -> float:
    return f32(1)


_SCALES = {"nvfp4": _nvfp4_scale, "mxfp4": _mxfp4_scale, "fp4": _no_scale, "nf4": _nf4_scale}
_DECODERS = {E2M1: decode_e2m1, NF4: decode_nf4}


@device
def _load_word(lane: int, place: Place) -> int:
    return memory.load_word(place.codes - u64(12 * place.t) + u64(16 * lane))


_load_words = static_map(4, _load_word)


def build(spec: Expand, target: str) -> DeviceFunction:
    form, scale_bytes = spec.layout.form, spec.layout.scale_bytes
    read_scale = look_up(_SCALES, form.name, "reader of packed scales")
    decode = look_up(_DECODERS, form.element, "device decoder of codes")
    gather, high_first = CODE_MOVERS[form.element][1], form.nibble_order == "high_first"
    item_bytes, per_vector = ITEM_BYTES[spec.dtype], 16 // ITEM_BYTES[spec.dtype]
    store = memory.store_results(spec.dtype, per_vector)

    @device
    def value(i: int, first: int, words: Words, half: int, step: float) -> float:
        k = first + i
        byte = gather(u32(0), 2 * (k // 8) + half, words[k % 8 // 2])
        return multiply(decode(u32(byte >> 4 * ((k % 2) ^ high_first) & 15)), step)

    values = static_map(per_vector, value)

    @device
    def store_vector(i: int, out: int, words: Words, half: int, step: float) -> None:
        store(out + u64(16 * i), values(per_vector * i, words, half, step), 0, 1)

    store_block = static_map(BLOCK // per_vector, store_vector)

    @device
    def expand_row(half: int, args: ExpandArguments, place: Place, words: Words) -> None:
        row, k = row_of(args.paired, place.panel, place.strip, half, place.g), place.k + BLOCK * place.t
        if row < args.n and k < args.k and (half == args.part or not args.paired):
            scale = read_scale(place.scales - u64(place.t * scale_bytes), half, place.t)
            step = divide(scale, args.global_value) if args.divide else multiply(scale, args.global_value)
            store_block(args.out + u64(row * args.k + k) * u64(item_bytes), words, half, step)

    expand_rows = static_map(2, expand_row)

    def kernel(args: ExpandArguments) -> None:
        place = find_place(args, scale_bytes)
        expand_rows(args, place, _load_words(place))

    return kernel
