"""The `cvt` instructions. Where one packs two sources, the first goes to the high half."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from nvfp4.reference.emulator.instructions.floats import FLUSH, directed, flushed, get_float, set_float
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.registers import DTYPES, Lanes
from nvfp4.reference.emulator.targets import FP4_CONVERSIONS, STOCHASTIC_ROUNDING, since
from nvfp4.reference.formats import E2M1_VALUES, E4M3_NAN, E4M3_VALUES, E8M0_VALUES, encode_e2m1, encode_e4m3

_INTEGER = "[us](?:8|16|32|64)"
_FLOAT = "b?f16|f32|f64"
_ROUNDINGS: dict[str, np.ufunc] = {"n": np.rint, "z": np.trunc, "m": np.floor, "p": np.ceil}
_LARGEST = {"f16": 65504, "bf16": float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)}
_RELU, _FINITE = "<relu=(?:.relu)?>", "<finite=(?:.satfinite)?>"
_NARROWING, _ENCODING = f"r<mode=[nz]>{_RELU}{_FINITE}", f"cvt.rn.satfinite{_RELU}"
_ENCODINGS = {"e2m1": (4, encode_e2m1), "e4m3": (8, encode_e4m3)}
_DECODINGS = {"e2m1": (4, E2M1_VALUES), "e4m3": (8, E4M3_VALUES), "ue8m0": (8, E8M0_VALUES)}
_MAGNITUDES = {"e2m1": E2M1_VALUES[:8].astype(np.float64), "e4m3": E4M3_VALUES[:E4M3_NAN].astype(np.float64)}


def _source(lanes: Lanes, a: Any, kind: str, flush: str) -> np.ndarray:
    """Returns a source's floats. `.ftz` flushes only those of 32 bits."""
    x = get_float(lanes, a, kind)
    return flushed(x) if flush and kind == "f32" else x


def _values(lanes: Lanes, sources: Sequence[Any], kind: str) -> np.ndarray:
    """Returns the floats that go into one packed result as [lane, place], from the lowest place up."""
    return np.hstack([get_float(lanes, each, kind).reshape(lanes.size, -1) for each in sources[::-1]])


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    return codes @ (1 << bits * np.arange(codes.shape[1]))


def _rectified(x: np.ndarray, relu: str) -> np.ndarray:
    return np.where(x <= 0, np.float32(0), x) if relu else x


@instruction(f"cvt.<result={_INTEGER}>.<kind={_INTEGER}>", flow=Flow.BITS)
def between_integers(lanes: Lanes, d: Any, a: Any, result: str, kind: str) -> None:
    lanes.set(d, lanes.get(a, kind).astype(DTYPES[result]))


@instruction(f"cvt.rn.<result={_FLOAT}>.<kind={_INTEGER}>")
def from_integer(lanes: Lanes, d: Any, a: Any, result: str, kind: str) -> None:
    x = lanes.get(a, kind)
    if result == "bf16" and "64" in kind:
        # A sticky bit keeps the step through float64 from rounding as well.
        x = np.where(np.abs(x.astype(np.float64)) < 2**53, x, (x >> 11 | (x & 2047 != 0)) << 11)
    set_float(lanes, d, x.astype(np.float32 if result == "f32" else np.float64), result)


@instruction("cvt.r<mode=[zmp]>.f32.<kind=[us](?:8|16|32)>")
def from_integer_directed(lanes: Lanes, d: Any, a: Any, mode: str, kind: str) -> None:
    set_float(lanes, d, directed(lanes.get(a, kind).astype(np.float64), mode, "f32"), "f32")


@instruction(f"cvt.r<mode=[nzmp]>i{FLUSH}(.sat)?.<result={_INTEGER}>.<kind={_FLOAT}>")
def to_integer(lanes: Lanes, d: Any, a: Any, mode: str, flush: str, result: str, kind: str) -> None:
    """Converts with saturation. NaN gives 0, or just the top bit if either type has 64 bits."""
    x = _ROUNDINGS[mode](_source(lanes, a, kind, flush).astype(np.float64))
    dtype = DTYPES[result]
    limits = np.iinfo(dtype)
    whole = np.where(x >= limits.max, dtype.type(limits.max), np.clip(x, limits.min, None).astype(dtype))
    for_nan = np.array(1 << limits.bits - 1 if "64" in kind + result else 0, np.uint64).astype(dtype)
    lanes.set(d, np.where(np.isnan(x), for_nan, whole))


@instruction(f"cvt.r<mode=[nzmp]>i{FLUSH}.<kind={_FLOAT}>.(?P=kind)")
def round_to_whole(lanes: Lanes, d: Any, a: Any, mode: str, flush: str, kind: str) -> None:
    set_float(lanes, d, _ROUNDINGS[mode](_source(lanes, a, kind, flush)), kind)


@instruction(f"cvt.rn{FLUSH}.<result=b?f16>.<kind=f32|f64>")
@instruction(f"cvt.rn{FLUSH}.<result=f32>.<kind=f64>")
@instruction(f"cvt{FLUSH}.<result=f32|f64>.<kind=b?f16|f32>")
@instruction("cvt(.rn)?.<result=b?f16>.<kind=b?f16>", needs=since(90))
def between_floats(lanes: Lanes, d: Any, a: Any, result: str, kind: str, flush: str = "") -> None:
    x = _source(lanes, a, kind, flush)
    set_float(lanes, d, flushed(x.astype(np.float32)) if flush and result == "f32" else x, result)


@instruction("cvt.r<mode=[mp]><relu=><finite=>.<result=b?f16>.f32")
@instruction(f"cvt.{_NARROWING}.<result=b?f16>.f32")
@instruction(f"cvt.{_NARROWING}.<result=b?f16x2>.f32", flow=Flow.HALVES, needs=since(80))
def narrow(lanes: Lanes, d: Any, *sources: Any, mode: str, relu: str, finite: str, result: str) -> None:
    x, scalar = _rectified(_values(lanes, sources, "f32").ravel(), relu), result.removesuffix("x2")
    if finite:
        x = x.clip(-_LARGEST[scalar], _LARGEST[scalar])
    set_float(lanes, d, x if mode == "n" else directed(x.astype(np.float64), mode, scalar), result)


@instruction(f"{_ENCODING}.<format=e2m1>x2.<kind=f32|b?f16x2>", flow=Flow.HALVES, needs=FP4_CONVERSIONS)
@instruction(f"{_ENCODING}.<format=e4m3>x2.<kind=bf16x2>", flow=Flow.HALVES, needs=FP4_CONVERSIONS)
@instruction(f"{_ENCODING}.<format=e4m3>x2.<kind=f32|f16x2>", flow=Flow.HALVES, needs=since(89))
def encode_pair(lanes: Lanes, d: Any, *sources: Any, relu: str, format: str, kind: str) -> None:
    bits, encode = _ENCODINGS[format]
    lanes.set(d, _packed(encode(_rectified(_values(lanes, sources, kind), relu)), bits))


def _thresholds(rbits: np.ndarray, format: str) -> np.ndarray:
    """Returns the fraction of a step that is added to each of four values, from the last source to the first.

    The ISA leaves this open. On a B200 two values share 16 bits, which the first of them reads in reverse.
    """
    places = np.arange(32) if format == "e4m3" else np.r_[0:8, 16:24, 8:16, 24:32]
    digits = (rbits[:, None] >> places & 1).reshape(-1, 2, 16)
    return np.stack([digits, digits[..., ::-1]], 2).reshape(-1, 4, 16) @ 2.0 ** np.arange(-16, 0)


@instruction(f"cvt.rs{_RELU}.satfinite.<format=e2m1|e4m3>x4.f32", needs=STOCHASTIC_ROUNDING, approximate=True)
def encode_stochastically(
    lanes: Lanes, d: Any, sources: list[Any], rbits: Any, relu: str, format: str
) -> None:
    bits, encode = _ENCODINGS[format]
    x = _rectified(_values(lanes, sources, "f32"), relu)
    steps = _MAGNITUDES[format]
    below = np.searchsorted(steps[:-1], np.abs(x), "right") - 1
    fraction = (np.abs(x) - steps[below]) / np.diff(steps)[below]
    rounded = steps[below + (fraction >= 1 - _thresholds(lanes.bits(rbits, 32), format))]
    lanes.set(d, _packed(encode(np.where(np.isnan(x), x, np.copysign(rounded, x))), bits))


@instruction(f"cvt.rn{_RELU}.<result=b?f16x2>.<format=e2m1>x2", flow=Flow.HALVES, needs=FP4_CONVERSIONS)
@instruction(f"cvt.rn{_RELU}.<result=bf16x2>.<format=e4m3>x2", flow=Flow.HALVES, needs=FP4_CONVERSIONS)
@instruction(f"cvt.rn{_RELU}.<result=f16x2>.<format=e4m3>x2", flow=Flow.HALVES, needs=since(89))
@instruction("cvt.rn<relu=>.<result=bf16x2>.<format=ue8m0>x2", flow=Flow.HALVES, needs=FP4_CONVERSIONS)
def decode_pair(lanes: Lanes, d: Any, a: Any, relu: str, result: str, format: str) -> None:
    bits, values = _DECODINGS[format]
    both = lanes.bits(a, 2 * bits)
    codes = np.stack([both % (1 << bits), both >> bits], 1).ravel()
    set_float(lanes, d, _rectified(values, relu)[codes], result)


@instruction(f"cvt.r<mode=[zp]>{_FINITE}.ue8m0x2.<kind=f32|bf16x2>", flow=Flow.HALVES, needs=FP4_CONVERSIONS)
def encode_exponents(lanes: Lanes, d: Any, *sources: Any, mode: str, finite: str, kind: str) -> None:
    """Rounds magnitudes to powers of two. NaN gives 255, as does overflow unless the result is `finite`."""
    x = np.abs(_values(lanes, sources, kind))
    codes = np.searchsorted(E8M0_VALUES[:255], x, "left" if mode == "p" else "right") - (mode == "z")
    codes = np.where(np.isnan(x) | (np.isinf(x) & (not finite)), 255, codes.clip(0, 254 if finite else 255))
    lanes.set(d, _packed(codes, 8))
