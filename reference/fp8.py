"""The operands of `compute="fp8"`, which rounds both sides of a GEMM to E4M3 for Hopper's tensor cores."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nvfp4.reference.encoders import ENCODERS
from nvfp4.reference.formats import E2M1_MAX, E4M3, E4M3_MAX, FORMATS, Format
from nvfp4.reference.operands import Operand
from nvfp4.reference.tensor import check_compute, check_pairing

UNSCALED_SHIFT = 6  # This is the shift of FP4, whose every scale is 1.


def weight_shift(form: Format, scales: np.ndarray) -> int:
    """Returns the largest n for which 2**n times any code under one matrix's scales stays within E4M3."""
    used = np.flatnonzero(np.bincount(scales.ravel()))
    steps = np.abs(form.scale_values(used))
    largest = float(steps.max(where=~np.isnan(steps), initial=0)) or 1.0
    return math.frexp(E4M3_MAX / (E2M1_MAX * largest))[1] - 1


def shifted(multiplier: Any, shift: Any) -> Any:
    """Returns the float32 global scale that makes up for a shift."""
    with np.errstate(all="ignore"):
        return np.ldexp(np.float32(multiplier), np.negative(shift), dtype=np.float32)


def _weights(w: Operand) -> Operand:
    """Returns a whole matrix as weights whose every code times its scale is shifted and rounded to E4M3."""
    assert w.form is not None
    shift = weight_shift(w.form, w.scales)
    return replace(w, shift=shift, multiplier=shifted(w.multiplier, shift), dtype=E4M3.name)


def _tokens(x: Operand) -> Operand:
    """Returns x as E4M3 with a scale for each token. A token of floats becomes `quantize(token, "fp8")`."""
    codes, scales = x.data, np.full((len(x), 1), x.multiplier)
    if x.form is None:
        with np.errstate(all="ignore"):
            values = x.data.astype(np.float32)
            largest = np.abs(values).max(1, where=np.isfinite(values), initial=0, keepdims=True)
            scales = largest / np.float32(E4M3_MAX)
            scales[scales == 0] = 1
            codes = ENCODERS["fp8"].encode(values, scales, "float32")[0]
    return Operand(
        codes, codes[:, :0], FORMATS["fp8"], np.float32(1), x.leading, E4M3.name, token_scales=scales
    )


def fp8_operands(x: Operand, w: Operand) -> tuple[Operand, Operand]:
    if w.form is None:
        raise TypeError("compute='fp8' takes 4-bit weights, but the weight is floats; quantize it")
    check_compute("fp8", w.form.name)
    if x.form is not None:
        check_pairing(x.form.name, w.form.name, "fp8")
    return _tokens(x), _weights(w)
