"""Finds the float gate and up weights of a model, for the demo."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import nvfp4
from nvfp4._checkpoints import namings

_GATE = re.compile(rf"(.+)\.({namings.GATE}|{namings.GATE_UP}|{namings.NUMBERED[0]})")


class Layer(NamedTuple):
    name: str
    gate: np.ndarray
    up: np.ndarray


def _floats(checkpoint: nvfp4.Checkpoint, model: str, name: str) -> np.ndarray:
    if name not in checkpoint:
        raise ValueError(f"{model} has no {name}.weight")
    weight = checkpoint[name]
    if not isinstance(weight, np.ndarray):
        raise ValueError(f"{name} is {weight.format}; the demo takes a model that is not quantized")
    if weight.ndim not in (2, 3):
        raise ValueError(f"{name} has shape {weight.shape}, and is not a matrix")
    return weight if weight.ndim == 2 else weight[0].copy()  # A stack gives its first expert.


def mlp_layers(model: str, count: int) -> Iterator[Layer]:
    """Yields the first `count` SwiGLU layers of a local folder or a Hugging Face model."""
    checkpoint = nvfp4.open_checkpoint(model)
    gates = [match for name in checkpoint if (match := _GATE.fullmatch(name))]
    if not gates:
        raise ValueError(f"{model} has no safetensors with float gate_proj, gate_up_proj or w1 weights")
    for match in gates[:count]:
        # A checkpoint gives the halves of a fused layer under the separate names.
        parts = (namings.NUMBERED if match[2] in namings.NUMBERED else namings.SEPARATE)[:2]
        yield Layer(match[1], *(_floats(checkpoint, model, f"{match[1]}.{part}") for part in parts))
