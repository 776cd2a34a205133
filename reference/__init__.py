"""The specification, in NumPy: what every kernel must compute, to the bit."""

from nvfp4.reference.activation import geglu, relu2, sigmoid, swiglu
from nvfp4.reference.adders import Summation
from nvfp4.reference.feed_forward import mlp, moe
from nvfp4.reference.formats import (
    decode_e2m1,
    decode_e4m3,
    decode_e8m0,
    encode_e2m1,
    encode_e4m3,
    encode_e8m0,
    pack_nibbles,
    unpack_nibbles,
)
from nvfp4.reference.operations import gate_up, gate_up_geglu, gate_up_swiglu, gemm
from nvfp4.reference.products import error_bound, matmul
from nvfp4.reference.quantization import dequantize, quantize

__all__ = [
    "Summation",
    "decode_e2m1",
    "decode_e4m3",
    "decode_e8m0",
    "dequantize",
    "encode_e2m1",
    "encode_e4m3",
    "encode_e8m0",
    "error_bound",
    "gate_up",
    "gate_up_geglu",
    "gate_up_swiglu",
    "geglu",
    "gemm",
    "matmul",
    "mlp",
    "moe",
    "pack_nibbles",
    "quantize",
    "relu2",
    "sigmoid",
    "swiglu",
    "unpack_nibbles",
]
