"""The kernels that convert floats to NF4 and back, for a flat tensor of any length.

A thread takes one byte of codes, so a warp takes one block.
"""

from nvfp4.cuda_kernels.common.elementwise import item_index, make_load_floats, read_scalar
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Nf4, Nf4Arguments
from nvfp4.cuda_kernels.numerics.minifloats import INFINITY, decode_nf4
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import as_bits, as_float, divide, magnitude, maximum, multiply
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, static_fold, u32, u64
from nvfp4.reference.encoders import NF4_LEAST_SCALE
from nvfp4.reference.formats import NF4_MIDPOINTS

_MIDPOINTS = tuple(NF4_MIDPOINTS)
_QUIET_NAN = 0x7FC0_0000  # This is NumPy's NaN, since a scale's bits are compared with the oracle's.
_ZEROS = 0x77  # two codes of the value 0


@device
def _count_below(i: int, code: int, y: float) -> int:
    return u32(code + (y > _MIDPOINTS[i]))


_encode = static_fold(len(_MIDPOINTS), _count_below)


def _make_quantize(dtype: str) -> DeviceFunction:
    load = make_load_floats(dtype, 1)
    item_bytes = ITEM_BYTES[dtype]

    @device
    def value(args: Nf4Arguments, index: int) -> float:
        return load(args.values + index * u64(item_bytes))[0] if index < args.size else f32(0)

    def kernel(args: Nf4Arguments) -> None:
        index, block = item_index(), item_index() >> u64(5)
        even, odd = value(args, u64(2) * index), value(args, u64(2) * index + u64(1))
        largest = threads.warp_max(max(as_bits(magnitude(even)), as_bits(magnitude(odd))))
        if u64(2) * index >= args.size:
            return
        step = maximum(as_float(largest), NF4_LEAST_SCALE)
        short = (block + u64(1)) * u64(64) > args.size
        if short:
            even, odd = divide(even, step), divide(odd, step)
        else:
            even, odd = multiply(even, divide(1.0, step)), multiply(odd, divide(1.0, step))
        finite = largest < INFINITY
        memory.store_byte(
            args.codes + index, _encode(u32(0), even) << 4 | _encode(u32(0), odd) if finite else _ZEROS
        )
        if threads.thread_index() & 31 == 0:
            scale = as_bits(step) if short else largest
            memory.store_word(args.scales + u64(4) * block, scale if finite else u32(_QUIET_NAN))

    return kernel


def _make_dequantize(dtype: str) -> DeviceFunction:
    store = memory.store_results(dtype, 1)
    item_bytes = ITEM_BYTES[dtype]

    def kernel(args: Nf4Arguments) -> None:
        first = u64(2) * item_index()
        if first >= args.size:
            return
        byte = memory.load_byte(args.codes + item_index())
        step = memory.load_float(args.scales + u64(4) * (first >> u64(6)))
        scale = read_scalar(args.global_pointer, args.global_value, 0, 0)
        step = divide(step, scale) if args.divide else multiply(step, scale)
        out = args.values + first * u64(item_bytes)
        store(out, multiply(decode_nf4(byte >> 4), step), 0, 1)
        store(out + u64(item_bytes), multiply(decode_nf4(byte & 15), step), 0, first + u64(1) < args.size)

    return kernel


def build(spec: Nf4, target: str) -> DeviceFunction:
    """Builds the kernel that quantizes to NF4, or the one that dequantizes it."""
    return (_make_quantize if spec.direction == "quantize" else _make_dequantize)(spec.dtype)
