"""Reads what the config says about a block: its activation, and how many experts it has."""

import re
from typing import Any

import numpy as np

from nvfp4._checkpoints.faults import Fault

_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
# transformers' plain "gelu" is the erf form, which the kernels do not compute.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_tanh", "gelu_new", "gelu_fast"), "geglu"),
    **dict.fromkeys(("relu2", "relu_squared", "squared_relu"), "relu2"),
}
# A config may leave out its family's usual activation.
_USUAL = {"gemma": "gelu_pytorch_tanh", "nemotron": "relu2", "arcee": "relu2"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SHIFTED_UP = ("gpt_oss", "minimax_m3")  # These families multiply by up + 1.
_ONLY_EXPERTS_CLAMP = ("hy_v4",)


def settings_for(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the part of a config that governs the layer `name`, since a multimodal model has several."""
    tower = re.search(r"vision|visual|audio", name)
    keys = ("text", "llm") if tower is None else ("audio",) if tower[0] == "audio" else ("vision",)
    part = next(filter(None, (config.get(f"{key}_config") for key in keys)), None)
    if not isinstance(part, dict):
        return config
    return part if tower else config | part


def expert_count(settings: dict[str, Any]) -> int:
    """Returns the number of experts that the config states, or 0 if it states none."""
    return next((settings[key] for key in _EXPERT_COUNTS if type(settings.get(key)) is int), 0)


def _stated_activation(settings: dict[str, Any]) -> str:
    family = str(settings.get("model_type"))
    usual = next((name for word, name in _USUAL.items() if word in family), "silu")
    return str(next((settings[key] for key in _ACTIVATION_KEYS if settings.get(key)), usual))


def is_ungated(settings: dict[str, Any]) -> bool:
    """Returns whether the config's activation is one that the kernels apply with no gate."""
    return _ACTIVATIONS.get(_stated_activation(settings).lower()) == "relu2"


def gating(
    settings: dict[str, Any], family: str, stacked: bool, gated: bool, file: str, name: str
) -> dict[str, Any]:
    """Returns a block's `activation`, `limit`, `alpha` and `beta`, or raises a fault if no kernel has them.

    `family` is the config's model_type, and `stacked` says whether the block is a stack of experts.
    """

    def refuse(what: str) -> Fault:
        detail = f"{what}; pack its layers yourself, for nvfp4.mlp(activation=...) or nvfp4.gemm"
        return Fault("unsupported", detail, file, name)

    def number(key: str, default: float | None) -> float | None:
        value = settings.get(key, default)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < float("inf")):
            raise Fault("damaged", f"{key} is {value!r} in the config; make it a positive number", file, name)
        return None if value is None else float(value)

    stated, shifted = _stated_activation(settings), family.startswith(_SHIFTED_UP)
    activation = "swiglu" if shifted and stated.lower() == "swigluoai" else _ACTIVATIONS.get(stated.lower())
    if activation is None or gated == (activation == "relu2"):
        raise refuse(f"its activation is {stated!r}, not SwiGLU, GeGLU in its tanh form, or ungated relu2")
    if family.startswith("gemma3n") and np.any(settings.get("activation_sparsity_pattern") or 1):
        raise refuse("its config has activation_sparsity_pattern, which may zero a part of the gate")
    plain = {"activation": activation, "limit": None, "alpha": 1.0, "beta": 0.0}
    if activation != "swiglu":
        return plain
    for key in ("swiglu_limits", "swiglu_limits_shared"):
        if isinstance(limits := settings.get(key), list) and any(limits):
            raise refuse(f"its config has {key}, which may clamp after the SiLU, and SwiGLU clamps before")
    if shifted:
        alpha = number("swiglu_alpha", None) or 1.702
        return plain | {"limit": number("swiglu_limit", 7.0) or None, "alpha": alpha, "beta": 1.0}
    if settings.get("swiglu_alpha") not in (None, 1):
        raise refuse(f"its config has swiglu_alpha, but the activation of model_type {family!r} is not known")
    limit = number("swiglu_limit", 10.0 if family == "deepseek_v4" else None)
    if family.startswith(_ONLY_EXPERTS_CLAMP) and not (stacked or ".experts." in name):
        limit = None
    return plain | {"limit": limit or None}
