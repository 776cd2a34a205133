"""Floating point, only in the forms whose bits the ISA defines: an explicit `.rn`, and no `.approx`."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.instructions.integers import COMPARISONS
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.rounding import fma, round_result

DTYPES = {"bf16": "bfloat16", "f16": "float16"}
_ARITHMETIC: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_SIGN = np.uint32(0x8000_0000)


def _set(warp: Warp, d: Any, value: np.ndarray) -> None:
    warp.set(d, round_result(value, "float32"))


def halves(words: np.ndarray, kind: str) -> np.ndarray:
    """float32 [..., 2] from 32-bit words, low half first."""
    return np.ascontiguousarray(words)[..., None].view(DTYPES[kind]).astype(np.float32)


def _set_halves(warp: Warp, d: Any, values: np.ndarray, kind: str) -> None:
    warp.set(d, round_result(values, DTYPES[kind]).view(np.uint32)[:, 0])


@instruction("<op=add|sub|mul|div>.rn.f32")
def arithmetic(warp: Warp, d: Any, a: Any, b: Any, op: str) -> None:
    _set(warp, d, _ARITHMETIC[op](warp.get(a, "f32"), warp.get(b, "f32")))


@instruction("<op=add|sub|mul>.rn.<kind=b?f16>x2")
def packed_arithmetic(warp: Warp, d: Any, a: Any, b: Any, op: str, kind: str) -> None:
    # float32 has more than twice their precision, so rounding twice is harmless.
    _set_halves(
        warp, d, _ARITHMETIC[op](halves(warp.bits(a, 32), kind), halves(warp.bits(b, 32), kind)), kind
    )


@instruction("fma.rn.f32")
def fused(warp: Warp, d: Any, a: Any, b: Any, c: Any) -> None:
    _set(warp, d, fma(warp.get(a, "f32"), warp.get(b, "f32"), warp.get(c, "f32")))


@instruction("<op=abs|neg>.f32")
def sign(warp: Warp, d: Any, a: Any, op: str) -> None:
    warp.set(d, warp.bits(a, 32) & ~_SIGN if op == "abs" else warp.bits(a, 32) ^ _SIGN)


@instruction("<op=min|max><nan=(?:.NaN)?>.f32")
def extreme(warp: Warp, d: Any, a: Any, b: Any, op: str, nan: str) -> None:
    x, y = warp.get(a, "f32"), warp.get(b, "f32")
    x_is_less = (x < y) | ((x == y) & np.signbit(x))  # -0 is less than +0
    chosen = np.where(np.isnan(y) | (~np.isnan(x) & (x_is_less == (op == "min"))), x, y)
    _set(warp, d, np.where(np.isnan(x) | np.isnan(y), np.nan, chosen) if nan else chosen)


@instruction("setp.<op=eq|ne|lt|le|gt|ge><unordered=u?>.f32")
def compare(warp: Warp, p: Any, a: Any, b: Any, op: str, unordered: str) -> None:
    x, y = warp.get(a, "f32"), warp.get(b, "f32")
    warp.set(p, np.where(np.isnan(x) | np.isnan(y), bool(unordered), COMPARISONS[op](x, y)))


@instruction("cvt.rn.<kind=b?f16>.f32")
def narrow(warp: Warp, d: Any, a: Any, kind: str) -> None:
    warp.set(d, round_result(warp.get(a, "f32"), DTYPES[kind]).view(np.uint16))


@instruction("cvt.rn.<kind=b?f16>x2.f32")
def narrow_pair(warp: Warp, d: Any, high: Any, low: Any, kind: str) -> None:
    _set_halves(warp, d, np.stack([warp.get(low, "f32"), warp.get(high, "f32")], 1), kind)


@instruction("cvt.f32.<kind=f16>")
@instruction("cvt.rn.f32.<kind=f64>")
def to_float32(warp: Warp, d: Any, a: Any, kind: str) -> None:
    _set(warp, d, warp.get(a, kind).astype(np.float32))
