"""The packed weight layout of `compute="fp8"`. It is private and never stored.

Panels, chunks, strips and halves are those of `panels`, and a chunk has the same size. A step is 32 k.

A lane's four words of codes are [step, half]. Each has 8 neighbouring k of one row, which share a block
scale, so that one look-up decodes it. The tensor core expects lane t to have k = 4t to 4t + 3 and the four
that are 16 further, so x is reordered to match. That stays inside one instruction, and changes no bit.

A word's magnitudes keep their nibbles. The signs of its first four codes are the top bits of its bytes, and
those of the others lie four bits lower.

A lane's word of scales is [half, step]. Each byte is an index into a table that has the E4M3 bytes of the 8
magnitudes times that scale. It includes the matrix's shift, so that one table serves every matrix.
"""

from nvfp4.reference.formats import E4M3, E8M0, Format, look_up

STEP_K = 32
TABLE_ENTRIES, ENTRY_BYTES = 256, 8
NAN_INDEX = 0xFF

# MXFP4's shifted scales reach 2**6. This lifts that to the last index, so that every smaller one has a place.
E8M0_LIFT = 121


def index_offset(form: Format, shift: int) -> int:
    """Returns what a shift adds to a scale's index, modulo 256. NVFP4's scales are recoded as in `panels`."""
    return look_up({E4M3: 8 * shift, E8M0: shift + E8M0_LIFT, None: 0}, form.scale, "FP8 index") % 256
