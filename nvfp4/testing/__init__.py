"""Tests anyone's kernel, with a comparison of bits and a conformance suite. It does not import pytest."""

from nvfp4.testing._bits import assert_bit_exact
from nvfp4.testing._suite import Case, kernel_cases, quantizer_cases

__all__ = ["Case", "assert_bit_exact", "kernel_cases", "quantizer_cases"]
