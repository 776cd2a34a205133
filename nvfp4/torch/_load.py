"""Defines `load_model`, which builds a transformers model around a 4-bit checkpoint."""

import importlib
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import nvfp4
from nvfp4 import Checkpoint, QuantizedTensor
from nvfp4._checkpoints import namings
from nvfp4.torch._recognize import floats_of, is_stacked
from nvfp4.torch._replace import Report, replace_mlps
from nvfp4.torch._unit import as_tensor


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _empty_model(path: str | os.PathLike[str], revision: str | None, dtype: torch.dtype | None) -> Any:
    """Builds the model with parameters that take no memory.

    Its buffers are real, since those of RoPE are in no checkpoint.
    """
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError("load_model needs transformers; run `pip install transformers`") from error
    # open_checkpoint expands "~" too. transformers would take such a path for a hub name.
    path = os.path.expanduser(path)
    source = str(Path(path).parent) if Path(path).is_file() else path
    config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    vars(config).pop("quantization_config", None)  # It would make transformers use its own 4-bit layers.
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype or config.dtype or torch.bfloat16, trust_remote_code=False
        )
    with suppress(OSError):  # The file is optional.
        model.generation_config = transformers.GenerationConfig.from_pretrained(source, revision=revision)
    return model


class _Filler:
    """Gives a model the tensors that are outside its replaced blocks."""

    def __init__(self, checkpoint: Checkpoint, device: Any) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self.dequantized: list[str] = []

    def _copy(self, target: Tensor, name: str, values: Any) -> None:
        if tuple(values.shape) != tuple(target.shape):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but the config calls for {tuple(target.shape)}; "
                "use the config.json that came with these weights"
            )
        if isinstance(values, QuantizedTensor):
            self.dequantized.append(name)
            values = nvfp4.dequantize(values)
        target.copy_(as_tensor(values))

    def _read(self, target: Tensor, names: list[str]) -> None:
        """Fills `target` from the checkpoint. A tied tensor has several names, and may be under any."""
        for name in names:
            layer, _, last = name.rpartition(".")
            if last == "weight" and layer in self._checkpoint:
                return self._copy(target, layer, self._checkpoint[layer])
            if name in self._checkpoint.tensors:
                return self._copy(target, name, self._checkpoint.tensors[name])
        raise ValueError(
            f"the checkpoint has no {names[0]}; if it has other names than this version of transformers, "
            "build the model yourself and call replace_mlps"
        )

    def _read_experts(self, name: str, module: nn.Module) -> None:
        """Fills a module of experts, which transformers stacks even if the checkpoint does not."""
        for projection, weight, bias in zip(namings.SEPARATE, *floats_of(module), strict=True):
            layer = f"{name}.{projection}"
            self._copy(weight, layer, self._checkpoint[layer])
            if bias is not None:
                stored = self._checkpoint.bias(layer)
                if stored is None:
                    raise ValueError(f"{layer} has no bias, but the config calls for one")
                self._copy(bias, f"{layer}_bias", stored)

    def fill(self, model: nn.Module) -> None:
        tied = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            tied[parameter].append(name)
        stacks = {
            name: module
            for name, module in model.named_modules()
            if is_stacked(module) and f"{name}.{namings.GATE}" in self._checkpoint
        }
        for parameter, names in tied.items():
            real = nn.Parameter(torch.empty_like(parameter, device=self._device), requires_grad=False)
            for name in names:
                owner, _, key = name.rpartition(".")
                setattr(model.get_submodule(owner), key, real)
            if not (owner in stacks and key.startswith(namings.FUSED)):
                self._read(real, names)
        for name, module in stacks.items():
            self._read_experts(name, module)
        for name, buffer in model.named_buffers():
            owner, _, key = name.rpartition(".")
            if key not in model.get_submodule(owner)._non_persistent_buffers_set:
                self._read(buffer, [name])


def load_model(
    path: str | os.PathLike[str],
    *,
    activation_format: str | None = None,
    dtype: torch.dtype | None = None,
    device: Any = "cpu",
    revision: str | None = None,
) -> tuple[Any, Report]:
    """Loads a transformers causal language model from a 4-bit checkpoint.

    Returns the model and the report of `replace_mlps` on it.

    Its SwiGLU blocks keep the checkpoint's bytes, and never exist as floats. Any other quantized layer, as in
    attention, is dequantized to `dtype` and listed in the report.

    Args:
        path: a folder or a Hugging Face name.
        activation_format: None for 16-bit activations, or a format to quantize them to, as in `replace_mlps`.
        dtype: the dtype of the float layers. The default is the config's, or else bfloat16.
        device: the device to put the whole model on.
        revision: a branch, tag or commit on the hub.
    """
    checkpoint = nvfp4.open_checkpoint(path, revision=revision)
    model = _empty_model(path, revision, dtype)
    report = replace_mlps(model, checkpoint=checkpoint, activation_format=activation_format, device=device)
    filler = _Filler(checkpoint, device)
    filler.fill(model)
    dequantized = dict.fromkeys(filler.dequantized, "it is in no replaced block, so it was dequantized")
    return model.to(device).eval(), report._replace(left_alone=report.left_alone | dequantized)
