"""Integer arithmetic, logic and comparison."""

from functools import cache, reduce
from operator import and_, xor
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import Flow, instruction
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Register
from nvfp4.reference.emulator.registers import DTYPES, WIDTHS, Lanes
from nvfp4.reference.emulator.targets import since

_NUMBER = "<kind=[us](?:16|32|64)>"
_BITS = "<kind=pred|b(?:16|32|64)>"
_CARRY = Register("carry#", 1)
_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
COMBINED = "(.<logic=and|or|xor>)?"  # the modifier that combines a setp's result with a further predicate
_UNARY: dict[str, np.ufunc] = {"not": np.invert, "neg": np.negative, "abs": np.absolute}


@instruction(f"<op=add|sub|mul.lo>.{_NUMBER}")
@instruction(f"<op=and|or|xor>.{_BITS}", flow=Flow.BITS)
def binary(lanes: Lanes, d: Any, a: Any, b: Any, op: str, kind: str) -> None:
    """Runs the operations whose result has the same bits for signed and unsigned operands."""
    width = WIDTHS[kind]
    lanes.set(d, _BINARY[op](lanes.bits(a, width), lanes.bits(b, width)))


@instruction(f"<op=min|max>.{_NUMBER}")
def extreme(lanes: Lanes, d: Any, a: Any, b: Any, op: str, kind: str) -> None:
    lanes.set(d, _BINARY[op](lanes.get(a, kind), lanes.get(b, kind)))


@instruction("<op=add|min|max>.<kind=[us]16>x2", flow=Flow.HALVES, needs=since(90))
def on_halves(lanes: Lanes, d: Any, a: Any, b: Any, op: str, kind: str) -> None:
    x, y = (np.ascontiguousarray(lanes.bits(operand, 32)).view(DTYPES[kind]) for operand in (a, b))
    lanes.set(d, _BINARY[op](x, y).view(np.uint32))


@instruction(f"<op=not>.{_BITS}", flow=Flow.BITS)
@instruction("<op=neg|abs>.<kind=s(?:16|32|64)>")
def unary(lanes: Lanes, d: Any, a: Any, op: str, kind: str) -> None:
    lanes.set(d, _UNARY[op](lanes.get(a, kind)))


@instruction(f"mad.lo.{_NUMBER}")
def multiply_add(lanes: Lanes, d: Any, a: Any, b: Any, c: Any, kind: str) -> None:
    lanes.set(d, lanes.get(a, kind) * lanes.get(b, kind) + lanes.get(c, kind))


@instruction("(mul|mad).wide.<kind=[us](?:16|32)>")
def multiply_wide(lanes: Lanes, d: Any, a: Any, b: Any, c: Any = 0, *, kind: str) -> None:
    addend = lanes.get(c, f"{kind[0]}{2 * int(kind[1:])}")
    lanes.set(d, lanes.get(a, kind).astype(addend.dtype) * lanes.get(b, kind) + addend)


@instruction(f"(mul|mad).hi.{_NUMBER}")
def multiply_high(lanes: Lanes, d: Any, a: Any, b: Any, c: Any = 0, *, kind: str) -> None:
    x, y = lanes.get(a, kind), lanes.get(b, kind)
    width = int(kind[1:])
    wide = object if width == 64 else np.int64 if kind[0] == "s" else np.uint64
    lanes.set(d, (x.astype(wide) * y.astype(wide) >> width).astype(x.dtype) + lanes.get(c, kind))


@instruction("dp4a.<a_sign=[us]>32.<b_sign=[us]>32")
def dot_bytes(lanes: Lanes, d: Any, a: Any, b: Any, c: Any, a_sign: str, b_sign: str) -> None:
    x, y = (
        np.ascontiguousarray(lanes.bits(word, 32)).view(DTYPES[f"{sign}8"]).reshape(-1, 4)
        for word, sign in ((a, a_sign), (b, b_sign))
    )
    lanes.set(d, (x.astype(np.int64) * y).sum(1) + lanes.bits(c, 32))


@instruction(f"<op=add|sub|mad><carry_in=c>(.<half=lo|hi>)?<carry_out=(?:.cc)?>.{_NUMBER}")
@instruction(f"<op=add|sub|mad><carry_in=>(.<half=lo|hi>)?<carry_out=.cc>.{_NUMBER}")
def with_carry(
    warp: Warp, d: Any, *operands: Any, op: str, carry_in: str, half: str | None, carry_out: str, kind: str
) -> None:
    """Runs a step of arithmetic on numbers wider than a register. A subtraction's carry is a borrow."""
    width = WIDTHS[kind]
    x, y = (warp.bits(operand, width).astype(object) for operand in (operands[0], operands[-1]))
    if op == "mad":
        a, b = (warp.get(operand, kind).astype(object) for operand in operands[:2])
        x = (a * b >> (width if half == "hi" else 0)) % (1 << width)
    y = y + warp.bits(_CARRY, 1) if carry_in else y
    total = x - y if op == "sub" else x + y
    warp.set(d, (total % (1 << width)).astype(np.uint64))
    if carry_out:
        warp.set(_CARRY, total >> width != 0)


@instruction(f"<op=div|rem>.{_NUMBER}")
def divide(lanes: Lanes, d: Any, a: Any, b: Any, op: str, kind: str) -> None:
    x, y = lanes.get(a, kind), lanes.get(b, kind)
    if not y[lanes.active].all():
        raise EmulationError("division by zero")
    remainder = np.fmod(x, y)  # PTX divides toward zero, unlike // and %.
    lanes.set(d, remainder if op == "rem" else (x - remainder) // y)


@instruction("sh<side=[lr]>.<kind=[bus](?:16|32|64)>", flow=Flow.BITS)
def shift(lanes: Lanes, d: Any, a: Any, b: Any, side: str, kind: str) -> None:
    x = lanes.get(a, kind)
    if isinstance(b, int) and 0 <= b <= 64:
        count = lanes.get(b, kind)
    else:
        count = np.minimum(lanes.bits(b, 32), 64).astype(x.dtype)  # NumPy clamps long shifts as PTX does.
    lanes.set(d, x << count if side == "l" else x >> count)


@instruction("shf.<side=[lr]>.<mode=wrap|clamp>.b32", flow=Flow.BITS)
def funnel_shift(lanes: Lanes, d: Any, low: Any, high: Any, count: Any, side: str, mode: str) -> None:
    both = lanes.bits(high, 32).astype(np.uint64) << 32 | lanes.bits(low, 32)
    by = lanes.bits(count, 32) & 31 if mode == "wrap" else np.minimum(lanes.bits(count, 32), 32)
    lanes.set(d, both << by >> 32 if side == "l" else both >> by)


@instruction("bfi.b<width=32|64>", flow=Flow.BITS)
def insert_field(lanes: Lanes, d: Any, field: Any, base: Any, start: Any, length: Any, width: str) -> None:
    at, count = (lanes.bits(operand, 8).astype(np.uint64) for operand in (start, length))
    mask = ((1 << count) - 1) << at
    lanes.set(d, lanes.bits(base, int(width)) & ~mask | (lanes.bits(field, int(width)) << at) & mask)


@instruction("bfe.<kind=[us](?:32|64)>", flow=Flow.BITS)
def extract_field(lanes: Lanes, d: Any, a: Any, start: Any, length: Any, kind: str) -> None:
    at, count = (lanes.bits(operand, 8).astype(np.uint64) for operand in (start, length))
    x = lanes.get(a, kind)
    mask = (1 << count) - 1
    field = (x >> np.minimum(at, 64).astype(x.dtype)).astype(np.uint64)  # A signed shift repeats the sign.
    negative = (field >> np.minimum(count - 1, 63) & 1 == 1) & (count > 0) & (kind[0] == "s")
    lanes.set(d, np.where(negative, field | ~mask, field & mask))


@cache
def _products(table: int) -> list[list[int]]:
    """Rewrites a `lop3` table as an XOR of ANDs, and returns the operands of each AND. Most need 2 or 3."""
    present = [sum(table >> row & 1 for row in range(8) if row & ~term == 0) % 2 for term in range(8)]
    return [[i for i in range(3) if term & 4 >> i] for term in range(8) if present[term]]


@instruction("lop3.b32", flow=Flow.BITS)
def truth_table(lanes: Lanes, d: Any, a: Any, b: Any, c: Any, table: int) -> None:
    values = lanes.bits(a, 32), lanes.bits(b, 32), lanes.bits(c, 32)
    terms = [
        reduce(and_, [values[i] for i in term]) if term else lanes.bits(-1, 32) for term in _products(table)
    ]
    lanes.set(d, reduce(xor, terms) if terms else lanes.bits(0, 32))


def set_predicates(
    lanes: Lanes, p: Any, result: np.ndarray, high: np.ndarray | None = None, *, logic: str | None, c: Any
) -> None:
    """Writes the results of a `setp`. In `p|q`, q takes the result for a `high` half, or the complement."""
    outputs = (
        [(p[0], result), (p[1], ~result if high is None else high)] if isinstance(p, list) else [(p, result)]
    )
    other = lanes.bits(c, 1) if logic else None
    for predicate, value in outputs:
        lanes.set(predicate, _BINARY[logic](value, other) if logic else value)


@instruction(f"setp.<op=eq|ne|lt|le|gt|ge>{COMBINED}.<kind=[bus](?:16|32|64)>")
@instruction(f"setp.<op=lo|ls|hi|hs>{COMBINED}.<kind=u(?:16|32|64)>")
def compare(
    lanes: Lanes, p: Any, a: Any, b: Any, c: Any = None, *, op: str, logic: str | None, kind: str
) -> None:
    set_predicates(lanes, p, COMPARISONS[op](lanes.get(a, kind), lanes.get(b, kind)), logic=logic, c=c)


@instruction("<op=popc|clz|brev>.<kind=b32|b64>")
@instruction("<op=bfind(?:.shiftamt)?>.<kind=u32|u64>")
def count_bits(lanes: Lanes, d: Any, a: Any, op: str, kind: str) -> None:
    width = int(kind[1:])
    x = lanes.get(a, kind).astype(np.uint64)
    places = np.arange(width, dtype=np.uint64)
    digits = x[:, None] >> places & 1
    length = (digits * (places + 1)).max(1)
    results = {"popc": digits.sum(1), "clz": width - length, "bfind": length - 1}
    results["bfind.shiftamt"] = np.where(length, width - length, length - 1)
    lanes.set(d, (digits << places[::-1]).sum(1) if op == "brev" else results[op])
