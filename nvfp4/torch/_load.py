"""Defines `from_pretrained` and `load_model`, which build a transformers model around a 4-bit checkpoint."""

import copy
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import nvfp4
from nvfp4._checkpoints.sources import MODELOPT_CONFIG
from nvfp4.reference.feed_forward import check_activations
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.tensor import check_choice
from nvfp4.torch import _warm_up
from nvfp4.torch._methods import override_methods
from nvfp4.torch._parallel import join_group
from nvfp4.torch._sites import SKIPPED, Arithmetic, Report, by_reason

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel")
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# Each of these would give the layers to another quantizer, or another way of sharding.
_RIVAL_OPTIONS = (
    "quantization_config",
    "gguf_file",
    "state_dict",
    "distributed_config",
    "tp_plan",
    "tp_size",
)


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("loading a model needs transformers; run `pip install transformers`") from error
    return transformers


def _model_class(config: Any, trust_remote_code: bool | None, generates: bool) -> Any:
    """Returns the class that the checkpoint was saved from, or else the auto class that knows its config."""
    transformers, remote = _transformers(), getattr(config, "auto_map", {})
    named: Any = getattr(transformers, (config.architectures or [""])[0], None)
    fits = getattr(named, "config_class", None) is type(config) and (named.can_generate() or not generates)
    if fits and not (remote and trust_remote_code):
        return named
    autos = [getattr(transformers, name) for name in _AUTO_CLASSES]
    known = (auto for auto in autos if auto.__name__ in remote or type(config) in auto._model_mapping)
    return next(known, transformers.AutoModelForCausalLM)


def _config(path: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the float model's config, and the options that are left for the loader."""
    transformers = _transformers()
    config, dtype, old_dtype = (options.pop(name, None) for name in ("config", "dtype", "torch_dtype"))
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        shared = {name: options[name] for name in (*_HUB_OPTIONS, "trust_remote_code") if name in options}
        config, options = transformers.AutoConfig.from_pretrained(
            config or path, return_unused_kwargs=True, **options
        )
        options.pop("name_or_path", None)
        options |= shared
    text = config.get_text_config(decoder=True)
    # The stored settings would select another quantizer. Our reader takes them from the file.
    for part in config, text:
        vars(part).pop("quantization_config", None)
    if (dtype := dtype or old_dtype) in (None, "auto"):
        # transformers would fall back on the dtype of the first float tensor, which may be a scale.
        dtype = config.dtype or text.dtype or torch.bfloat16
    return config, options | {"dtype": dtype}


def _load(
    path: str | None, config: Any, request: Any, options: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """Runs transformers' loader, and returns the model, our quantizer and the loading info."""
    lenient = options.get("ignore_mismatched_sizes")
    options |= {"quantization_config": request, "output_loading_info": True, "ignore_mismatched_sizes": True}
    kind = _model_class(config, options.get("trust_remote_code"), generates=not request.linears)
    model, info = kind.from_pretrained(path, config=config, **options)

    quantizer = model.hf_quantizer
    # transformers would fill these with random numbers.
    if mismatched := quantizer.mismatched.union(() if lenient else info["mismatched_keys"]):
        name, stored, wanted = min(mismatched)
        raise ValueError(
            f"{name} has shape {tuple(stored)}, but the config calls for {tuple(wanted)}; "
            "use the config.json that came with these weights"
        )
    if missing := sorted(info["missing_keys"]):
        raise ValueError(
            f"the checkpoint has no {missing[0]}, one of {len(missing)} missing tensors that its "
            f"{type(model).__name__} needs; use the config.json that came with these weights"
        )
    # transformers has loaded an adapter from the folder, and `info` is about that.
    if getattr(model, "_hf_peft_config_loaded", False) and info["unexpected_keys"]:
        raise ValueError(
            f"the adapter in {path} has {min(info['unexpected_keys'])}, which fits no layer; 4-bit experts "
            "take no adapter, so name them in skip, or merge the adapter before you quantize"
        )
    # From here on the model is like one that `quantize_model` made.
    quantizer.remove_quantization_config(model)
    vars(model).pop("_weight_conversions", None)
    override_methods(model)
    return model, quantizer, info


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    compute: str | None = None,
    activation_format: str | None = None,
    skip: str | Iterable[str] = (),
    parallel: str | None = None,
    warm_up: bool = True,
    **options: Any,
) -> Any:
    """Loads a transformers model from a 4-bit checkpoint, and keeps every 4-bit layer in 4 bits.

    Feed-forward blocks become `MLP` and `MoE`, and other layers `Linear`, with the checkpoint's bytes. A
    quantized layer that has to be decoded to floats, such as one in FP8, gets a warning.

    Args:
        path: a folder or a Hugging Face name.
        compute: "fp8" for Hopper's FP8 tensor cores, as in `nvfp4.pack`.
        activation_format: None for 16-bit activations, or "nvfp4" for W4A4, or any other that `mlp` takes.
            The checkpoint's input scales are used if it has them.
        skip: patterns of module names to decode to floats, such as "*.kv_b_proj".
        parallel: "tensor" gives each process of `torchrun` some hidden values of every block. "expert" gives
            it whole experts instead, where a block has them.
        warm_up: whether to compile now all that the layers on a GPU can need, as `nvfp4.torch.warm_up` does.
        options: those of transformers' `from_pretrained`, such as `device_map`, `dtype` and `revision`.
    """
    transformers = _transformers()
    from nvfp4.torch._quantizer import Request

    if rivals := options.keys() & _RIVAL_OPTIONS:
        raise ValueError(
            f"{min(rivals)} is not for 4-bit checkpoints; leave it out. For several processes, pass parallel"
        )
    if activation_format is not None:
        check_choice("activation_format", activation_format, FORMATS)
    if compute is not None:
        check_activations(None, ("nvfp4", "nvfp4"), activation_format, compute=compute)
    ranks = None if parallel is None else join_group(parallel)
    request = Request(linears=True, arithmetic=Arithmetic(activation_format, compute), skip=skip, ranks=ranks)
    with_info = options.pop("output_loading_info", False)
    path = os.path.expanduser(path)
    config, options = _config(path, options)
    # Our reader looks for ModelOpt's settings beside the weights, and transformers would not download them.
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    transformers.utils.cached_file(path, MODELOPT_CONFIG, _raise_exceptions_for_missing_entries=False, **hub)
    model, quantizer, info = _load(path, config, request, options)
    if decoded := {name: why for name, why in quantizer.decoded.items() if why != SKIPPED}:
        lines = [f"{len(decoded)} quantized layers were decoded to floats:", *by_reason(decoded)]
        warnings.warn("\n".join(lines), stacklevel=2)
    elif not quantizer.report.replaced and not quantizer.decoded:
        warnings.warn(
            f"{path} has no 4-bit layers; run `nvfp4 convert` on it, or call quantize_model", stacklevel=2
        )
    if ranks and not any(getattr(module, "_share", None) for module in model.modules()):
        warnings.warn(
            f"parallel={parallel!r} divides only fused 4-bit blocks, and {path} has none; "
            "each process holds the whole model",
            stacklevel=2,
        )
    if warm_up and quantizer.report.replaced:
        _warm_up.warm_up(model)
    return (model, info) if with_info else model


def load_quietly(path: str, **options: Any) -> Any:
    """Loads a model that is meant to be floats, and decodes any FP8 layers with no warning."""
    from nvfp4.torch._quantizer import Request

    path = os.path.expanduser(path)
    config, options = _config(path, options)
    return _load(path, config, Request(linears=True, arithmetic=Arithmetic()), options)[0]


def load_model(
    path: str | os.PathLike[str],
    *,
    activation_format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Any = "cpu",
    revision: str | None = None,
) -> tuple[Any, Report]:
    """Loads a language model from a 4-bit checkpoint, with only its feed-forward blocks in 4 bits.

    Returns the model and a report. The blocks keep the checkpoint's bytes, and never exist as floats. Any
    other quantized layer, as in attention, is dequantized to `dtype` and listed in the report.

    Args:
        path: a folder or a Hugging Face name.
        activation_format: None for 16-bit activations, or a format to quantize them to, as in `replace_mlps`.
        dtype: the dtype of the float layers. The default is the config's, or else bfloat16.
        device: the device to put the whole model on.
        revision: a branch, tag or commit on the hub.
    """
    checkpoint = nvfp4.open_checkpoint(path, revision=revision)
    transformers = _transformers()
    from safetensors.torch import load_file

    from nvfp4.torch._quantizer import Request

    request = Request(
        linears=False, arithmetic=Arithmetic(activation_format), checkpoint=checkpoint, device=device
    )
    source = os.path.expanduser(path)
    source = str(Path(source).parent) if Path(source).is_file() else source
    config, options = _config(source, {"dtype": dtype, "revision": revision, "trust_remote_code": False})
    # Given the folder, transformers would want standard file names, and would apply any adapter in it.
    store = checkpoint._model.store
    tensors: dict[str, torch.Tensor] = {}
    for shard in sorted(set(store.shards.values())):
        tensors |= load_file(store.source.fetch(shard))  # This maps the file, and reads nothing yet.
    model, quantizer, _ = _load(None, config, request, options | {"state_dict": tensors})
    model.name_or_path = model.config.name_or_path = source
    with suppress(OSError):  # The file is optional.
        model.generation_config = transformers.GenerationConfig.from_pretrained(source, revision=revision)
    dequantized = dict.fromkeys(quantizer.decoded, "it is in no replaced block, so it was dequantized")
    report = quantizer.report._replace(left_alone=quantizer.report.left_alone | dequantized)
    return model.to(device).requires_grad_(False), report
