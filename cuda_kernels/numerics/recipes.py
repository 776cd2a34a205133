"""The device forms of `reference.recipes`, with the same roundings and the same symbols."""

from collections.abc import Callable
from typing import NamedTuple

from nvfp4.cuda_kernels.numerics.normalize import Divisor, as_divisor, product, quotient, signed_product
from nvfp4.cuda_kernels.ptx.arithmetic import divide, make_round_through, maximum, minimum, multiply
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, u32
from nvfp4.reference.recipes import FLOAT32_MAX, FULL_RANGE, ONE, SIX, SIXTH


class DeviceRecipe(NamedTuple):
    """The steps of one NVFP4 recipe, as device functions."""

    global_scale: DeviceFunction  # `f(amax)` derives the global scale.
    block_scale: DeviceFunction  # `f(b, global scale)` returns the block's E4M3 byte.
    block_factor: DeviceFunction  # `f(s, global scale)` returns the factor or divisor for `normalize`.
    normalize: DeviceFunction  # `f(x, factor)` returns a Normalized.


@device
def _multiplying_global(amax: float) -> float:
    return divide(amax, FULL_RANGE)


@device
def _dividing_global(amax: float) -> float:
    return divide(FULL_RANGE, amax)


def _make_modelopt(dtype: str, encode: DeviceFunction) -> DeviceRecipe:
    @device
    def block_scale(b: float, g: float) -> int:
        ideal = divide(b, multiply(SIX, g))
        return encode(ONE if ideal == f32(0) else maximum(ideal, 2.0**-9))

    @device
    def block_factor(s: float, g: float) -> Divisor:
        return as_divisor(multiply(s, g))

    return DeviceRecipe(_multiplying_global, block_scale, block_factor, quotient)


def _make_compressed_tensors(dtype: str, encode: DeviceFunction) -> DeviceRecipe:
    to_dtype = make_round_through(dtype)

    @device
    def global_scale(amax: float) -> float:
        return to_dtype(multiply(to_dtype(divide(ONE, amax)), FULL_RANGE))

    @device
    def block_scale(b: float, big_g: float) -> int:
        scale = encode(multiply(big_g, to_dtype(divide(b, SIX))))
        return scale if scale != 0 else u32(0x20)  # 0.125

    @device
    def block_factor(s: float, big_g: float) -> Divisor:
        return as_divisor(divide(s, big_g))

    return DeviceRecipe(global_scale, block_scale, block_factor, quotient)


def _make_torchao(dtype: str, encode: DeviceFunction) -> DeviceRecipe:
    @device
    def block_scale(b: float, g: float) -> int:
        return encode(maximum(divide(divide(b, SIX), g), 2.0**-6))

    @device
    def block_factor(s: float, g: float) -> float:
        return divide(divide(ONE, g), s)

    return DeviceRecipe(_multiplying_global, block_scale, block_factor, signed_product)


def _make_transformer_engine(dtype: str, encode: DeviceFunction) -> DeviceRecipe:
    @device
    def block_scale(b: float, big_g: float) -> int:
        return encode(multiply(b, multiply(big_g, SIXTH)))

    @device
    def block_factor(s: float, big_g: float) -> float:
        return minimum(divide(ONE, multiply(s, divide(ONE, big_g))), FLOAT32_MAX)

    return DeviceRecipe(_dividing_global, block_scale, block_factor, product)


def _make_vllm(dtype: str, encode: DeviceFunction) -> DeviceRecipe:
    @device
    def block_scale(b: float, big_g: float) -> int:
        return encode(multiply(big_g, multiply(b, SIXTH)))

    @device
    def block_factor(s: float, big_g: float) -> float:
        step = multiply(s, divide(ONE, big_g))
        return divide(ONE, f32(1e8) if step == f32(0) else step)

    return DeviceRecipe(_dividing_global, block_scale, block_factor, product)


# Each builder takes the dtype of x, and the device function that rounds a scale to its E4M3 byte.
DEVICE_RECIPES: dict[str, Callable[[str, DeviceFunction], DeviceRecipe]] = {
    "modelopt": _make_modelopt,
    "compressed_tensors": _make_compressed_tensors,
    "torchao": _make_torchao,
    "transformer_engine": _make_transformer_engine,
    "vllm": _make_vllm,
}
