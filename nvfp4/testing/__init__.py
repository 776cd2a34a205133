"""Tests anyone's kernel, with emulation, a comparison of bits and a suite of cases. It needs no pytest."""

from nvfp4.testing._bits import assert_bit_exact
from nvfp4.testing._emulate import emulate
from nvfp4.testing._suite import Case, kernel_cases, quantizer_cases

__all__ = ["Case", "assert_bit_exact", "emulate", "kernel_cases", "quantizer_cases"]
