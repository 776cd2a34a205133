"""Float32 arithmetic on one value or on a pair, so that an activation is written once for both.

A pair takes one `f32x2` instruction where there is one, which only Blackwell has. The bits are the same.
"""

from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm, scalar_or_pair


def _twice(text: str, inputs: int) -> DeviceFunction:
    """Builds an operation that has no packed form. In `text`, {0} is the result and {1} the first input."""
    scalar = text.format(*(f"${i}" for i in range(1 + inputs)))
    halves = [text.format(f"half{half}", *(f"${2 * i + 2 + half}" for i in range(inputs))) for half in (0, 1)]
    pair = f"{{.reg .f32 half0, half1; {' '.join(halves)} mov.f32 $0, half0; mov.f32 $1, half1;}}"
    return scalar_or_pair(
        asm(scalar, "f", "f" * inputs, pure=True), asm(pair, "ff", "ff" * inputs, pure=True)
    )


def _packed(name: str, inputs: int) -> DeviceFunction:
    names = ", ".join(f"w{i}" for i in range(1 + inputs))
    joins = "".join(f"mov.b64 w{i}, {{${2 * i}, ${2 * i + 1}}}; " for i in range(1, 1 + inputs))
    pair = f"{{.reg .b64 {names}; {joins}{name}.rn.f32x2 {names}; mov.b64 {{$0, $1}}, w0;}}"
    scalar = f"{name}.rn.f32 {names.replace('w', '$')};"
    return scalar_or_pair(
        asm(scalar, "f", "f" * inputs, pure=True), asm(pair, "ff", "ff" * inputs, pure=True)
    )


add, subtract, multiply, fma = _packed("add", 2), _packed("sub", 2), _packed("mul", 2), _packed("fma", 3)
negate, magnitude = _twice("neg.f32 {0}, {1};", 1), _twice("abs.f32 {0}, {1};", 1)
minimum, maximum = _twice("min.NaN.f32 {0}, {1}, {2};", 2), _twice("max.NaN.f32 {0}, {1}, {2};", 2)
# This moves the low bits of a float to its exponent.
shift_to_exponent = _twice("{{.reg .b32 t; mov.b32 t, {1}; shl.b32 t, t, 23; mov.b32 {0}, t;}}", 1)
# `f(z, a, b)` returns a if z < 0, and otherwise b.
if_negative = _twice("{{.reg .pred p; setp.lt.f32 p, {1}, 0f00000000; selp.f32 {0}, {2}, {3}, p;}}", 3)
