"""Cuts the part that one process needs out of a weight, for tensor and expert parallelism."""

from typing import NamedTuple

import numpy as np

from nvfp4.reference.formats import FORMATS
from nvfp4.reference.tensor import QuantizedTensor


class Part(NamedTuple):
    """Slices of a weight's values. `experts` is ignored for a matrix, and `k` covers whole blocks."""

    experts: slice
    rows: slice
    k: slice


def cut(values: np.ndarray, part: Part, k: int) -> np.ndarray:
    """Copies a part of `values`, whose last axis stands for `k` of the weight's values."""
    per = k // values.shape[-1]
    start, stop, step = part.k.indices(k)
    if start % per or stop % per or step != 1:
        raise ValueError(f"the part {start}:{stop} of K={k} splits a block; cut at multiples of {per}")
    index = (part.experts, part.rows, slice(start // per, stop // per))
    return values[index[-values.ndim :]].copy()


def cut_quantized(q: QuantizedTensor, part: Part) -> QuantizedTensor:
    """Copies a part of a tensor whose global scale is 1."""
    if q.flat_shape is not None:
        raise ValueError(f"K={q.shape[-1]} is not whole blocks of {FORMATS[q.format].block}; read it whole")
    scales, codes = (cut(each, part, q.shape[-1]) for each in (q.scales, q.codes))
    return QuantizedTensor(codes, scales, format=q.format)
