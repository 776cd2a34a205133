"""The variants of each tile's kernel that the tests run. `test_variants.py` says what they cover."""

from functools import cache
from typing import NamedTuple

from nvfp4._backends.select import BACKENDS
from nvfp4.cuda_kernels.host.families import FAMILIES, SM90_FP8, SM100_F16
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.reference.formats import FORMATS, WEIGHT_FORMATS
from nvfp4.reference.operations import OPERATIONS
from tests.pairs import all_pairs, in_turn
from tests.support import DTYPES

FLOAT_X = ("bfloat16", "float16")


class Variant(NamedTuple):
    """The choices that make a GEMM take another kernel. With a bias, SwiGLU also gets its parameters."""

    op: str
    format: str
    x_dtype: str
    out_dtype: str
    bias: bool
    experts: bool
    odd_n: bool
    in_place: bool = False  # whether a block-scaled tile gets NVFP4 x that it need not arrange
    one_multiply: bool = False  # whether the call leaves split-K to the plan, and so has a `weight_shift`

    def __str__(self):
        return "-".join([*self[:4], *(name for name in self._fields[4:] if getattr(self, name))])


def has_one_multiply(tile):
    return BACKENDS[tile.backend].weight_shift(tile, "nvfp4") != 0


def options_of(family):
    if family.block_scaled:
        formats = [format for format in WEIGHT_FORMATS if FORMATS[format].x_formats]
        x_dtypes = {x for format in formats for x in FORMATS[format].x_formats}
    elif family in (SM90_FP8, SM100_F16):
        formats = [format for format in WEIGHT_FORMATS if any(t.takes(format) for t in family.tiles)]
        x_dtypes = ["bfloat16"] if family.compute else FLOAT_X  # FP8's GEMM is the same for any x.
    else:
        formats, x_dtypes = WEIGHT_FORMATS, [*FLOAT_X, "nvfp4"]
    both, experts = (False, True), any(tile.takes_experts for tile in family.tiles)
    shifts = any(map(has_one_multiply, family.tiles))
    flags = both, both[: 1 + experts], both, both[: 1 + family.block_scaled], both[: 1 + shifts]
    choices = [OPERATIONS, formats, x_dtypes, [*DTYPES, "nvfp4"], *flags]
    return dict(zip(Variant._fields, choices, strict=True))


def possible(case):
    """Says whether a call could have these choices, which may be only some of a variant's and its tile."""
    tile, format, x_dtype = case.get("tile"), case.get("format"), case.get("x_dtype")
    quantizes = case.get("out_dtype") == "nvfp4"
    if quantizes and case.get("odd_n"):
        return False
    if format and x_dtype not in (None, *FLOAT_X, *FORMATS[format].x_formats):
        return False
    if case.get("in_place") and {format, x_dtype} - {None, "nvfp4"}:
        return False
    unshifted = format not in (None, "nvfp4") or case.get("experts") or (tile and not has_one_multiply(tile))
    if case.get("one_multiply") and unshifted:
        return False
    if tile is None:
        return True
    if (format and not tile.takes(format)) or (case.get("experts") and not tile.takes_experts):
        return False
    ungated = "op" in case and not OPERATIONS[case["op"]].gated
    heavy = quantizes and (ungated or case.get("bias") or format not in (None, "nvfp4"))
    return tile.takes_any_epilogue or not heavy


@cache
def _paired_with_tiles(family):
    return all_pairs({"tile": family.tiles, **options_of(family)}, possible)


@cache
def _paired(family):
    return [Variant(**case) for case in all_pairs(options_of(family), possible)]


def variants_of(tile: Tile):
    """Returns variants that give a tile every value of every option, and its family every pair of values."""
    cases = (case for case in _paired_with_tiles(FAMILIES[tile.family]) if case["tile"] == tile)
    return [Variant(*(case[name] for name in Variant._fields)) for case in cases]


def turns_of(tile: Tile, name):
    """Returns variants that the tile takes, in an order that `name` decides."""
    variants = in_turn(name, _paired(FAMILIES[tile.family]))
    return [variant for variant in variants if possible({"tile": tile, **variant._asdict()})]
