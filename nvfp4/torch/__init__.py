"""PyTorch custom ops and modules on 4-bit weights, and their way into a transformers model."""

from nvfp4.torch import _peft  # noqa: F401 (registers its hook)
from nvfp4.torch._functions import (
    dequantize,
    fake_quantize,
    gate_up,
    gate_up_geglu,
    gate_up_swiglu,
    gemm,
    mlp,
    moe,
    quantize,
)
from nvfp4.torch._handles import pack
from nvfp4.torch._linear import Linear
from nvfp4.torch._load import from_pretrained, load_model
from nvfp4.torch._modules import MLP, MoE
from nvfp4.torch._replace import quantize_model, replace_mlps
from nvfp4.torch._sites import Report
from nvfp4.torch._warm_up import warm_up

__all__ = [
    "MLP",
    "Linear",
    "MoE",
    "Report",
    "dequantize",
    "fake_quantize",
    "from_pretrained",
    "gate_up",
    "gate_up_geglu",
    "gate_up_swiglu",
    "gemm",
    "load_model",
    "mlp",
    "moe",
    "pack",
    "quantize",
    "quantize_model",
    "replace_mlps",
    "warm_up",
]
