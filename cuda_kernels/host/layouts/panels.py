"""The packed weight layout of the 16-bit tensor-core kernels. It is private and never stored.

A *panel* is 32 weight rows and a *chunk* is 64 k of one panel; chunks lie in [panel, k] order. A panel
is two *strips* of 16 rows. A strip is the A operand of one warp, for `wgmma` and `mma.sync` alike:
lane 4g + t holds rows g and g + 8, which are called *halves* 0 and 1. Row g of a strip's half is

    gate and up:  row 16 * panel + 2g + strip of gate (half 0) or up (half 1)
    one weight:   row 32 * panel + 16 * strip + 2g + half

With gate and up, one thread has both inputs of an activation, two strips give it neighbouring output
columns, and a panel's 16 outputs are one NVFP4 block. With one weight, a strip alone gives it neighbouring
columns and is one block, so twice the results take no more stores. Padding is zero bytes, which decode to 0.
"""

import numpy as np

from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import (
    BLOCK,
    E2M1,
    E4M3,
    E4M3_NAN,
    E4M3_VALUES,
    FORMATS,
    NF4,
    Format,
    look_up,
    unpack_nibbles,
)
from nvfp4.reference.tensor import QuantizedTensor

PANEL_ROWS = 32
CHUNK_K = 64
CHUNK_CODE_BYTES = PANEL_ROWS * CHUNK_K // 2  # uint32 [strip, lane, k16 step]
CHUNK_BYTES = CHUNK_CODE_BYTES + PANEL_ROWS * CHUNK_K // BLOCK  # then scales: uint32 [g, strip, k32 step]
# No format has more bytes of scales than NVFP4, so every chunk fits in CHUNK_BYTES. The other formats'
# scales are kept unchanged, as [g, strip, half], and so are NF4's code bytes, one for each register.

# A word keeps bits 0 to 3 of the even-k code of each of the fragment's four registers here. The odd-k
# code sits 16 bits higher, modulo 32. The places are those that decode in the fewest instructions.
CODE_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (30, 26, 27, 29))

# An NVFP4 scale is kept as the five exponent and three top mantissa bits of float16(scale * 2**7), so no
# subnormal is left to special-case. There is no room for a sign. A word's bytes are [half, k16 step],
# rotated so that the first step's are already where bfloat16 wants them.
SCALE_OFFSET = 7
SCALE_REBIAS = (127 - 15 - SCALE_OFFSET) << 3  # A float32's bits 30 to 20 are this much more than that byte.
SCALE_ROTATION = 4
SCALE_NAN = 0xFF


def recodes_scales(form: Format) -> bool:
    """Returns whether this layout changes the format's scales as described above, or only moves them."""
    return (form.scale, form.block) == (E4M3, BLOCK)


def panel_count(n: int, paired: bool) -> int:
    """Returns the number of panels in a weight of N rows, or if `paired` in gate and up together."""
    return ceil_div(n * (2 if paired else 1), PANEL_ROWS)


def chunk_count(k: int) -> int:
    """Returns the number of chunks that cover K."""
    return ceil_div(k, CHUNK_K)


def by_strip(parts: list[np.ndarray], columns: int) -> np.ndarray:
    """Pads one or two [N, C] arrays, and arranges them as [panel, half, g, strip, columns]."""
    panels = panel_count(len(parts[0]), len(parts) == 2)
    rows = panels * PANEL_ROWS // len(parts)
    padded = [np.pad(part, ((0, rows - len(part)), (0, columns - part.shape[1]))) for part in parts]
    if len(parts) == 1:
        return padded[0].reshape(panels, 2, 8, 2, columns).swapaxes(1, 3)
    return np.stack([part.reshape(panels, 8, 2, columns) for part in padded], 1)


def _code_words(parts: list[QuantizedTensor], chunks: int) -> np.ndarray:
    codes = by_strip([unpack_nibbles(part.codes) for part in parts], chunks * CHUNK_K)
    codes = codes.reshape(-1, 2, 8, 2, chunks, 4, 2, 4, 2)  # k = 64 chunk + 16 step + 8 side + 2 t + odd
    codes = codes.transpose(6, 1, 8, 0, 4, 3, 2, 7, 5)  # side, half, odd, panel, chunk, strip, g, t, step
    words = np.zeros(codes.shape[3:], "<u4")
    scattered = look_up({E2M1: True, NF4: False}, FORMATS[parts[0].format].element, "order of bits")
    for side, half, odd, bit in np.ndindex(2, 2, 2, 4):
        register = 2 * side + half
        place = CODE_BITS[register][bit] + 16 * odd if scattered else 8 * register + 4 * odd + bit
        words |= ((codes[side, half, odd] >> bit) & 1).astype("<u4") << place % 32
    return words.reshape(len(words), chunks, -1)


def _scale_words(parts: list[QuantizedTensor], chunks: int) -> np.ndarray:
    form = FORMATS[parts[0].format]
    row_bytes = form.scale_bytes(CHUNK_K)
    given = [np.ascontiguousarray(q.scales).view(np.uint8) for q in parts]
    if not recodes_scales(form):
        scales = by_strip(given, chunks * row_bytes)
        scales = scales.reshape(len(scales), 2, 8, 2, chunks, row_bytes).transpose(0, 4, 2, 3, 1, 5)
        return np.ascontiguousarray(scales).reshape(len(scales), chunks, -1).view("<u4")
    finite = (E4M3_VALUES[:E4M3_NAN] * 2**SCALE_OFFSET).astype(np.float16).view(np.uint16) >> 7
    recode = np.append(finite, SCALE_NAN).astype(np.uint8)
    scales = by_strip([recode[part] for part in given], chunks * row_bytes)
    scales = scales.reshape(-1, 2, 8, 2, chunks, 2, 2).transpose(0, 4, 2, 3, 5, 1, 6)
    pairs = np.ascontiguousarray(scales).reshape(len(scales), chunks, -1).view("<u4")
    return (pairs << SCALE_ROTATION) | (pairs >> (32 - SCALE_ROTATION))


def pack_panels(weight: QuantizedTensor, up: QuantizedTensor | None = None) -> np.ndarray:
    """Packs NumPy tensors as uint8 [panels, chunks, a chunk's bytes]. No NVFP4 scale may be negative."""
    parts = [weight] if up is None else [weight, up]
    chunks = chunk_count(weight.shape[1])
    return np.concatenate([_code_words(parts, chunks), _scale_words(parts, chunks)], 2).view(np.uint8)
