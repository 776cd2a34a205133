"""Reads what the config files say about quantization, and refuses formats that only look like ours."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from nvfp4._checkpoints.faults import Fault, unsupported
from nvfp4._checkpoints.files import AGAIN, read_json
from nvfp4._checkpoints.sources import CONFIG, MODELOPT_CONFIG, Source

_CT_FORMATS = {"nvfp4-pack-quantized": ("nvfp4", 16), "mxfp4-pack-quantized": ("mxfp4", 32)}
_FOREIGN_TENSORS = {
    "pre_quant_scale": "NVFP4_AWQ or SmoothQuant",
    "svdquant_lora_a": "NVFP4_SVD",
    "qweight": "GPTQ or AWQ",
    "weight_zero_point": "asymmetric quantization",
    "weight_g_idx": "activation reordering",
    "weight_shape": "compressed-tensors' integer pack-quantized format",
    "weight_scale_inv": "block FP8",
    "bitsandbytes__fp4": "bitsandbytes fp4",
    "SCB": "bitsandbytes int8",
}


class Scheme(NamedTuple):
    """The format that the config states, if any, and whether every NVFP4 layer should have an input scale."""

    format: str | None = None
    calibrated: bool = False


def _section(config: dict[str, Any], key: str, file: Path) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise Fault("damaged", f"{key} is {section!r}, not an object; correct it, or {AGAIN}", file)
    return section


def _modelopt(settings: dict[str, Any], file: Path) -> Scheme:
    settings = _section(settings, "quantization", file) or settings
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise unsupported(f"ModelOpt's quant_algo {settings.get('quant_algo')}", file)
    if settings.get("group_size") not in (16, None):
        raise unsupported(f"NVFP4 with group_size {settings['group_size']!r}", file)
    return Scheme("nvfp4", algorithm == "NVFP4")


def _compressed_tensors(settings: dict[str, Any], file: Path) -> Scheme:
    groups = _section(settings, "config_groups", file)
    named = [settings.get("format"), *(_section(groups, name, file).get("format") for name in groups)]
    for name in (named[0], *filter(None, named[1:])):
        if str(name) not in _CT_FORMATS:
            raise unsupported(f"compressed-tensors' format {name}", file)
    if settings.get("transform_config"):
        raise unsupported("a transform_config, which rotates the weights,", file)
    if (sparse := _section(settings, "sparsity_config", file).get("format")) not in ("dense", None):
        raise unsupported(f"sparsity format {sparse}", file)
    format, block = _CT_FORMATS[settings["format"]]
    calibrated = []
    for group in (_section(groups, name, file) for name in groups):
        weights = _section(group, "weights", file)
        for key, value in {"num_bits": 4, "type": "float", "group_size": block, "symmetric": True}.items():
            if weights.get(key, value) != value:
                raise unsupported(f"{settings['format']} with {key} {weights[key]!r}", file)
        calibrated.append(_section(group, "input_activations", file).get("strategy") == "tensor_group")
    return Scheme(format, bool(calibrated) and all(calibrated))


def _scheme(settings: dict[str, Any], file: Path) -> Scheme:
    method = settings.get("quant_method")
    if method in ("modelopt", "modelopt_fp4") or (method is None and "quant_algo" in settings):
        return _modelopt(settings, file)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings, file)
    if method == "mxfp4":
        return Scheme("mxfp4")
    if method == "bitsandbytes":
        kind = "int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type", "fp4")
        if kind != "nf4":
            raise unsupported(f"bitsandbytes {kind}", file)
        return Scheme("nf4")
    if method is None and "bits" in settings:
        raise unsupported(f"MLX's {settings.get('mode', 'affine')} layout", file)
    raise unsupported(f"quant_method {method}", file)


def read_config(source: Source) -> tuple[dict[str, Any], Scheme]:
    config = {}
    scheme = Scheme()
    if file := source.fetch(CONFIG):
        config = read_json(file)
        for holder in (config, _section(config, "text_config", file)):
            if settings := _section(holder, "quantization_config", file):
                scheme = _scheme(settings, file)
    if file := source.fetch(MODELOPT_CONFIG):
        stated = _modelopt(read_json(file), file)
        scheme = scheme if scheme.format else stated
    return config, scheme


def refuse_foreign_tensors(names: Iterable[str], label: str) -> None:
    """Refuses an unsupported format by its tensors' names, since a lone file has no config that states it."""
    for name in names:
        for ending, what in _FOREIGN_TENSORS.items():
            if name.endswith(ending) and name[: -len(ending)][-1:] in (".", "_"):
                raise unsupported(f"{what}, which {name} belongs to,", label)
