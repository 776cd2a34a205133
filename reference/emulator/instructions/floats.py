"""Floating-point arithmetic and comparison.

The ISA does not fix the result's bits for `.approx`, or for an add or multiply with no `.rn`, which ptxas may
fuse. Here these instructions are rounded to nearest, one at a time, and are marked `approximate`.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nvfp4.reference.emulator.instructions.integers import COMBINED, COMPARISONS, set_predicates
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.registers import Lanes
from nvfp4.reference.emulator.targets import since
from nvfp4.reference.rounding import fma, round_result

_SCALAR, _PAIR = "<kind=b?f16|f32|f64>", "<kind=b?f16x2>"
_ANY = "<kind=b?f16(?:x2)?|f32|f64>"
FLUSH = "<flush=(?:.ftz)?>"
_RELATION = "<op=(?:eq|ne|lt|le|gt|ge)u?|nan|num>"
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_BFLOAT16_BITS = 8
_BFLOAT16_MIN_EXPONENT = -125  # the exponent that frexp gives the smallest normal number
_FLOAT64_OVERFLOW = 2**1024 - 2**970


class _Layout(NamedTuple):
    width: int
    dtype: Any  # the dtype of one number
    word: Any  # the unsigned dtype of the whole register


_LAYOUTS = {
    "bf16": _Layout(16, ml_dtypes.bfloat16, np.uint16),
    "bf16x2": _Layout(32, ml_dtypes.bfloat16, np.uint32),
    "f16": _Layout(16, np.float16, np.uint16),
    "f16x2": _Layout(32, np.float16, np.uint32),
    "f32": _Layout(32, np.float32, np.uint32),
    "f32x2": _Layout(64, np.float32, np.uint64),
    "f64": _Layout(64, np.float64, np.uint64),
}


def get_float(lanes: Lanes, operand: Any, kind: str) -> np.ndarray:
    """Returns an operand's 32 floats, or 64 for packed pairs, low half first. 16-bit types become float32."""
    width, dtype, _ = _LAYOUTS[kind]
    values = np.ascontiguousarray(lanes.bits(operand, width)).view(dtype)
    return values.astype(np.float32) if values.itemsize == 2 else values


def set_float(lanes: Lanes, d: Any, values: np.ndarray, kind: str) -> None:
    """Writes floats to a register as the type `kind`, rounding them once, to nearest even."""
    _, dtype, word = _LAYOUTS[kind]
    if kind.startswith("bf16") and values.itemsize == 8:  # A plain cast would round twice, through float32.
        last_place = np.maximum(np.frexp(values)[1], _BFLOAT16_MIN_EXPONENT) - _BFLOAT16_BITS
        values = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
    result = round_result(values, dtype) if np.count_nonzero(np.isnan(values)) else values.astype(dtype)
    lanes.set(d, result.view(word))


def _fused_to_odd(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Returns x * y + z in float64, rounded to odd if inexact so that a later rounding is still correct."""
    product, addend = np.multiply(x, y, dtype=np.float64), z.astype(np.float64)  # Both are exact.
    total = product + addend
    share = total - product
    lost = (product - (total - share)) + (addend - share)  # Knuth's two-sum
    if np.count_nonzero(inexact := np.abs(lost) > 0):
        inexact &= total.view(np.uint64) & 1 == 0
        total = np.where(inexact, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return total


def flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.zeros_like(x), x), x)


@instruction("<op=add|sub|mul>.rn.<kind=f16x2>", flow=Flow.HALVES)
@instruction("<op=add|sub|mul>.rn.<kind=bf16x2>", flow=Flow.HALVES, needs=since(90))
@instruction("<op=add|sub|mul>.rn.<kind=f32x2>", flow=Flow.HALVES, needs=since(100))
@instruction("<op=add|sub|mul>.<kind=f32x2>", flow=Flow.HALVES, needs=since(100), approximate=True)
@instruction("<op=add|sub|mul>.rn.<kind=f16|f32|f64>")
@instruction("<op=add|sub|mul>.rn.<kind=bf16>", needs=since(90))
@instruction("<op=div|rcp|sqrt>.rn.<kind=f32|f64>")
@instruction(f"<op=add|sub|mul>.{_PAIR}", flow=Flow.HALVES, approximate=True)
@instruction(f"<op=add|sub|mul>.{_SCALAR}", approximate=True)
def arithmetic(lanes: Lanes, d: Any, *operands: Any, op: str, kind: str) -> None:
    # float32 has more than twice the precision of the 16-bit types, so rounding twice is harmless.
    set_float(lanes, d, _FUNCTIONS[op](*(get_float(lanes, operand, kind) for operand in operands)), kind)


@instruction(f"<op=div|rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh>.(approx|full){FLUSH}.{_ANY}", approximate=True)
@instruction("<op=add|sub|mul|div|rcp|sqrt>(.rn)?<flush=.ftz>.<kind=f32(?:x2)?>", approximate=True)
def approximation(lanes: Lanes, d: Any, *operands: Any, op: str, flush: str, kind: str) -> None:
    values = [get_float(lanes, operand, kind) for operand in operands]
    result = _FUNCTIONS[op](*((flushed(x) if flush else x).astype(np.float64) for x in values))
    set_float(lanes, d, flushed(result) if flush else result, kind)


@instruction("<op=add|sub|fma>.rn.f32.<kind=b?f16>", needs=since(100))
@instruction("<op=add|sub>.f32.<kind=b?f16>", needs=since(100), approximate=True)
def mixed(lanes: Lanes, d: Any, *operands: Any, op: str, kind: str) -> None:
    """Runs arithmetic in which only the last operand and the result have 32 bits."""
    values = [*(get_float(lanes, operand, kind) for operand in operands[:-1]), lanes.get(operands[-1], "f32")]
    set_float(lanes, d, (fma if op == "fma" else _FUNCTIONS[op])(*values), "f32")


def directed(exact: np.ndarray, mode: str, kind: str) -> np.ndarray:
    """Rounds float64 to the type `kind`: toward zero for the mode "z", down for "m", and up for "p"."""
    dtype = _LAYOUTS[kind].dtype
    nearest = exact.astype(dtype)
    wide, toward = nearest.astype(np.float64), {"z": 0, "m": -np.inf, "p": np.inf}[mode]
    overshot = {"z": np.abs(wide) > np.abs(exact), "m": wide > exact, "p": wide < exact}[mode]
    return np.where(overshot, np.nextafter(nearest, dtype(toward)), nearest).astype(np.float64)


@instruction("<op=add|sub|mul|fma>.r<mode=[zmp]>.<kind=f32>")
@instruction("<op=add|sub|mul|fma>.r<mode=[zmp]>.<kind=f32x2>", flow=Flow.HALVES, needs=since(100))
@instruction("<op=add|sub|mul|fma>.r<mode=[zmp]><flush=.ftz>.<kind=f32(?:x2)?>", approximate=True)
def directed_arithmetic(
    lanes: Lanes, d: Any, *operands: Any, op: str, mode: str, kind: str, flush: str = ""
) -> None:
    values = [get_float(lanes, operand, kind) for operand in operands]
    x, y, *z = map(flushed, values) if flush else values
    if op in ("add", "sub"):
        y, z = np.ones_like(x), [y if op == "add" else -y]
    if op == "mul":
        total = np.multiply(x, y, dtype=np.float64)
    else:  # When rounding down, x - x must give -0, which the two negations produce.
        total = -_fused_to_odd(-x, y, -z[0]) if mode == "m" else _fused_to_odd(x, y, z[0])
    result = directed(total, mode, "f32")
    set_float(lanes, d, flushed(result) if flush else result, kind)


@instruction("<op=add|sub|mul|fma>.rn.sat.f32")
@instruction("<op=add|sub|mul>.sat.f32", approximate=True)
@instruction("<op=add|sub|mul|fma>(.rn)?<flush=.ftz>.sat.f32", approximate=True)
@instruction(f"<op=cvt>{FLUSH}.sat.f32.f32")
def saturating(lanes: Lanes, d: Any, *operands: Any, op: str, flush: str = "") -> None:
    """Clamps the result to [+0, 1], and turns NaN into +0."""
    values = [flushed(lanes.get(each, "f32")) if flush else lanes.get(each, "f32") for each in operands]
    result = values[0] if op == "cvt" else (fma if op == "fma" else _FUNCTIONS[op])(*values)
    result = flushed(result) if flush else result
    set_float(lanes, d, np.where(result > 0, np.minimum(result, 1), np.float32(0)), "f32")


@instruction("fma.rn.<kind=f32>")
@instruction("fma.rn.<kind=f32x2>", flow=Flow.HALVES, needs=since(100))
@instruction("fma.rn<flush=.ftz>.<kind=f32(?:x2)?>", approximate=True)
def fused(lanes: Lanes, d: Any, *operands: Any, kind: str, flush: str = "") -> None:
    values = [get_float(lanes, operand, kind) for operand in operands]
    set_float(lanes, d, flushed(fma(*map(flushed, values))) if flush else fma(*values), kind)


@instruction(f"fma.rn.{_PAIR}", flow=Flow.HALVES, needs=since(80))
@instruction("fma.rn.<kind=b?f16>", needs=since(80))
def fused_halves(lanes: Lanes, d: Any, a: Any, b: Any, c: Any, kind: str) -> None:
    width, dtype, word = _LAYOUTS[kind]
    operands = np.array([lanes.bits(a, width), lanes.bits(b, width), lanes.bits(c, width)])
    x, y, z = operands.view(dtype).astype(np.float64)
    total = x * y + z
    result = total.astype(dtype)
    if np.count_nonzero(result.astype(np.float64) != total):
        set_float(lanes, d, _fused_to_odd(x, y, z), kind)
    else:  # Nothing was rounded and nothing is NaN, as is usual when a kernel decodes its weights.
        lanes.set(d, result.view(word))


@instruction("fma.rn.f64")
def fused_doubles(lanes: Lanes, d: Any, a: Any, b: Any, c: Any) -> None:
    x, y, z = (lanes.get(operand, "f64") for operand in (a, b, c))
    result = x * y + z
    for lane in np.flatnonzero(np.isfinite([x, y, z]).all(0) & lanes.active):
        exact = Fraction(x[lane]) * Fraction(y[lane]) + Fraction(z[lane])
        if abs(exact) >= _FLOAT64_OVERFLOW:
            result[lane] = np.inf if exact > 0 else -np.inf
        elif exact:  # A zero keeps the sign that NumPy gave it.
            result[lane] = float(exact)
    set_float(lanes, d, result, "f64")


def _sign_bits(kind: str) -> int:
    return 0x8000_8000 if kind.endswith("x2") else 1 << _LAYOUTS[kind].width - 1


@instruction(f"<op=abs|neg>.{_ANY}", flow=Flow.BITS)
@instruction("<op=abs|neg><flush=.ftz>.<kind=f32>")
def sign(lanes: Lanes, d: Any, a: Any, op: str, kind: str, flush: str = "") -> None:
    x = flushed(lanes.get(a, kind)).view(np.uint32) if flush else lanes.bits(a, _LAYOUTS[kind].width)
    signs = lanes.bits(_sign_bits(kind), _LAYOUTS[kind].width)
    lanes.set(d, x & ~signs if op == "abs" else x ^ signs)


@instruction("copysign.<kind=f32|f64>", flow=Flow.BITS)
def copy_sign(lanes: Lanes, d: Any, a: Any, b: Any, kind: str) -> None:
    lanes.set(d, np.copysign(lanes.get(b, kind), lanes.get(a, kind)))


def extreme_of(values: np.ndarray, op: str, nan: str) -> np.ndarray:
    """Returns the "min" or "max" along the first axis. -0 is less than +0, and NaN counts only if `nan`."""
    flipped = values if op == "max" else -values
    largest = (np.maximum if nan else np.fmax).reduce(flipped)
    largest = np.where(
        largest == 0, np.where(((flipped == 0) & ~np.signbit(flipped)).any(0), 0, -0.0), largest
    )
    return (largest if op == "max" else -largest).astype(values.dtype)


@instruction(f"<op=min|max><nan=(?:.NaN)?>.{_ANY}")
@instruction(f"<op=min|max>{FLUSH}<nan=(?:.NaN)?><absolute=(?:.abs)?>.<kind=f32>")
def extreme(
    lanes: Lanes, d: Any, *operands: Any, op: str, nan: str, kind: str, flush: str = "", absolute: str = ""
) -> None:
    values = np.array([get_float(lanes, operand, kind) for operand in operands])
    values = flushed(values) if flush else values
    set_float(lanes, d, extreme_of(np.abs(values) if absolute else values, op, nan), kind)


@instruction("<op=min|max><nan=(?:.NaN)?>.xorsign.abs.<kind=b?f16(?:x2)?|f32>", needs=since(86))
def extreme_magnitude(lanes: Lanes, d: Any, a: Any, b: Any, op: str, nan: str, kind: str) -> None:
    values = np.array([get_float(lanes, a, kind), get_float(lanes, b, kind)])
    size = extreme_of(np.abs(values), op, nan)
    set_float(lanes, d, np.where(np.not_equal(*np.signbit(values)), -size, size), kind)


@instruction("testp.<op=finite|infinite|number|notanumber>.<kind=f32|f64>")
def classify(lanes: Lanes, p: Any, a: Any, op: str, kind: str) -> None:
    x = lanes.get(a, kind)
    classes = {"finite": np.isfinite(x), "infinite": np.isinf(x), "number": x == x, "notanumber": x != x}
    lanes.set(p, classes[op])


def _related(x: np.ndarray, y: np.ndarray, op: str) -> np.ndarray:
    unordered = np.isnan(x) | np.isnan(y)
    if op in ("nan", "num"):
        return unordered == (op == "nan")
    return np.where(unordered, op.endswith("u"), COMPARISONS[op[:2]](x, y))


@instruction(f"set.{_RELATION}.<result=[us]32|b?f16x2>.{_PAIR}", flow=Flow.HALVES)
def compare_halves(lanes: Lanes, d: Any, a: Any, b: Any, op: str, result: str, kind: str) -> None:
    """Sets each half that meets the relation to 1.0, or to all ones if the result is an integer."""
    holds = _related(get_float(lanes, a, kind), get_float(lanes, b, kind), op)
    if result == kind:
        set_float(lanes, d, holds.astype(np.float32), kind)
    else:
        lanes.set(d, (holds * np.uint16(0xFFFF)).view(np.uint32))


@instruction(f"setp.{_RELATION}{COMBINED}.{_ANY}")
@instruction(f"setp.{_RELATION}{COMBINED}<flush=.ftz>.<kind=f32>")
def compare(
    lanes: Lanes,
    p: Any,
    a: Any,
    b: Any,
    c: Any = None,
    *,
    op: str,
    logic: str | None,
    kind: str,
    flush: str = "",
) -> None:
    x, y = get_float(lanes, a, kind), get_float(lanes, b, kind)
    if flush:
        x, y = flushed(x), flushed(y)
    set_predicates(lanes, p, *_related(x, y, op).reshape(lanes.size, -1).T, logic=logic, c=c)
