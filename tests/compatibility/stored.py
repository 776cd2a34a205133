"""Opens what a release stored, and reduces it to digests of its values."""

import hashlib
import pickle
from pathlib import Path

import numpy as np

import nvfp4
from nvfp4 import reference
from nvfp4.reference.arrays import to_numpy

RELEASES = Path(__file__).parent / "releases"
HIDDEN = 64  # Every stored matrix is 64 x 64.
ADDERS = ["ampere", "hopper", "blackwell"]
# The options of `quantize` for each stored module.
MODULES = {
    "modelopt": {},
    "compressed_tensors": {"recipe": "compressed_tensors"},
    "mxfp4": {"format": "mxfp4"},
    "fp4": {"format": "fp4"},
    "nf4": {"format": "nf4"},
}


def digest(array):
    array = np.ascontiguousarray(to_numpy(array))
    return f"{array.dtype} {list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:24]}"


def ramp(*shape):
    """Values that depend on no random number generator."""
    return ((np.arange(np.prod(shape)) * 37 % 101 - 50) / 32).astype(np.float32).reshape(shape)


def of_pickle(path):
    q = pickle.loads(path.read_bytes())
    found = {"format": q.format, "kind": q.global_kind, "values": digest(nvfp4.dequantize(q))}
    if q.shape == (HIDDEN, HIDDEN) and q.format != "fp8" and q.expert_offsets is None:
        x = ramp(3, HIDDEN)
        found |= {adder: digest(reference.gate_up_swiglu(x, q, q, summation=adder)) for adder in ADDERS}
    return found


def of_folder(path):
    checkpoint = nvfp4.open_checkpoint(path)
    layers = {
        name: digest(nvfp4.dequantize(layer) if isinstance(layer, nvfp4.QuantizedTensor) else layer)
        for name, layer in checkpoint.items()
    }
    return {"layers": layers, "tensors": sorted(checkpoint.tensors)}


def of_state(state):
    import torch

    return {name: f"{t.dtype} {digest(t.reshape(-1).view(torch.uint8))}" for name, t in state.items()}


def new_module(name, values):
    """`name` is like "moe-nf4", and `values(*shape)` supplies every weight, bias and input scale."""
    import nvfp4.torch

    kind, style = name.split("-")
    leading = (2,) if kind == "moe" else ()

    def weight():
        parts = [nvfp4.quantize(values(HIDDEN, HIDDEN), **MODULES[style]) for _ in range(2)]
        return nvfp4.stack(parts) if leading else parts[0]

    weights = [weight() for _ in range(3)]
    options = {"bias": tuple(values(2, *leading, HIDDEN)), "down_bias": values(*leading, HIDDEN)}
    if weights[0].format == "nvfp4":
        x_scale, hidden_scale = np.abs(values(2, *leading))
        options |= {"x_global_scale": x_scale, "hidden_global_scale": hidden_scale}
        options |= {"global_kind": weights[0].global_kind, "activation_format": "nvfp4"}
    return (nvfp4.torch.MoE if leading else nvfp4.torch.MLP)(*weights, **options)


def of_module(module):
    import torch

    routing = [torch.tensor([[0, 1], [1, -1], [1, 0]]), torch.full((3, 2), 0.5)]
    result = module(torch.from_numpy(ramp(3, HIDDEN)), *routing * hasattr(module, "num_experts"))
    return {"state": of_state(module.state_dict()), "result": digest(result)}
