"""A language model's feed-forward block on 4-bit NVFP4 weights, with a NumPy oracle for every output bit."""

import importlib
from types import ModuleType

from nvfp4 import reference
from nvfp4._api.feed_forward import mlp, moe
from nvfp4._api.from_packed import from_packed
from nvfp4._api.operations import gate_up, gate_up_geglu, gate_up_swiglu, gemm
from nvfp4._api.pack import pack, unpack
from nvfp4._api.plan import Plan, plan
from nvfp4._api.quantize import dequantize, quantize
from nvfp4._api.shard import shard
from nvfp4._api.stack import stack
from nvfp4._api.swizzle import swizzle_scales, unswizzle_scales
from nvfp4._api.verify import Verification, verify
from nvfp4._api.warm_up import warm_up
from nvfp4._checkpoints.blocks import Block, PackedBlock
from nvfp4._checkpoints.checkpoint import Checkpoint, open_checkpoint
from nvfp4._core.weights import PackedWeights
from nvfp4._explain import Explanation, explain
from nvfp4.reference.tensor import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "Block",
    "Checkpoint",
    "Explanation",
    "PackedBlock",
    "PackedWeights",
    "Plan",
    "QuantizedTensor",
    "Verification",
    "dequantize",
    "explain",
    "from_packed",
    "gate_up",
    "gate_up_geglu",
    "gate_up_swiglu",
    "gemm",
    "mlp",
    "moe",
    "open_checkpoint",
    "pack",
    "plan",
    "quantize",
    "reference",
    "shard",
    "stack",
    "swizzle_scales",
    "unpack",
    "unswizzle_scales",
    "verify",
    "warm_up",
]

_LAZY_MODULES = ("layout", "testing")


def __getattr__(name: str) -> ModuleType:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'nvfp4' has no attribute {name!r}")
    return importlib.import_module(f"nvfp4.{name}")
