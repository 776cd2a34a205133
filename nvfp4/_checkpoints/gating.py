"""Reads what the config says about a block: its activation, and how many experts it has."""

import re
from typing import Any

from nvfp4._checkpoints.faults import Fault

_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "mlp_hidden_act")
_SWIGLU = ("silu", "swish", "swiglu")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SHIFTED_UP = ("gpt_oss", "minimax_m3")  # These families multiply by up + 1.
_ONLY_EXPERTS_CLAMP = ("hy_v4",)


def settings_for(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the part of a config that governs the layer `name`, since a multimodal model has several."""
    tower = re.search(r"vision|visual|audio", name)
    key = "text_config" if tower is None else "audio_config" if tower[0] == "audio" else "vision_config"
    if not isinstance(part := config.get(key), dict):
        return config
    return part if tower else config | part


def expert_count(settings: dict[str, Any]) -> int:
    """Returns the number of experts that the config states, or 0 if it states none."""
    return next((settings[key] for key in _EXPERT_COUNTS if type(settings.get(key)) is int), 0)


def gating(settings: dict[str, Any], family: str, stacked: bool, file: str, name: str) -> dict[str, Any]:
    """Returns the `limit`, `alpha` and `beta` of a block's activation, or raises a fault if it is not SwiGLU.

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

    default = "gelu_pytorch_tanh" if "gemma" in family else "silu"  # A config may leave its default out.
    activation = next((settings[key] for key in _ACTIVATION_KEYS if settings.get(key)), default)
    shifted = family.startswith(_SHIFTED_UP)
    if str(activation).lower() not in (*_SWIGLU, *(["swigluoai"] if shifted else [])):
        raise refuse(f"its activation is {activation!r}, not SwiGLU")
    for key in ("swiglu_limits", "swiglu_limits_shared"):
        if isinstance(limits := settings.get(key), list) and any(limits):
            raise refuse(f"its config has {key}, which may clamp after the SiLU, and SwiGLU clamps before")
    if shifted:
        alpha = number("swiglu_alpha", None) or 1.702
        return {"limit": number("swiglu_limit", 7.0) or None, "alpha": alpha, "beta": 1.0}
    if settings.get("swiglu_alpha") not in (None, 1):
        raise refuse(f"its config has swiglu_alpha, but the activation of model_type {family!r} is not known")
    limit = number("swiglu_limit", 10.0 if family == "deepseek_v4" else None)
    if family.startswith(_ONLY_EXPERTS_CLAMP) and not (stacked or ".experts." in name):
        limit = None
    return {"limit": limit or None, "alpha": 1.0, "beta": 0.0}
