"""The operands of a GEMM as a tensor core sees them: exact values, with the global scale set aside."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4.reference.adders import DEAD, MIN_EXPONENT, Terms, nominal_exponents
from nvfp4.reference.arrays import dtype_name, float_dtype, to_numpy
from nvfp4.reference.formats import (
    BLOCK,
    E4M3,
    E8M0,
    E8M0_NAN,
    E8M0_ONE,
    FLOAT32,
    FORMATS,
    Format,
    decode_e4m3,
    encode_e4m3,
)
from nvfp4.reference.rounding import round_operand
from nvfp4.reference.tensor import QuantizedTensor, check_k, multiplier, tensor_to_numpy, with_one_global

# The scale bytes under which every MXFP4 code is a number of that type.
MXFP4_SCALES = {"bfloat16": range(253), "float16": range(104, 141)}


def mxfp4_misfit(q: QuantizedTensor, dtype: str) -> str | None:
    """Returns why `dtype` cannot hold these MXFP4 weights exactly, or None if it can.

    A block of zeros may have any lower scale.
    """
    allowed = MXFP4_SCALES[dtype]
    scales = to_numpy(q.scales)
    if not scales.size or (int(scales.min()) in allowed and int(scales.max()) in allowed):
        return None  # This avoids the masks below, since the oracle asks on every float16 call.
    bad, low = (scales >= allowed.stop) & (scales != E8M0_NAN), scales < allowed.start
    if low.any():
        bad[low] = (to_numpy(q.codes).reshape(*scales.shape, -1)[low] & 0x77).any(-1)
    if not bad.any():
        return None
    where = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
    least, most = allowed[0] - E8M0_ONE, allowed[-1] - E8M0_ONE
    return (
        f"the MXFP4 weight's scales{list(where)} is 2**{int(scales[where]) - E8M0_ONE}, but {dtype} holds "
        f"its values only from 2**{least} to 2**{most}; "
        + ("pass bfloat16 x" if dtype == "float16" else "rescale the weights")
    )


@lru_cache(maxsize=16)
def _scaled_bytes(form: Format, shift: int | None) -> np.ndarray:
    """Returns float64 [scale byte * 256 + code byte, per_byte], so one look-up decodes and scales a byte."""
    steps = form.scale_values(np.arange(256)).astype(np.float64)
    values = (steps[:, None, None] * form.byte_values).reshape(-1, form.per_byte)
    return values if shift is None else decode_e4m3(encode_e4m3(np.ldexp(values, shift))).astype(np.float64)


@dataclass(frozen=True)
class Operand:
    """One side of a GEMM, as a matrix of R rows of floats or of codes and scales."""

    data: np.ndarray  # floats [R, K], or codes
    scales: np.ndarray  # [R, 0] if there are no block scales
    form: Format | None  # None for floats
    multiplier: np.float32  # the global scale, as a factor
    leading: tuple[int, ...]  # the shape that R stands for
    dtype: str = "bfloat16"  # the type in which a tensor core with no block scales gets the values
    power: int = 0  # The tensor core gets each value times 2**power.
    # These two are for `compute="fp8"`.
    shift: int | None = None  # Each weight is multiplied by 2**shift, and rounded to E4M3.
    token_scales: np.ndarray | None = None  # float32 [R, 1], which multiply each partial sum

    @classmethod
    def of(cls, x: Any, argument: str) -> "Operand":
        """Checks a float array or a QuantizedTensor, and flattens its leading axes into rows."""
        if isinstance(x, QuantizedTensor):
            form = FORMATS[x.format]
            check_k(x.shape[-1], form.k_unit)
            x = tensor_to_numpy(with_one_global(x, argument))
            rows = math.prod(x.shape[:-1])
            codes, scales = (part.reshape(rows, part.shape[-1]) for part in (x.codes, x.scales))
            return cls(codes, scales, form, multiplier(x.global_scale, x.global_kind), x.shape[:-1])
        array = to_numpy(x)
        if array.ndim == 0:
            raise TypeError(f"{argument} is a {type(x).__name__}; pass an array or a QuantizedTensor")
        float_dtype(array, argument)
        *leading, k = array.shape
        check_k(k)
        data = array.reshape(math.prod(leading), k)
        dtype = "float16" if dtype_name(array.dtype) == "float16" else "bfloat16"
        return cls(data, data[:, :0], None, np.float32(1), tuple(leading), dtype)

    def beside(self, other: "Operand") -> "Operand":
        """Returns this operand set to decode its codes, if it has any, to the dtype of `other`."""
        return replace(self, dtype=other.dtype) if self.form else self

    def with_unsigned_scales(self) -> "Operand":
        return replace(self, scales=self.scales & 0x7F) if self.form and self.form.scale is E4M3 else self

    @property
    def k(self) -> int:
        return self.data.shape[1] * (self.form.per_byte if self.form else 1)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | np.ndarray) -> "Operand":
        data, own = self.data[rows], None if self.token_scales is None else self.token_scales[rows]
        return replace(self, data=data, scales=self.scales[rows], leading=(len(data),), token_scales=own)

    def _codes(self) -> np.ndarray:
        """Returns the values of the codes before any scale, as float32 [R, K]."""
        assert self.form is not None
        return self.form.byte_values.take(self.data, 0).reshape(len(self), self.k)

    def values(self, out: np.ndarray | None = None) -> np.ndarray:
        """Returns the values as float64 [R, K], in `out` if that is given.

        Codes times byte scales are exact. Under float32 scales, as in NF4, they are rounded just as
        `dequantize` to the 16-bit type would round them.
        """
        out = np.empty((len(self), self.k)) if out is None else out
        if self.form is None:
            out[...] = round_operand(self.data)
        elif self.form.scale is FLOAT32:
            out[...] = (self._codes() * self.scales.repeat(self.form.block, 1)).astype(self.dtype)
        elif self.form.scale:
            per_byte = self.form.per_byte
            index = np.repeat(self.scales.astype(np.uint16) << 8, self.form.block // per_byte, axis=1)
            index |= self.data
            table = _scaled_bytes(self.form, self.shift)
            table.take(index, 0, out.reshape(*index.shape, per_byte), mode="clip")
        else:
            out[...] = np.ldexp(self._codes(), self.shift) if self.shift else self._codes()
        return np.ldexp(out, self.power, out=out) if self.power else out

    @property
    def least_normal(self) -> float:
        """The least normal magnitude in the tensor core, which aligns smaller values as if they were this."""
        held_as = self.form.element.name if self.form and self.form.per_byte == 1 else self.dtype
        return 2.0 ** MIN_EXPONENT[held_as]

    def decoded_terms(self) -> Terms:
        """Returns the terms that a tensor core with no block scales gets."""
        values = np.ascontiguousarray(self.values().T)
        if self.form and self.form.scale is E8M0:  # Some codes overflow under the two largest scales.
            values = values.astype(np.float32).astype(np.float64)
        return Terms(values, nominal_exponents(values, self.dtype))

    def _scale_exponents(self, per: int) -> np.ndarray:
        """Returns the nominal exponent of the scale of each `per` values, as [K / per, R]."""
        assert self.form is not None
        steps = self.form.scale_values(self.scales).T
        exponents = nominal_exponents(steps, (self.form.scale or E8M0).name)
        return exponents.repeat(self.k // per // len(exponents), 0)

    def block_terms(self) -> Terms:
        """Returns the terms that Blackwell's block-scaled instructions on packed FP4 get."""
        return Terms(np.ascontiguousarray(self.values().T), self._scale_exponents(BLOCK))

    def byte_terms(self) -> Terms:
        """Returns the terms that Blackwell's instructions with a byte for each code get."""
        assert self.form is not None
        exponents = nominal_exponents(self._codes().T, self.form.element.name)
        scaled = np.where(exponents == DEAD, exponents, exponents + self._scale_exponents(1))
        return Terms(np.ascontiguousarray(self.values().T), scaled)
