"""Reads what the config files say about quantization, and refuses formats that only look like ours.

A checkpoint is refused whole only if its config rules out every quantized layer.
"""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from nvfp4._checkpoints.faults import Fault, unsupported
from nvfp4._checkpoints.files import AGAIN, read_json
from nvfp4._checkpoints.sources import CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG, Source

MIXED = "mixed"
_MODELOPT_FORMATS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES"), "fp8"),
    "MXFP8": "mxfp8",
}
# Each format of compressed-tensors has our name for it, and the settings that its weights must have.
_CT_FORMATS = {
    "nvfp4-pack-quantized": ("nvfp4", {"num_bits": 4, "group_size": 16}),
    "mxfp4-pack-quantized": ("mxfp4", {"num_bits": 4, "group_size": 32}),
    "mxfp8-quantized": ("mxfp8", {"num_bits": 8, "group_size": 32}),
    "float-quantized": ("fp8", {"num_bits": 8}),
    "naive-quantized": ("fp8", {"num_bits": 8}),
}


class Scheme(NamedTuple):
    """What the config states about quantization.

    Attributes:
        format: the format of the quantized layers, `MIXED` if they have several, or None if none is stated.
        calibration: for each kind of NVFP4 layer that is listed, whether it should have an input scale.
        refused: what is wrong with each listed layer, or parent of layers, that cannot be read.
        tiles: the shapes that are stated for the FP8 values that share a scale.
    """

    format: str | None = None
    calibration: frozenset[bool] = frozenset()
    refused: Mapping[str, str] = {}
    tiles: tuple[tuple[int, int], ...] = ()

    @property
    def calibrated(self) -> bool:
        """Whether every NVFP4 layer should have an input scale."""
        return self.calibration == {True}

    @property
    def partly_calibrated(self) -> bool:
        return len(self.calibration) > 1

    def refusal(self, layer: str) -> str | None:
        """Returns the unreadable format that the config gives a layer or one of its parents, or None."""
        while self.refused and layer and layer not in self.refused:
            layer = layer.rpartition(".")[0]
        return self.refused.get(layer)


def _section(config: dict[str, Any], key: str, file: Path) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise Fault("damaged", f"{key} is {section!r}, not an object; correct it, or {AGAIN}", file)
    return section


def _sections(config: dict[str, Any], key: str, file: Path) -> dict[str, dict[str, Any]]:
    table = _section(config, key, file)
    return {name: _section(table, name, file) for name in table}


def _tiles(*shapes: Any) -> tuple[tuple[int, int], ...]:
    pairs = [shape for shape in shapes if isinstance(shape, list) and len(shape) == 2]
    return tuple((n, k) for n, k in pairs if type(n) is type(k) is int and min(n, k) > 0)


def _algorithm(settings: dict[str, Any]) -> str:
    return str(settings.get("quant_algo")).upper()


def _modelopt_refusal(settings: dict[str, Any]) -> str | None:
    format = _MODELOPT_FORMATS.get(_algorithm(settings))
    if format == "nvfp4" and settings.get("group_size") not in (16, None):
        return f"NVFP4 with group_size {settings['group_size']!r}"
    return None if format else f"ModelOpt's quant_algo {settings.get('quant_algo')}"


def _modelopt(settings: dict[str, Any], file: Path) -> Scheme:
    settings = _section(settings, "quantization", file) or settings
    if _algorithm(settings) == "MIXED_PRECISION":
        format, listed = MIXED, _sections(settings, "quantized_layers", file)
    elif refusal := _modelopt_refusal(settings):
        raise unsupported(refusal, file)
    else:
        format, listed = _MODELOPT_FORMATS[_algorithm(settings)], {"": settings}
    # Some files that quantize only the weights say NVFP4 all the same, and tell the truth elsewhere.
    inputs = [
        group["input_activations"] and _section(group, "input_activations", file).get("dynamic") is not True
        for group in _sections(settings, "config_groups", file).values()
        if "input_activations" in group
    ]
    static = settings.get("activation_scheme") != "dynamic" and settings.get("input_activations", True)
    static = bool(static and (not inputs or any(inputs)))
    algorithms = {_algorithm(each) for each in listed.values()}
    calibration = {static and name == "NVFP4" for name in algorithms & {"NVFP4", "W4A16_NVFP4"}}
    refused = {name: why for name, each in listed.items() if (why := _modelopt_refusal(each))}
    return Scheme(format, frozenset(calibration), refused)


def _ct_refusal(format: str, weights: dict[str, Any]) -> str | None:
    if format not in _CT_FORMATS:
        return f"compressed-tensors' format {format}"
    for key, value in (_CT_FORMATS[format][1] | {"type": "float", "symmetric": True}).items():
        if weights.get(key, value) != value:
            return f"{format} with {key} {weights[key]!r}"
    return None


def _compressed_tensors(settings: dict[str, Any], file: Path) -> Scheme:
    """Reads the groups that can be read. A layer of any other group is refused by its tensors."""
    if settings.get("transform_config"):
        raise unsupported("a transform_config, which rotates the weights,", file)
    if (sparse := _section(settings, "sparsity_config", file).get("format")) not in ("dense", None):
        raise unsupported(f"sparsity format {sparse}", file)
    formats, calibration, tiles, refusals = set(), set(), [], []
    for group in _sections(settings, "config_groups", file).values() or [{}]:
        stated, weights = str(group.get("format") or settings.get("format")), _section(group, "weights", file)
        if stated == "mixed-precision":  # The group does not say which format it has.
            format = MIXED
        elif refusal := _ct_refusal(stated, weights):
            refusals.append(refusal)
            continue
        else:
            format = _CT_FORMATS[stated][0]
        formats.add(format)
        tiles += [weights.get("block_structure"), [1, weights.get("group_size")]] * (format == "fp8")
        if format == "nvfp4":
            inputs = _section(group, "input_activations", file)
            calibration.add(inputs.get("strategy") == "tensor_group" and inputs.get("dynamic") is not True)
    if not formats:
        raise unsupported(refusals[0], file)
    format = formats.pop() if len(formats) == 1 and not refusals else MIXED
    return Scheme(format, frozenset(calibration), tiles=_tiles(*tiles))


def _scheme(settings: dict[str, Any], file: Path) -> Scheme:
    method = settings.get("quant_method")
    if str(method).startswith("modelopt") or (method is None and "quant_algo" in settings):
        return _modelopt(settings, file)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings, file)
    if method in ("mxfp4", "mxfp8", "fp8", "fbgemm_fp8"):
        return Scheme(method.removeprefix("fbgemm_"), tiles=_tiles(settings.get("weight_block_size")))
    if method == "bitsandbytes":
        kind = "int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type", "fp4")
        if kind != "nf4":
            raise unsupported(f"bitsandbytes {kind}", file)
        return Scheme("nf4")
    if method is None and "bits" in settings:
        raise unsupported(f"MLX's {settings.get('mode', 'affine')} layout", file)
    raise unsupported(f"quant_method {method}", file)


def _merged(first: Scheme, second: Scheme) -> Scheme:
    """Joins two statements about one model, of which the first is the more trusted."""
    format = first.format if first.format == second.format else MIXED
    calibration = first.calibration or second.calibration
    return Scheme(format, calibration, {**second.refused, **first.refused}, first.tiles + second.tiles)


def read_config(source: Source) -> tuple[dict[str, Any], Scheme]:
    """Returns the contents of config.json, and what it and the exporters' own files state."""
    config, schemes = {}, []
    if file := source.fetch(CONFIG) or source.fetch(MISTRAL_CONFIG):
        config = read_json(file)
        for holder in (_section(config, "text_config", file), config):
            if settings := _section(holder, "quantization_config", file):
                schemes.append(_scheme(settings, file))
        config = config if file.name == CONFIG else {}
    if file := source.fetch(MODELOPT_CONFIG):
        schemes.append(_modelopt(read_json(file), file))
    return config, reduce(_merged, schemes) if schemes else Scheme()
