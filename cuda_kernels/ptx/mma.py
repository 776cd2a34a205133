"""Warp-level matrix multiplication ("mma.sync"), with A in registers and B read by "ldmatrix".

Accumulators are a tuple of quads, one for each strip and each octet j (8 tokens). Lane 4g + t has
row g at tokens 8j + 2t and 8j + 2t + 1, then row g + 8 at the same two.
"""

from collections.abc import Callable

from nvfp4.cuda_kernels.ptx.arithmetic import TYPES
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm
from nvfp4.reference.arrays import ceil_div

Quad = tuple[float, float, float, float]
Accumulators = tuple[Quad, ...]

_LOAD = "ldmatrix.sync.aligned.m8n8.x{}.shared.b16"
_BLOCK_SCALED = {  # The key is the kind, and x's type is filled in.
    "mxf4nvf4": "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.{}.f32.ue4m3",
    "mxf4": "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.{}.f32.ue8m0",
    "mxf8f6f4": "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.{}.f32.ue8m0",
    "f8f6f4": "m16n8k32.row.col.kind::f8f6f4.f32.e2m1.{}.f32",
}

# Lane 8r + i names row i of matrix r. Lane 4g + t receives word t of row g of each.
load_matrices = asm(_LOAD.format(4) + " {$0, $1, $2, $3}, [$4];", "rrrr", "r")


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def zeros(count: int) -> DeviceFunction:
    text = " ".join(f"mov.f32 ${i}, 0f00000000;" for i in range(count))
    return asm(text, "f" * count, nest=4)


def _step(
    tokens: int, strips: int, stride: int, extra: int, instruction: Callable[[str, int, int], str]
) -> DeviceFunction:
    """Builds `acc = f(acc, fragments, address, *extra)`, which multiplies one step of k.

    B is read 16 tokens at a time, `stride` bytes apart.
    `instruction(its four matrix operands, strip, octet)` spells one product.
    """
    octets, acc = tokens // 8, strips * tokens // 2
    address, lines = 2 * acc + 4 * strips, [".reg .b32 b0, b1, b2, b3;"]
    for octet in range(octets):
        if octet % 2 == 0:
            load = _LOAD.format(4) + " {b0, b1, b2, b3}" if octets > 1 else _LOAD.format(2) + " {b0, b1}"
            lines.append(f"{load}, [${address}+{octet // 2 * stride}];")
        for strip in range(strips):
            d, a = registers(4 * (strip * octets + octet), 4), registers(2 * acc + 4 * strip, 4)
            b = "{b2, b3}" if octet % 2 else "{b0, b1}"
            lines.append(instruction(f"{d}, {a}, {b}, {d}", strip, octet))
    return asm("{" + "\n\t".join(lines) + "}", "f" * acc, "r" * (4 * strips + 1 + extra), tied=True, nest=4)


def multiply_16_bit(dtype: str, tokens: int, strips: int, token_bytes: int) -> DeviceFunction:
    """Builds `acc = f(acc, fragments, this lane's address in x)`, which multiplies 16 k."""
    name = "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32".format(TYPES[dtype])
    return _step(tokens, strips, 16 * token_bytes, 0, lambda matrices, *_: f"{name} {matrices};")


def multiply_block_scaled(
    kind: str, x_format: str, tokens: int, token_bytes: int, step: int
) -> DeviceFunction:
    """Builds `acc = f(acc, fragments, this lane's address in x, weight scales, x scales)` for one panel.

    A scale register serves 32 rows, lane 4g + t holding row 8t + g. The selectors pick the first byte of
    this `step` of a chunk, and a strip's or an octet's lanes. "f8f6f4" ignores the scales.
    """
    name = "mma.sync.aligned." + _BLOCK_SCALED[kind].format("e4m3" if x_format == "fp8" else "e2m1")
    weight_scales = 2 * tokens + 9

    def instruction(matrices: str, strip: int, octet: int) -> str:
        x_scales = weight_scales + 1 + octet // 4
        scales = f", ${weight_scales}, {{{step}, {strip}}}, ${x_scales}, {{{step}, {octet % 4}}}"
        return f"{name} {matrices}{'' if kind == 'f8f6f4' else scales};"

    return _step(tokens, 2, 16 * token_bytes, 1 + ceil_div(tokens, 32), instruction)


# `f(quad, even, odd)` multiplies each token's accumulators. It is not pure, so that the compiler cannot put
# it off and keep every factor in a register.
scale_tokens_of = asm(
    "mul.rn.f32 $0, $4, $8; mul.rn.f32 $1, $5, $9; mul.rn.f32 $2, $6, $8; mul.rn.f32 $3, $7, $9;",
    "ffff",
    "ff",
    tied=True,
)
