"""Decodes E2M1 codes and their scales to 16 bits with Blackwell's `cvt`, two at a time.

A code times a scale has six significant bits, so nothing is rounded, and the bits are those of `decode`.
"""

from dataclasses import replace

from nvfp4.cuda_kernels.host.specs import Gemm
from nvfp4.cuda_kernels.ptx.arithmetic import (
    make_fma_pair,
    make_narrow_pair,
    make_widen_e2m1,
    make_widen_minifloat_pair,
    make_widen_pair,
)
from nvfp4.cuda_kernels.runtime import toolchain
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map
from nvfp4.reference.formats import E4M3, Format

_BF16_TOOLKIT = [13, 2]  # Earlier toolkits can convert these types only to float16.
_MINUS_ZERO = 0x8000_8000  # Adding it to a product changes nothing.
_TWO = 0x4000_4000  # These bits mean 2 in both 16-bit types.
# A code times 2**-19 is a subnormal float16, whose bits are the bfloat16 of that code times 2**-128.
_F16_TO_SUBNORMAL, _BF16_LARGEST_POWER = 0x0020_0020, 0x7F00_7F00
_fma_bf16, _fma_f16 = make_fma_pair("bfloat16"), make_fma_pair("float16")


def with_decoder(spec: Gemm, target: str) -> Gemm:
    """Fills in the fastest decoder that the layout, the target and the toolkit allow."""
    if spec.decoder is not None:
        return spec
    if not spec.layout.block_scaled or toolchain.capability(target)[0] < 10:
        return replace(spec, decoder="bits")
    tools = [version for name, version in toolchain.versions().items() if name == "ptxas" or "nvvm" in name]
    oldest = min([*map(int, version.split(".")[:2])] for version in tools)
    return replace(spec, decoder="cvt" if oldest >= _BF16_TOOLKIT else "cvt_f16")


def _halves_codes(dtype: str, decoder: str | None) -> bool:
    """Says whether codes pass through float16, which leaves them at half their values."""
    return dtype == "bfloat16" and decoder == "cvt_f16"


def make_convert_codes(form: Format, dtype: str, decoder: str | None, pairs: int) -> DeviceFunction:
    """Builds `f(word)`, which returns a pair of codes as `dtype` for each of the word's low bytes.

    They are meant to be multiplied by the result of `make_convert_scales`.
    """
    if not _halves_codes(dtype, decoder):
        return make_widen_e2m1(dtype, pairs)
    widen, scale_doubles = make_widen_e2m1("float16", pairs), form.scale is E4M3

    @device
    def retype(i: int, codes: tuple[int, ...]) -> int:
        half = _fma_bf16(_fma_f16(codes[i], _F16_TO_SUBNORMAL, _MINUS_ZERO), _BF16_LARGEST_POWER, _MINUS_ZERO)
        return half if scale_doubles else _fma_bf16(half, _TWO, _MINUS_ZERO)

    retype_all = static_map(pairs, retype)

    @device
    def convert_codes(word: int) -> tuple[int, ...]:
        return retype_all(widen(word))

    return convert_codes


def make_convert_scales(form: Format, dtype: str, decoder: str | None) -> DeviceFunction:
    """Builds `f(word)`, which returns the scales in the word's two low bytes as a pair of `dtype`."""
    doubled = form.scale is E4M3 and _halves_codes(dtype, decoder)
    first_dtype = "float16" if doubled else dtype if form.scale is E4M3 else "bfloat16"
    convert = make_widen_minifloat_pair("e4m3" if form.scale is E4M3 else "ue8m0", first_dtype)
    widen, narrow = make_widen_pair(first_dtype), make_narrow_pair(dtype)

    @device
    def convert_and_retype(word: int) -> int:
        return narrow(widen(_fma_f16(convert(word), _TWO, _MINUS_ZERO) if doubled else convert(word)))

    return convert if first_dtype == dtype else convert_and_retype


@device
def _unscaled(codes: int, scales: int) -> int:
    return codes


def make_apply_scales(form: Format, dtype: str) -> DeviceFunction:
    """Builds `f(codes, scales)`, which multiplies two converted pairs. Plain FP4 has no scales to apply."""
    fma = make_fma_pair(dtype)

    @device
    def apply_scales(codes: int, scales: int) -> int:
        return fma(codes, scales, _MINUS_ZERO)

    return _unscaled if form.scale is None else apply_scales
