"""The kernel of `reference.search`. A thread takes one block, and encodes it under each candidate scale.

It rounds with ordinary instructions on every card, since it runs only once for each weight.
"""

from nvfp4.cuda_kernels.common.elementwise import Block, item_index, make_load_block
from nvfp4.cuda_kernels.host.specs import QuantizeArguments, Search
from nvfp4.cuda_kernels.numerics.encoders import make_encode_block, make_quantize_block
from nvfp4.cuda_kernels.numerics.minifloats import decode_e2m1, decode_e4m3_magnitude, encode_e4m3_magnitude
from nvfp4.cuda_kernels.numerics.recipes import DEVICE_RECIPES
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.ptx.arithmetic import add, advance, divide, minimum, multiply, subtract
from nvfp4.cuda_kernels.quantize.quantize import make_recipe_global
from nvfp4.cuda_kernels.runtime.numba_glue import (
    DeviceFunction,
    device,
    f32,
    static_fold,
    static_map,
    u32,
    u64,
)
from nvfp4.reference.formats import BLOCK, E4M3_NAN
from nvfp4.reference.recipes import FLOAT32_MAX, RECIPES, arithmetic_dtype
from nvfp4.reference.search import HEADROOM, OFFSETS

# After the usual scale the oracle tries the others in rising order, so a plain loop settles ties alike.
_BELOW, _STEPS = -min(OFFSETS), len(OFFSETS)


@device
def _add_square(k: int, total: float, targets: Block, words: tuple[int, int], s: float) -> float:
    d = subtract(targets[k], multiply(decode_e2m1(u32(words[k // 8] >> 4 * (k % 8))), s))
    return add(total, multiply(d, d))


_add_squares = static_fold(BLOCK, _add_square)


def build(spec: Search, target: str) -> DeviceFunction:
    dtype = arithmetic_dtype(spec.dtype)
    global_from_amax, _, block_factor, normalize = DEVICE_RECIPES[spec.recipe](dtype, encode_e4m3_magnitude)
    quantize_block = make_quantize_block(spec.recipe, dtype, hardware_cvt=False)
    encode_block = make_encode_block(normalize, hardware_cvt=False)
    load_block = make_load_block(spec.dtype)
    remove_global = divide if RECIPES[spec.recipe].global_kind == "multiply" else multiply

    @device
    def with_headroom(amax: float) -> float:
        return global_from_amax(minimum(multiply(amax, HEADROOM), FLOAT32_MAX))

    recipe_global = make_recipe_global(with_headroom)

    @device
    def target_of(k: int, block: Block, g: float) -> float:
        return remove_global(block[k], g)

    targets_of = static_map(BLOCK, target_of)

    @device
    def search(block: Block, g: float) -> tuple[int, int, int]:
        low, high, usual = quantize_block(block, g)
        if usual == E4M3_NAN:
            return low, high, usual
        targets, best, step = targets_of(block, g), usual, u32(0)
        least = _add_squares(f32(0), targets, (low, high), decode_e4m3_magnitude(usual))
        while step < _STEPS:
            if step != _BELOW:
                scale = u32(min(max(u32(usual + step) - _BELOW, 1), E4M3_NAN - 1))
                s = decode_e4m3_magnitude(scale)
                words = encode_block(block, block_factor(s, g))
                error = _add_squares(f32(0), targets, words, s)
                if error < least:
                    (low, high), best, least = words, scale, error
            step = advance(step, 1)
        return low, high, best

    def kernel(args: QuantizeArguments) -> None:
        index, g = item_index(), recipe_global(args, 0)
        if index == 0 and args.global_out != 0:
            memory.store_float(args.global_out, g)
        if index < args.blocks:
            low, high, scale = search(load_block(args.x, index), g)
            memory.store_2(args.codes + index * u64(BLOCK // 2), low, high)
            memory.store_byte(args.scales + index, scale)

    return kernel
