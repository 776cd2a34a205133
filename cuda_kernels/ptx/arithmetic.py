"""Arithmetic with its rounding spelled out. Left alone, the compiler would fuse a multiply and an add."""

import numpy as np

from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm

add = asm("add.rn.f32 $0, $1, $2;", "f", "ff", pure=True)
subtract = asm("sub.rn.f32 $0, $1, $2;", "f", "ff", pure=True)
multiply = asm("mul.rn.f32 $0, $1, $2;", "f", "ff", pure=True)
divide = asm("div.rn.f32 $0, $1, $2;", "f", "ff", pure=True)
reciprocal = asm("rcp.rn.f32 $0, $1;", "f", "f", pure=True)
fma = asm("fma.rn.f32 $0, $1, $2, $3;", "f", "fff", pure=True)
# These two clamp their result to [0, 1] at no cost. NaN gives 0.
multiply_saturating = asm("mul.rn.sat.f32 $0, $1, $2;", "f", "ff", pure=True)
fma_saturating = asm("fma.rn.sat.f32 $0, $1, $2, $3;", "f", "fff", pure=True)
negate = asm("neg.f32 $0, $1;", "f", "f", pure=True)
magnitude = asm("abs.f32 $0, $1;", "f", "f", pure=True)
minimum = asm("min.NaN.f32 $0, $1, $2;", "f", "ff", pure=True)
maximum = asm("max.NaN.f32 $0, $1, $2;", "f", "ff", pure=True)
maximum_number = asm("max.f32 $0, $1, $2;", "f", "ff", pure=True)  # It ignores an operand that is NaN.

as_float = asm("mov.b32 $0, $1;", "f", "r", pure=True)
as_bits = asm("mov.b32 $0, $1;", "r", "f", pure=True)
narrow_double = asm("{.reg .f64 d; mov.b64 d, {$1, $2}; cvt.rn.f32.f64 $0, d;}", "f", "rr", pure=True)
rotate_left = asm("shf.l.wrap.b32 $0, $1, $1, $2;", "r", "rr", pure=True)
# This shifts its first operand left by one, and brings in the top bit of its second.
append_top_bit = asm("shf.l.wrap.b32 $0, $2, $1, 1;", "r", "rr", pure=True)
mask_or = asm("lop3.b32 $0, $1, $2, $3, 0xEA;", "r", "rrr", pure=True)  # (a & b) | c
# Each nibble of the last operand picks a byte of the result from the eight bytes of the first two.
pick_bytes = asm("prmt.b32 $0, $1, $2, $3;", "r", "rrr", pure=True)
# This multiply is opaque to LLVM, which would move masks across it and lose the cheapest form.
multiply_bits = asm("mul.lo.u32 $0, $1, $2;", "r", "rr", pure=True)
# So is this add, since LLVM unrolls any loop whose trips it can count, and a main loop is unrolled enough.
advance = asm("add.u32 $0, $1, $2;", "r", "rr", pure=True)
# `f(address, pitch, rows)` is opaque too, or every row's offset would be kept in a register.
advance_address = asm("mad.wide.u32 $0, $2, $3, $1;", "l", "lrr", pure=True)

TYPES = {"bfloat16": "bf16", "float16": "f16"}

# These copy one half of a word to both halves. Before a packed multiply, that costs no instruction.
both_low = asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, $1; mov.b32 $0, {lo, lo};}", "r", "r", pure=True)
both_high = asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, $1; mov.b32 $0, {hi, hi};}", "r", "r", pure=True)


def make_fma_pair(dtype: str) -> DeviceFunction:
    """Builds `f(a, b, c)`, which returns a * b + c for words that each hold two 16-bit floats.

    This is Ampere's only bfloat16 arithmetic. When c is -0, later cards assemble a plain multiply.
    """
    return asm(f"fma.rn.{TYPES[dtype]}x2 $0, $1, $2, $3;", "r", "rrr", pure=True)


larger_bf16_pair = asm("max.bf16x2 $0, $1, $2;", "r", "rr", pure=True)


def make_narrow_pair(dtype: str) -> DeviceFunction:
    """Builds `f(a, b)`, which rounds two float32 into a word, with the first in the low half."""
    return asm(f"cvt.rn.{TYPES[dtype]}x2.f32 $0, $2, $1;", "r", "ff", pure=True)


def make_widen_pair(dtype: str) -> DeviceFunction:
    """Builds `f(word)`, which returns a word's two 16-bit floats as float32, the low half first."""
    if dtype == "bfloat16":
        text = "{.reg .b32 t; shl.b32 t, $2, 16; and.b32 $1, $2, 0xffff0000; mov.b32 $0, t;}"
    else:
        text = "{.reg .b16 lo, hi; mov.b32 {lo, hi}, $2; cvt.f32.f16 $0, lo; cvt.f32.f16 $1, hi;}"
    return asm(text, "ff", "r", pure=True)


def make_round_through(dtype: str) -> DeviceFunction:
    """Builds `f(x)`, which rounds a float32 to `dtype` and widens it again."""
    text = {
        "bfloat16": "{.reg .b16 h, z; cvt.rn.bf16.f32 h, $1; mov.b16 z, 0; mov.b32 $0, {z, h};}",
        "float16": "{.reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.f32.f16 $0, h;}",
        "float32": "mov.f32 $0, $1;",
    }[dtype]
    return asm(text, "f", "f", pure=True)


def make_widen_minifloat_pair(kind: str, dtype: str) -> DeviceFunction:
    """Builds `f(word)`, which converts the two low bytes, of the PTX type `kind`, to a pair of `dtype`."""
    convert = f"cvt.rn.{TYPES[dtype]}x2.{kind}x2 $0, pair;"
    return asm(f"{{.reg .b16 pair; cvt.u16.u32 pair, $1; {convert}}}", "r", "r", pure=True)


def make_widen_e2m1(dtype: str, pairs: int) -> DeviceFunction:
    """Builds `f(word)`, which converts each of the low `pairs` bytes of codes to a pair of `dtype`."""
    convert = "".join(f" cvt.rn.{TYPES[dtype]}x2.e2m1x2 ${i}, b{i};" for i in range(pairs))
    split = f".reg .b8 b0, b1, b2, b3; mov.b32 {{b0, b1, b2, b3}}, ${pairs};"
    return asm(f"{{{split}{convert}}}", "r" * pairs, "r", pure=True)


widen_e4m3_pair = make_widen_minifloat_pair("e4m3", "float16")
# `cvt` rounds to a minifloat to nearest even, and saturates. Its first source goes in the high half.
round_to_e4m3 = asm(
    "{.reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, 0f00000000, $1; cvt.u32.u16 $0, pair;}",
    "r",
    "f",
    pure=True,
)
round_to_e4m3_word = asm(
    "{.reg .b16 lo, hi; cvt.rn.satfinite.e4m3x2.f32 lo, $2, $1; cvt.rn.satfinite.e4m3x2.f32 hi, $4, $3; "
    "mov.b32 $0, {lo, hi};}",
    "r",
    "ffff",
    pure=True,
)
round_to_e2m1_word = asm(
    "{.reg .b8 b0, b1, b2, b3; "
    + "".join(f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${2 * i + 2}, ${2 * i + 1}; " for i in range(4))
    + "mov.b32 $0, {b0, b1, b2, b3};}",
    "r",
    "f" * 8,
    pure=True,
)


def make_select(table: np.ndarray) -> DeviceFunction:
    """Builds `f(index)`, which returns an entry of a float32 table.

    It is a chain of selects, because LLVM would put the table in memory.
    """
    selects = "".join(
        f"setp.eq.u32 p, $1, {index}; selp.b32 v, {bits:#x}, v, p; "
        for index, bits in enumerate(table.view("u4").tolist())
    )
    return asm(
        "{.reg .pred p; .reg .b32 v; mov.b32 v, 0; " + selects + "mov.b32 $0, v;}", "f", "r", pure=True
    )
