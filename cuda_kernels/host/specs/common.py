"""The records and sizes that several kernels' specs share."""

from typing import NamedTuple

from nvfp4.cuda_kernels.runtime.signature import F32, U32, Pointer

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


class Scalar(NamedTuple):
    """A float32 that is read from `pointer` on the GPU, or is `value` if that is 0."""

    pointer: int
    value: F32
    stride: int = 0  # the bytes to the next expert's, or 0 if they share one


class Rows(NamedTuple):
    """The rows of x [M, K] and their experts, for the grouped forms of the elementwise kernels."""

    offsets: Pointer = 0  # `expert_offsets`, or 0 if the rows are not grouped
    experts: U32 = 1
    m: U32 = 0
    row_blocks: U32 = 0  # K / 16
