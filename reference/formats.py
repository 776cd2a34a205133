"""The narrow number formats: E2M1 and NF4 codes, E4M3 and E8M0 scales, and the tensors made of them.

The encoders follow PTX's `cvt.satfinite`: overflow and infinity give the largest finite value.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

BLOCK = 16  # values along K that share one NVFP4 scale
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_NAN = 0x7F
E8M0_NAN = 0xFF
E8M0_ONE = 127


class Format(NamedTuple):
    """How a tensor's values lie in its codes and scales."""

    block: int  # values that share a scale; 0 if there are no scales
    per_byte: int = 2  # codes
    scale_dtype: str = "uint8"

    @property
    def k_unit(self) -> int:
        return self.block or BLOCK

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the codes and the scales. They are flat if blocks straddle rows, which only NF4's may."""
        *leading, k = shape
        if k % self.k_unit:
            count = int(np.prod(shape))
            return (-(-count // self.per_byte),), (-(-count // self.block),)
        return (*leading, k // self.per_byte), (*leading, k // self.block if self.block else 0)


FORMATS = {
    "nvfp4": Format(BLOCK),
    "mxfp4": Format(32),
    "fp4": Format(0),
    "nf4": Format(64, scale_dtype="float32"),
    "fp8": Format(0, per_byte=1),
}
# The quantized activations that each kind of weight takes: those that Blackwell has an instruction for.
ACTIVATION_FORMATS = {"nvfp4": ("nvfp4",), "mxfp4": ("mxfp4", "fp8"), "fp4": ("fp4", "fp8"), "nf4": ()}


def _minifloat_values(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """The value of each code of a signed format with subnormals, in code order."""
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E2M1_VALUES = _minifloat_values(2, 1)
E4M3_VALUES = _minifloat_values(4, 3)
E4M3_VALUES[[E4M3_NAN, E4M3_NAN | 0x80]] = np.nan
E8M0_VALUES = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)
# The codebook of QLoRA (Dettmers and others, arXiv 2305.14314), as bitsandbytes stores it.
NF4_VALUES = np.concatenate(
    [
        [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0],
        [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1],
    ],
    dtype=np.float32,
)
NF4_MIDPOINTS = (NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2


class _NearestEven:
    """Rounds to the nearest of a format's magnitudes, ties to the even code, keeping the sign."""

    def __init__(self, magnitudes: np.ndarray, sign_bit: int, nan_code: int) -> None:
        self._midpoints = (magnitudes[:-1].astype(np.float64) + magnitudes[1:]) / 2
        self._sign_bit, self._nan_code = sign_bit, nan_code
        self._table = self._search((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32))

    def _search(self, x: np.ndarray) -> np.ndarray:
        """The definition, for any float type."""
        with np.errstate(invalid="ignore"):
            magnitude = np.abs(x.astype(np.float64))
        below = np.searchsorted(self._midpoints, magnitude, "left")
        above = np.searchsorted(self._midpoints, magnitude, "right")  # differs only on a tie
        code = np.where(below % 2, above, below) + self._sign_bit * np.signbit(x)
        return np.where(np.isnan(magnitude), self._nan_code, code).astype(np.uint8)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        x = np.asarray(x)
        if x.dtype != np.float32:
            return self._search(x)
        # No midpoint needs more than 4 mantissa bits, so the top half of a float32 decides its code
        # once its last bit records whether anything below was set.
        bits = x.view(np.uint32)
        return self._table.take((bits | ((bits & 0xFFFF) + 0xFFFF)) >> 16)


_TO_E2M1 = _NearestEven(E2M1_VALUES[:8], sign_bit=0x8, nan_code=0x7)
_TO_E4M3 = _NearestEven(E4M3_VALUES[:E4M3_NAN], sign_bit=0x80, nan_code=E4M3_NAN)


def encode_e2m1(x: ArrayLike) -> np.ndarray:
    """One code per value: nearest, ties to even. The sign survives underflow, and NaN gives +6."""
    return _TO_E2M1(x)


def encode_e4m3(x: ArrayLike) -> np.ndarray:
    """One byte per value: nearest, ties to even. The sign survives underflow, and NaN gives 0x7F."""
    return _TO_E4M3(x)


def encode_e8m0(x: ArrayLike, rounding: str = "nearest") -> np.ndarray:
    """The power of two for |x|, by "nearest" (ties up), "floor" or "ceil". Zero gives 0 and NaN 0xFF."""
    if rounding not in ("nearest", "floor", "ceil"):
        raise ValueError(f"rounding={rounding!r} is unknown; use 'nearest', 'floor' or 'ceil'")
    magnitude = np.clip(np.abs(np.asarray(x, np.float64)), 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(magnitude)  # fraction is in [0.5, 1)
    up = {"nearest": fraction >= 0.75, "floor": False, "ceil": fraction > 0.5}[rounding]
    return np.where(np.isnan(magnitude), E8M0_NAN, exponent + 126 + up).astype(np.uint8)


def _checked_codes(codes: ArrayLike, count: int) -> np.ndarray:
    codes = np.asarray(codes)
    if codes.dtype.kind not in "iu":
        raise TypeError(f"codes have dtype {codes.dtype}, but must be integers; view them as uint8")
    if codes.size and not 0 <= codes.min() <= codes.max() < count:
        raise ValueError(f"codes run from {codes.min()} to {codes.max()}, but must be 0 to {count - 1}")
    return codes


def decode_e2m1(codes: ArrayLike) -> np.ndarray:
    """The float32 value of each code, 0 to 15. See `unpack_nibbles` for packed bytes."""
    return E2M1_VALUES.take(_checked_codes(codes, 16))


def decode_e4m3(codes: ArrayLike) -> np.ndarray:
    """The float32 value of each byte; 0x7F and 0xFF are NaN."""
    return E4M3_VALUES.take(_checked_codes(codes, 256))


def decode_e8m0(codes: ArrayLike) -> np.ndarray:
    """2 ** (byte - 127) as float32; 0xFF is NaN."""
    return E8M0_VALUES.take(_checked_codes(codes, 256))


def pack_nibbles(codes: ArrayLike) -> np.ndarray:
    """[..., K] codes to [..., K/2] bytes, the even element in the low nibble."""
    codes = _checked_codes(codes, 16)
    if codes.ndim == 0 or codes.shape[-1] % 2:
        raise ValueError(f"codes have shape {codes.shape}, but need an even last axis; pad it by one")
    pairs = np.ascontiguousarray(codes, np.uint8).view("<u2")
    return (pairs | (pairs >> 4)).astype(np.uint8)


def unpack_nibbles(packed: ArrayLike) -> np.ndarray:
    """[..., K/2] bytes to [..., K] codes."""
    pairs = np.atleast_1d(_checked_codes(packed, 256)).astype("<u2", order="C")
    return ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)


def _byte_values() -> dict[str, np.ndarray]:
    nibbles = unpack_nibbles(np.arange(256)[:, None])
    pairs = dict.fromkeys(("nvfp4", "mxfp4", "fp4"), E2M1_VALUES[nibbles])
    return pairs | {"nf4": NF4_VALUES[nibbles[:, ::-1]], "fp8": E4M3_VALUES[:, None]}


BYTE_VALUES = _byte_values()  # float32 [256, codes in a byte], before any scale


def scale_values(scales: np.ndarray, format: str) -> np.ndarray:
    """float32. A format with no block scales gets a 1 for each row."""
    if not FORMATS[format].block:
        return np.ones((*scales.shape[:-1], 1), np.float32)
    return scales if format == "nf4" else (E4M3_VALUES if format == "nvfp4" else E8M0_VALUES).take(scales)
