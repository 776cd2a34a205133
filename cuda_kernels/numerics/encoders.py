"""The device forms of `reference.encoders`, in which a thread takes 16 values. NF4 has its own kernels."""

from typing import Any, NamedTuple

from nvfp4.cuda_kernels.common.elementwise import Block
from nvfp4.cuda_kernels.host.specs import QuantizeArguments
from nvfp4.cuda_kernels.numerics.minifloats import (
    INFINITY,
    SIGN,
    Normalized,
    decode_e4m3_magnitude,
    make_encode_scale,
    make_encode_word,
)
from nvfp4.cuda_kernels.numerics.normalize import as_divisor, quotient, signed_product
from nvfp4.cuda_kernels.numerics.recipes import DEVICE_RECIPES
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.ptx.arithmetic import as_bits, as_float, divide, magnitude, maximum
from nvfp4.cuda_kernels.runtime.numba_glue import (
    DeviceFunction,
    device,
    static_fold,
    static_map,
    u32,
    u64,
)
from nvfp4.reference.formats import BLOCK, E2M1_MAX, E4M3_MAX, E4M3_NAN, E8M0_NAN, E8M0_ONE, look_up
from nvfp4.reference.recipes import SIX


class DeviceEncoder(NamedTuple):
    """The device functions that quantize to one format by one recipe."""

    # `f(args, index, block, other, global scale)` encodes and stores 16 values. Where 32 share a scale,
    # `other` holds the rest of them.
    write: DeviceFunction
    global_scale: DeviceFunction  # `f(amax)` derives the global scale.


@device
def _larger(i: int, block: Block) -> float:
    """Returns the largest magnitude of values 4i to 4i + 3."""
    a, b, c, d = block[4 * i], block[4 * i + 1], block[4 * i + 2], block[4 * i + 3]
    return maximum(maximum(magnitude(a), magnitude(b)), maximum(magnitude(c), magnitude(d)))


_of_fours = static_map(4, _larger)


@device
def _maximum(block: Block) -> float:
    """Returns a block's largest magnitude. It is a tree, as an epilogue has too few warps to hide a chain."""
    return _larger(0, _of_fours(block))


@device
def positive_and_finite(x: float) -> bool:
    return u32(as_bits(x) - 1) < INFINITY - 1


def make_encode_block(normalize: DeviceFunction, hardware_cvt: bool) -> DeviceFunction:
    """Builds `f(block, factor)`, which normalizes 16 values and returns their E2M1 codes in two words."""

    @device
    def normalized(i: int, first: int, block: Block, factor: Any) -> Normalized:
        return normalize(block[first + i], factor)

    encode_word = make_encode_word(hardware_cvt)
    eight = static_map(8, normalized)

    @device
    def encode_block(block: Block, factor: Any) -> tuple[int, int]:
        return encode_word(eight(0, block, factor)), encode_word(eight(8, block, factor))

    return encode_block


def make_quantize_block(
    recipe: str, dtype: str, hardware_cvt: bool, has_e4m3: bool = False
) -> DeviceFunction:
    """Builds `f(block, global scale)`, which returns a block's two words of NVFP4 codes and its scale byte.

    The global scale is of the recipe's own kind. `has_e4m3` says that the target has a `cvt` to E4M3, which
    Hopper has without the one to E2M1.
    """
    _, block_scale, block_factor, normalize = DEVICE_RECIPES[recipe](
        dtype, make_encode_scale(hardware_cvt or has_e4m3)
    )
    encode_block = make_encode_block(normalize, hardware_cvt)

    @device
    def quantize_block(block: Block, global_scale: float) -> tuple[int, int, int]:
        largest = _maximum(block)
        # A bad global scale that was given on the GPU could not be refused, so it spoils the result.
        if as_bits(largest) >= INFINITY or not positive_and_finite(global_scale):
            return u32(0), u32(0), u32(E4M3_NAN)
        scale = block_scale(largest, global_scale)
        low, high = encode_block(block, block_factor(decode_e4m3_magnitude(scale), global_scale))
        return low, high, scale

    return quantize_block


def _make_nvfp4(recipe: str, dtype: str, hardware_cvt: bool) -> DeviceEncoder:
    quantize_block = make_quantize_block(recipe, dtype, hardware_cvt)

    @device
    def write(args: QuantizeArguments, index: int, block: Block, other: Block, g: float) -> None:
        low, high, scale = quantize_block(block, g)
        memory.store_2(args.codes + index * u64(BLOCK // 2), low, high)
        memory.store_byte(args.scales + index, scale)

    return DeviceEncoder(write, DEVICE_RECIPES[recipe](dtype, make_encode_scale(hardware_cvt)).global_scale)


def _make_global_scale(largest: float) -> DeviceFunction:
    """Builds `f(amax)`, which returns the global scale under which `amax` becomes the code `largest`."""

    @device
    def global_scale(amax: float) -> float:
        return divide(amax, largest)

    return global_scale


def _make_mxfp4(recipe: str, dtype: str, hardware_cvt: bool) -> DeviceEncoder:
    encode_block = make_encode_block(signed_product, hardware_cvt)
    ceiling = recipe == "rceil"
    carry = (recipe == "even") << 21

    @device
    def block_scale(largest: float) -> int:
        if not ceiling:
            return u32(max((as_bits(largest) + carry) >> 23, 2) - 2)
        ideal = as_bits(divide(largest, SIX))
        return u32((ideal + 0x7F_FFFF) >> 23 if ideal > 1 << 22 else 0)

    @device
    def write(args: QuantizeArguments, index: int, block: Block, other: Block, g: float) -> None:
        largest = maximum(_maximum(block), _maximum(other))
        scale = u32(E8M0_NAN)
        codes = u32(0), u32(0)
        if as_bits(largest) < INFINITY:
            scale = block_scale(largest)
            step = scale if scale != 0 else u32(E8M0_ONE if ceiling else 1)
            codes = encode_block(block, as_float((2 * E8M0_ONE - step) << 23))
        memory.store_2(args.codes + index * u64(BLOCK // 2), codes)
        if index & u64(1) == 0:
            memory.store_byte(args.scales + (index >> u64(1)), scale)

    return DeviceEncoder(write, _make_global_scale(1.0))


def _make_fp4(recipe: str, dtype: str, hardware_cvt: bool) -> DeviceEncoder:
    encode_block = make_encode_block(quotient, hardware_cvt)

    @device
    def write(args: QuantizeArguments, index: int, block: Block, other: Block, g: float) -> None:
        memory.store_2(args.codes + index * u64(BLOCK // 2), encode_block(block, as_divisor(g)))

    return DeviceEncoder(write, _make_global_scale(E2M1_MAX))


def _make_fp8(recipe: str, dtype: str, hardware_cvt: bool) -> DeviceEncoder:
    encode = make_encode_scale(hardware_cvt)

    @device
    def add_byte(i: int, word: int, first: int, block: Block, g: float) -> int:
        x = block[first + i]
        byte = encode(divide(magnitude(x), g)) | (as_bits(x) & SIGN) >> 24
        usable = as_bits(magnitude(x)) < INFINITY and positive_and_finite(g)
        return u32(word | (byte if usable else E4M3_NAN) << (8 * i))

    add_bytes = static_fold(4, add_byte)

    @device
    def encode_word(i: int, block: Block, g: float) -> int:
        return add_bytes(u32(0), 4 * i, block, g)

    encode_words = static_map(4, encode_word)

    @device
    def write(args: QuantizeArguments, index: int, block: Block, other: Block, g: float) -> None:
        memory.store_4(args.codes + index * u64(BLOCK), encode_words(block, g))

    return DeviceEncoder(write, _make_global_scale(E4M3_MAX))


# The keys are the names of recipes, as in `reference.encoders.ENCODERS`.
_ENCODERS = {
    **dict.fromkeys(DEVICE_RECIPES, _make_nvfp4),
    **dict.fromkeys(("floor", "rceil", "even"), _make_mxfp4),
    "fp4": _make_fp4,
    "fp8": _make_fp8,
}


def make_encoder(recipe: str, dtype: str, hardware_cvt: bool) -> DeviceEncoder:
    """Builds the device functions of a recipe, for x whose `arithmetic_dtype` is `dtype`."""
    return look_up(_ENCODERS, recipe, "device encoder")(recipe, dtype, hardware_cvt)
