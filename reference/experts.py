"""The rows of x that belong to each expert. `expert_offsets` holds the cumulative end row of each."""

from itertools import pairwise
from typing import Any

import numpy as np

from nvfp4.reference.arrays import Array, dtype_name, on_device, to_numpy


def check_offsets(offsets: Any, shape: tuple[int, ...], experts: int | None = None) -> Array:
    """Checks `expert_offsets` for x of this shape, and returns them as int32 [E].

    Host offsets are copied. A GPU array is returned as it is, and its values are not read.
    """
    if len(shape) != 2:
        raise ValueError(f"x has shape {shape}, but with expert_offsets it must be [M, K]; reshape it")
    given = offsets if on_device(offsets) else to_numpy(offsets)
    found = tuple(given.shape)
    if len(found) != 1 or found[0] == 0 or experts not in (None, found[0]):
        wanted = "[E]" if experts is None else f"[E={experts}]"
        raise ValueError(
            f"expert_offsets has shape {found}, but must be {wanted}: "
            "the end row of each expert, with no leading 0"
        )
    if on_device(given):
        if dtype_name(given.dtype) != "int32":
            raise TypeError(
                f"expert_offsets has dtype {dtype_name(given.dtype)}; on a GPU, convert it to int32"
            )
        return given
    if given.dtype.kind not in "iu":
        raise TypeError(f"expert_offsets has dtype {given.dtype}, but must hold integers")
    for expert, (begin, end) in enumerate(pairwise([0, *given.tolist()])):
        if not begin <= end <= shape[0]:
            raise ValueError(
                f"expert_offsets[{expert}] is {end}, but must be from {begin} to M={shape[0]}; "
                "pass the cumulative sum of the experts' row counts"
            )
    return given.astype(np.int32)


def expert_rows(offsets: Array, shape: tuple[int, ...]) -> list[slice]:
    """Returns the slice of x's rows that each expert has."""
    ends = check_offsets(to_numpy(offsets), shape).tolist()
    return [slice(begin, end) for begin, end in pairwise([0, *ends])]
