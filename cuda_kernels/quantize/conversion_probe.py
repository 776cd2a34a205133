"""A kernel that only converts float32 to E2M1 or E4M3, so that the conversion can be checked.

A thread takes eight values.
"""

from nvfp4.cuda_kernels.common.elementwise import Block, item_index
from nvfp4.cuda_kernels.host.specs import Convert, ConvertArguments
from nvfp4.cuda_kernels.numerics.minifloats import SIGN, Normalized, encode_e4m3_magnitude, make_encode_word
from nvfp4.cuda_kernels.numerics.normalize import signed_product
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.ptx.arithmetic import (
    as_bits,
    as_float,
    magnitude,
    round_to_e2m1_word,
    round_to_e4m3_word,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, static_map, u32, u64


@device
def _value(i: int, args: ConvertArguments, index: int) -> float:
    """Returns a thread's value i: an element of x, or if there is no x the next bit pattern."""
    position = u64(8) * index + u64(i)
    return (
        memory.load_float(args.x + u64(4) * position) if args.x != 0 else as_float(args.first + u32(position))
    )


@device
def _normalized(i: int, values: Block) -> Normalized:
    return signed_product(values[i], 1.0)


@device
def _add_byte(i: int, word: int, values: Block) -> int:
    x = values[i]
    return u32(word | (encode_e4m3_magnitude(magnitude(x)) | (as_bits(x) & SIGN) >> 24) << (8 * i))


_values = static_map(8, _value)
_all_normalized = static_map(8, _normalized)
_add_bytes = static_fold(4, _add_byte)
_encode_word = make_encode_word(hardware_cvt=False)


@device
def _e2m1_word(values: Block) -> int:
    return _encode_word(_all_normalized(values))


@device
def _e4m3_word(values: Block) -> int:
    return _add_bytes(u32(0), values)


def build(spec: Convert, target: str) -> DeviceFunction:
    """Builds the kernel that converts with the hardware's `cvt`, or with ordinary instructions."""
    to_e2m1, to_e4m3 = (
        (round_to_e2m1_word, round_to_e4m3_word) if spec.hardware_cvt else (_e2m1_word, _e4m3_word)
    )
    nibbles = spec.format == "e2m1"

    def kernel(args: ConvertArguments) -> None:
        index = item_index()
        if index < args.octets:
            values = _values(args, index)
            if nibbles:
                memory.store_word(args.out + u64(4) * index, to_e2m1(values))
            else:
                memory.store_2(args.out + u64(8) * index, to_e4m3(values[:4]), to_e4m3(values[4:]))

    return kernel
