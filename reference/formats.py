"""The narrow number types, their conversions, and the record of each format that is made of them.

The encoders follow PTX's `cvt.satfinite`: overflow and infinity give the largest finite value.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.reference.arrays import ceil_div

T = TypeVar("T")

BLOCK = 16  # values along K that share one NVFP4 scale
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_NAN = 0x7F
E8M0_NAN = 0xFF
E8M0_ONE = 127


def _minifloat_values(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """Returns the value of each code of a signed type with subnormals, in the order of the codes."""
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


@dataclass(frozen=True, eq=False, repr=False)
class NumberType:
    """The type of a format's codes or of its block scales.

    Attributes:
        name: what messages and `adders.MIN_EXPONENT` call it.
        bits: the width of one number.
        dtype: the dtype that a caller's array of them may have in place of uint8.
        values: the float32 value of each code, or None if the numbers are stored as floats.
    """

    name: str
    bits: int
    dtype: str
    values: np.ndarray | None

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Returns the float32 value of each stored number."""
        return stored if self.values is None else self.values.take(stored)

    def __repr__(self) -> str:
        return self.name


E2M1 = NumberType("e2m1", 4, "float4_e2m1fn_x2", E2M1_VALUES)
E4M3 = NumberType("e4m3", 8, "float8_e4m3fn", E4M3_VALUES)
E8M0 = NumberType("e8m0", 8, "float8_e8m0fnu", E8M0_VALUES)
NF4 = NumberType("nf4", 4, "float4_e2m1fn_x2", NF4_VALUES)  # It has no dtype of its own.
FLOAT32 = NumberType("float32", 32, "float32", None)


@dataclass(frozen=True)
class Format:
    """All that the library knows about a quantized format, apart from the functions that compute with it.

    Attributes:
        name: what `quantize` and `QuantizedTensor.format` call it.
        element: the type of the codes.
        scale: the type of the block scales, or None if there are none.
        block: the number of values along K that share a scale, or 0 if there are no scales.
        nibble_order: "low_first" if the even k is in a byte's low nibble, "high_first" if it is in the high
            one, or None if a code fills a byte.
        has_global_scale: whether `quantize` gives a tensor a global scale other than 1.
        straddles_rows: whether K may be any size, so that a block runs on from one row into the next.
        for_weights: whether weights may have this format.
        for_x: whether activations may have this format.
        x_formats: the quantized x that such weights can multiply, for which Blackwell has an instruction.
            Any weights can multiply float x.
    """

    name: str
    element: NumberType
    scale: NumberType | None = None
    block: int = 0
    _: KW_ONLY
    nibble_order: str | None = "low_first"
    has_global_scale: bool = True
    straddles_rows: bool = False
    for_weights: bool = True
    for_x: bool = True
    x_formats: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.element.bits, self.nibble_order) not in ((4, "low_first"), (4, "high_first"), (8, None)):
            raise ValueError(f"{self.name} needs 4-bit codes and a nibble_order, or 8-bit codes and None")
        if (self.scale is None) != (self.block == 0):
            raise ValueError(f"{self.name} needs both a scale type and a block size, or neither")

    @property
    def encoding(self) -> tuple[NumberType, str | None, NumberType | None, int]:
        """The facts that decide what the bytes mean, as the key of a table of device functions."""
        return self.element, self.nibble_order, self.scale, self.block

    @property
    def per_byte(self) -> int:
        """The number of codes in a byte."""
        return 8 // self.element.bits

    @property
    def k_unit(self) -> int:
        """The number that K must be a multiple of, unless blocks may straddle rows."""
        return self.block or BLOCK

    @property
    def scale_dtype(self) -> str:
        """The dtype of a `QuantizedTensor`'s scales."""
        return self.scale.dtype if self.scale and self.scale.values is None else "uint8"

    @cached_property
    def byte_values(self) -> np.ndarray:
        """The unscaled values of each byte's codes in the order of k, as float32 [256, per_byte]."""
        every_byte = np.arange(256)[:, None]
        codes = unpack_nibbles(every_byte) if self.nibble_order else every_byte
        return self.element.decode(codes[:, ::-1] if self.nibble_order == "high_first" else codes)

    def scale_values(self, scales: np.ndarray) -> np.ndarray:
        """Returns the scales as float32. A format with no block scales gets a 1 for each row."""
        return self.scale.decode(scales) if self.scale else np.ones((*scales.shape[:-1], 1), np.float32)

    def scale_bytes(self, k: int) -> int:
        """Returns the bytes that the scales of `k` values take."""
        return k // self.block * self.scale.bits // 8 if self.scale else 0

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of the codes and of the scales, which are flat if blocks straddle rows."""
        *leading, k = shape
        if k % self.k_unit:
            count = int(np.prod(shape))
            return (ceil_div(count, self.per_byte),), (ceil_div(count, self.block),)
        return (*leading, k // self.per_byte), (*leading, k // self.block if self.block else 0)


FORMATS = {
    form.name: form
    for form in (
        Format("nvfp4", E2M1, E4M3, BLOCK, x_formats=("nvfp4",)),
        Format("mxfp4", E2M1, E8M0, 32, has_global_scale=False, x_formats=("mxfp4", "fp8")),
        Format("fp4", E2M1, x_formats=("fp4", "fp8")),
        Format(
            "nf4",
            NF4,
            FLOAT32,
            64,
            nibble_order="high_first",
            has_global_scale=False,
            straddles_rows=True,
            for_x=False,
        ),
        Format("fp8", E4M3, nibble_order=None, for_weights=False),
    )
}
WEIGHT_FORMATS = tuple(name for name, form in FORMATS.items() if form.for_weights)


def look_up(table: Mapping[Any, T], key: Any, what: str) -> T:
    """Returns `table[key]`, so that a format with no entry raises and is never treated as another."""
    if key not in table:
        raise NotImplementedError(f"there is no {what} for {key!r}; add one to its table")
    return table[key]


class _NearestEven:
    """Rounds to the nearest of a format's magnitudes, ties to the even code, keeping the sign."""

    def __init__(self, magnitudes: np.ndarray, sign_bit: int, nan_code: int) -> None:
        self._midpoints = (magnitudes[:-1].astype(np.float64) + magnitudes[1:]) / 2
        self._sign_bit, self._nan_code = sign_bit, nan_code
        self._table = self._search((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32))

    def _search(self, x: np.ndarray) -> np.ndarray:
        """Rounds any float type by the definition. The table for float32 is made from this."""
        with np.errstate(invalid="ignore"):
            magnitude = np.abs(x.astype(np.float64))
        below = np.searchsorted(self._midpoints, magnitude, "left")
        above = np.searchsorted(self._midpoints, magnitude, "right")  # It differs only on a tie.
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
    """Rounds each value to the nearest E2M1 code, with ties to even.

    The sign survives underflow, and NaN gives +6.
    """
    return _TO_E2M1(x)


def encode_e4m3(x: ArrayLike) -> np.ndarray:
    """Rounds each value to the nearest E4M3 byte, with ties to even.

    The sign survives underflow, and NaN gives 0x7F.
    """
    return _TO_E4M3(x)


def encode_e8m0(x: ArrayLike, rounding: str = "nearest") -> np.ndarray:
    """Rounds each |x| to a power of two, and returns its E8M0 byte.

    `rounding` is "nearest" (with ties up), "floor" or "ceil". Zero gives 0, and NaN gives 0xFF.
    """
    if rounding not in ("nearest", "floor", "ceil"):
        raise ValueError(f"rounding={rounding!r} is unknown; use 'nearest', 'floor' or 'ceil'")
    magnitude = np.clip(np.abs(np.asarray(x, np.float64)), 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(magnitude)  # The fraction is in [0.5, 1).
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
    """Returns the float32 value of each E2M1 code, from 0 to 15.

    Packed bytes must go through `unpack_nibbles` first.
    """
    return E2M1_VALUES.take(_checked_codes(codes, 16))


def decode_e4m3(codes: ArrayLike) -> np.ndarray:
    """Returns the float32 value of each E4M3 byte, of which 0x7F and 0xFF are NaN."""
    return E4M3_VALUES.take(_checked_codes(codes, 256))


def decode_e8m0(codes: ArrayLike) -> np.ndarray:
    """Returns 2 ** (byte - 127) as float32 for each E8M0 byte, or NaN for 0xFF."""
    return E8M0_VALUES.take(_checked_codes(codes, 256))


def pack_nibbles(codes: ArrayLike) -> np.ndarray:
    """Packs codes [..., K] into bytes [..., K/2], with the even element in the low nibble."""
    codes = _checked_codes(codes, 16)
    if codes.ndim == 0 or codes.shape[-1] % 2:
        raise ValueError(f"codes have shape {codes.shape}, but need an even last axis; pad it by one")
    pairs = np.ascontiguousarray(codes, np.uint8).view("<u2")
    return (pairs | (pairs >> 4)).astype(np.uint8)


def unpack_nibbles(packed: ArrayLike) -> np.ndarray:
    """Unpacks bytes [..., K/2] into codes [..., K], taking the low nibble first."""
    pairs = np.atleast_1d(_checked_codes(packed, 256)).astype("<u2", order="C")
    return ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)
