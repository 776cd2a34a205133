"""A float or quantized matrix as the tensor core sees it: exact values, with the global scale set aside."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from nvfp4.reference import formats
from nvfp4.reference.adders import Terms, nominal_exponents
from nvfp4.reference.arrays import dtype_name, float_dtype, to_numpy
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.rounding import round_operand
from nvfp4.reference.tensor import QuantizedTensor, check_k, multiplier, tensor_to_numpy, with_one_global


@cache
def _scaled_pairs() -> np.ndarray:
    """float64 [scale byte * 256 + code byte, 2]: one look-up decodes and scales two values."""
    pairs = formats.decode_e2m1(formats.unpack_nibbles(np.arange(256)[:, None]))
    return (formats.E4M3_VALUES[:, None, None] * pairs).astype(np.float64).reshape(-1, 2)


@dataclass(frozen=True)
class Operand:
    data: np.ndarray  # floats [R, K], or packed codes [R, K/2]
    scales: np.ndarray | None
    multiplier: np.float32
    leading: tuple[int, ...]  # the shape that R stands for

    @classmethod
    def of(cls, x: Any, argument: str) -> "Operand":
        if isinstance(x, QuantizedTensor):
            x = tensor_to_numpy(with_one_global(x, argument))
            codes, scales = (part.reshape(-1, part.shape[-1]) for part in (x.codes, x.scales))
            return cls(codes, scales, multiplier(x.global_scale, x.global_kind), x.shape[:-1])
        array = to_numpy(x)
        if array.ndim == 0:
            raise TypeError(f"{argument} is a {type(x).__name__}; pass an array or a QuantizedTensor")
        float_dtype(array, argument)
        *leading, k = array.shape
        check_k(k)
        return cls(array.reshape(math.prod(leading), k), None, np.float32(1), tuple(leading))

    @property
    def k(self) -> int:
        return self.data.shape[1] * (1 if self.scales is None else 2)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | np.ndarray) -> "Operand":
        data = self.data[rows]
        scales = None if self.scales is None else self.scales[rows]
        return replace(self, data=data, scales=scales, leading=(len(data),))

    def values(self, out: np.ndarray | None = None) -> np.ndarray:
        """float64 [R, K]."""
        out = np.empty((len(self), self.k)) if out is None else out
        if self.scales is None:
            out[...] = round_operand(self.data)
        else:
            index = np.repeat(self.scales.astype(np.uint16) << 8, BLOCK // 2, axis=1)
            index |= self.data
            _scaled_pairs().take(index, 0, out.reshape(*index.shape, 2), mode="clip")
        return out

    @property
    def format(self) -> str:
        """The 16-bit type of the values. A code times a scale is a normal number in both."""
        return "float16" if dtype_name(self.data.dtype) == "float16" else "bfloat16"

    def terms(self, per_block: bool) -> Terms:
        values = np.ascontiguousarray(self.values().T)
        if per_block:
            assert self.scales is not None
            return Terms(values, nominal_exponents(formats.decode_e4m3(self.scales.T), "e4m3"))
        return Terms(values, nominal_exponents(values, self.format))
