"""Reads a feed-forward block from a checkpoint, and packs it for `mlp` or `moe`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nvfp4._api.pack import pack
from nvfp4._checkpoints import projections
from nvfp4._checkpoints.faults import Fault
from nvfp4._checkpoints.files import AGAIN
from nvfp4._checkpoints.gating import gating, settings_for
from nvfp4._checkpoints.layers import FOUR_BIT
from nvfp4._checkpoints.model import Model, check_chain, is_fused
from nvfp4._core.weights import PackedWeights
from nvfp4.reference.feed_forward import check_activations
from nvfp4.reference.tensor import QuantizedTensor


@dataclass(frozen=True, eq=False)
class Block:
    """A feed-forward block's weights and options on the host, as `Checkpoint.block` reads them.

    The attributes have the names of the arguments of `nvfp4.pack` and `nvfp4.mlp`.

    Attributes:
        gate, up: the weights of the first GEMM: [N, K], or [E, N, K] for experts. `gate` is None if the
            activation has no gate.
        down: the weight of the second GEMM: [K, N], or [E, K, N] for experts.
        bias: None, or `(gate_bias, up_bias)`, either of which may be None.
        down_bias: the bias of the down projection, [K] or [E, K], or None.
        x_global_scale, hidden_global_scale: the calibrated global scales of x and of the hidden values, as
            float32 scalars or [E]. They are None if the checkpoint was not calibrated.
        global_kind: "multiply" or "divide", which says how decoding applies those two scales.
        limit, alpha, beta: the parameters of SwiGLU.
        activation: "swiglu", "geglu" or "relu2".
    """

    gate: QuantizedTensor | None
    up: QuantizedTensor
    down: QuantizedTensor
    bias: tuple[np.ndarray | None, np.ndarray | None] | None
    down_bias: np.ndarray | None
    x_global_scale: Any
    hidden_global_scale: Any
    global_kind: str
    limit: float | None
    alpha: float
    beta: float
    activation: str = "swiglu"


@dataclass(frozen=True, eq=False)
class PackedBlock:
    """A feed-forward block's packed weights and call options, as `Checkpoint.pack` returns them.

    Run it with `nvfp4.mlp(x, p.w_gate_up, p.w_down, **p.options)`, or with `nvfp4.moe` if it has experts.
    """

    w_gate_up: PackedWeights
    w_down: PackedWeights
    options: dict[str, Any]


def _quantized(model: Model, name: str) -> QuantizedTensor:
    for layer in model.members(name):
        if layer.format not in FOUR_BIT:
            found = "not quantized" if layer.format is None else f"{layer.format.upper()}, not 4-bit"
            detail = f"the layer is {found}; run `nvfp4 convert`, or pass it through nvfp4.quantize and pack"
            raise Fault("unsupported", detail, model.label, layer.name)
    weight = projections.read_weight(model, name)
    assert isinstance(weight, QuantizedTensor)
    return weight


def _bias(model: Model, name: str, weight: QuantizedTensor) -> np.ndarray | None:
    bias = projections.read_bias(model, name)
    if bias is not None and bias.shape != weight.shape[:-1]:
        detail = f"the bias has shape {list(bias.shape)} and the weight {list(weight.shape)}; {AGAIN}"
        raise Fault("shape", detail, model.label, name)
    return bias


def _input_scales(model: Model, names: list[str]) -> dict[str, Any]:
    """Returns the fields of `Block` that describe its calibrated input scales."""
    scales = [projections.read_input_scale(model, name) for name in names]
    present = [scale for scale in scales if scale is not None]
    layers = [model.members(name)[0] for name in names]
    kind = layers[0].convention.global_kind
    by_design = model.scheme.partly_calibrated or any(layer.format != "nvfp4" for layer in layers)
    if not present or (by_design and len(present) < len(names)):
        return {"x_global_scale": None, "hidden_global_scale": None, "global_kind": kind}
    for name, scale in zip(names, scales, strict=True):
        if scale is None:
            detail = f"its input scale is missing, though the rest of the block has one; {AGAIN}"
            raise Fault("missing", detail, model.label, name)
    # x is quantized once for gate and up. Should their scales differ, the wider range clips neither.
    wider = np.maximum if kind == "multiply" else np.minimum
    x_scale = wider(present[0], present[-2])
    return {"x_global_scale": x_scale, "hidden_global_scale": present[-1][()], "global_kind": kind}


def read_block(model: Model, block: str, names: list[str]) -> Block:
    """Reads the block named `block`, whose projections are `names`, and splits a fused gate and up."""
    first = names[0]
    stacked = first not in model.layers or first.rpartition(".")[0].endswith("experts")
    gated = len(names) == 3 or is_fused(names)
    settings = settings_for(model.config, block)
    options = gating(settings, model.family(first), stacked, gated, model.label, block)
    weights = [_quantized(model, name) for name in names]
    check_chain({name: weight.shape for name, weight in zip(names, weights, strict=True)}, model.label)
    *biases, down_bias = (_bias(model, name, weight) for name, weight in zip(names, weights, strict=True))
    pair: list[Any] = weights[:-1]
    if not gated:
        pair, biases = [None, *pair], [None, *biases]
    elif len(pair) == 1:
        pair = [projections.half_of_weight(model, first, pair[0], which) for which in (0, 1)]
        fused = biases[0]
        biases = [None if fused is None else projections.half_of_bias(model, first, fused, i) for i in (0, 1)]
    bias = None if all(part is None for part in biases) else (biases[0], biases[1])
    return Block(pair[0], pair[1], weights[-1], bias, down_bias, **_input_scales(model, names), **options)


def pack_block(block: Block, activation_format: str | None, **place: Any) -> PackedBlock:
    options: dict[str, Any] = {"limit": block.limit, "alpha": block.alpha, "beta": block.beta}
    if block.activation != "swiglu":
        options = {"activation": block.activation}
    check_activations(None, (block.up.format, block.down.format), activation_format)
    if activation_format is not None:
        options["activation_format"] = activation_format
    if activation_format == "nvfp4" and block.x_global_scale is not None:
        options |= {
            "x_global_scale": block.x_global_scale,
            "hidden_global_scale": block.hidden_global_scale,
            "global_kind": block.global_kind,
            "recipe": "modelopt" if block.global_kind == "multiply" else "compressed_tensors",
        }
    if block.gate is None:
        first = pack(block.up, bias=None if block.bias is None else block.bias[1], **place)
    else:
        first = pack(block.gate, block.up, bias=block.bias, **place)
    return PackedBlock(first, pack(block.down, bias=block.down_bias, **place), options)
