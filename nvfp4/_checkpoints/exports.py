"""Defines the config that describes a checkpoint that we write. Every later release must read it."""

from typing import Any

import nvfp4
from nvfp4._checkpoints import conventions
from nvfp4._checkpoints.conventions import Convention
from nvfp4.reference.formats import BLOCK, FORMATS

_MODELOPT = (conventions.MODELOPT, conventions.MODELOPT_STACK)


def _producer() -> dict[str, str]:
    """Returns the config's "producer" entry.

    Servers refuse any name but "modelopt", so the name and version describe the layout and not the writer.
    """
    return {"name": "modelopt", "version": "0.49.0", "written_by": f"nvfp4 {nvfp4.__version__}"}


def _numbers(format: str) -> dict[str, Any]:
    return {"dynamic": False, "num_bits": 4, "type": "float", "group_size": FORMATS[format].block}


def _algorithm(calibrated: bool) -> str:
    return "NVFP4" if calibrated else "W4A16_NVFP4"


def _modelopt(ignore: list[str], calibrated: bool) -> dict[str, Any]:
    inputs = {"input_activations": _numbers("nvfp4")} if calibrated else {}
    return {
        "config_groups": {"group_0": {**inputs, "weights": _numbers("nvfp4"), "targets": ["Linear"]}},
        "ignore": ignore,
        "quant_algo": _algorithm(calibrated),
        "group_size": BLOCK,
        "producer": _producer(),
        "quant_method": "modelopt",
    }


def _compressed_tensors(ignore: list[str], format: str, calibrated: bool) -> dict[str, Any]:
    dtype, strategy = {"nvfp4": ("float8_e4m3fn", "tensor_group"), "mxfp4": ("uint8", "group")}[format]
    weights = _numbers(format) | {"scale_dtype": f"torch.{dtype}", "strategy": strategy, "symmetric": True}
    inputs = weights | {"dynamic": "local"} if calibrated else None
    name = f"{format}-pack-quantized"
    group = {"format": name, "input_activations": inputs, "targets": ["Linear"], "weights": weights}
    return {
        "config_groups": {"group_0": group},
        "format": name,
        "ignore": ignore,
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def quantization_config(
    convention: Convention, ignore: list[str], format: str = "nvfp4", calibrated: bool = False
) -> dict[str, Any]:
    """Returns the config's entry of that name. `calibrated` says that every layer has an input scale."""
    if convention in _MODELOPT and format == "nvfp4":
        return _modelopt(ignore, calibrated)
    if convention == conventions.COMPRESSED_TENSORS and format in ("nvfp4", "mxfp4"):
        return _compressed_tensors(ignore, format, calibrated)
    if convention == conventions.GPT_OSS:
        return {"quant_method": "mxfp4", "modules_to_not_convert": ignore}
    if convention == conventions.BITSANDBYTES:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}
        return {"quant_method": "bitsandbytes", **settings, "llm_int8_skip_modules": ignore}
    raise ValueError(f"no config describes {format} weights under these names; use NVFP4, MXFP4 or NF4")


def modelopt_config(ignore: list[str], calibrated: bool = False) -> dict[str, Any]:
    """Returns the contents of hf_quant_config.json."""
    settings = {"quant_algo": _algorithm(calibrated), "kv_cache_quant_algo": None, "group_size": BLOCK}
    return {"producer": _producer(), "quantization": settings | {"exclude_modules": ignore}}
