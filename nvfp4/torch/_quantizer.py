"""Hooks into transformers' `from_pretrained`, which then loads 4-bit layers into our modules.

transformers builds the float model on the meta device, places it, and loads every ordinary tensor. We claim
the tensors of quantized layers. A weight that stays in 4 bits is given a stand-in that takes no memory, and
its module is replaced at the end. Any other is decoded, and loaded as if it had been stored so.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.core_model_loading import MergeModulelist, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import nvfp4
from nvfp4 import Checkpoint
from nvfp4._checkpoints.model import join
from nvfp4.reference.formats import FORMATS
from nvfp4.torch._layout import floats_of, layout_of
from nvfp4.torch._parallel import Ranks, Share
from nvfp4.torch._reader import NOT_QUANTIZED, Reader
from nvfp4.torch._recognize import NotReplaceableError
from nvfp4.torch._sites import Arithmetic, Report, build, find_sites, install
from nvfp4.torch._unit import PackedModule

_METHOD = "nvfp4-packed"  # transformers has a quantizer named "nvfp4" of its own.
_TICKET = re.compile(r"<(\d+)>")


class Request(QuantizationConfigMixin):
    """What the caller asked for. transformers passes it to the quantizer, and it is never stored.

    Attributes:
        linears: whether linear layers outside the blocks stay in 4 bits too.
        checkpoint: the files to read, or None for those that transformers chooses.
        device: the device of our modules and of the decoded layers, or None to follow the device map.
    """

    def __init__(
        self,
        *,
        linears: bool,
        arithmetic: Arithmetic,
        skip: str | Iterable[str] = (),
        ranks: Ranks | None = None,
        checkpoint: Checkpoint | None = None,
        device: Any = None,
    ) -> None:
        self.quant_method = _METHOD
        self.linears, self.arithmetic, self.skip = linears, arithmetic, skip
        self.ranks, self.checkpoint, self.device = ranks, checkpoint, device

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


class _Claim(WeightRenaming):
    """Renames the tensors that we claim to tickets, which none of the model's own transforms match."""

    def __init__(self, tickets: dict[str, int]) -> None:
        super().__init__(_METHOD, _METHOD)
        self.tickets = tickets

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return f"<{self.tickets[source_key]}>" if source_key in self.tickets else source_key, None


class _Redeem(WeightConverter):
    """Sends a ticket to its parameter, and gets that from `load` without transformers reading a tensor."""

    def __init__(self, parameters: list[str], load: Callable[[str], dict[str, Tensor]]) -> None:
        # A converter must have an operation, though this one never runs.
        super().__init__(_METHOD, _METHOD, [MergeModulelist()])
        self.parameters, self.load = parameters, load

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        ticket = _TICKET.search(source_key)
        return (self.parameters[int(ticket[1])], _METHOD) if ticket else (source_key, None)

    def add_tensor(self, *_: Any) -> None:
        pass

    def convert(self, layer_name: str, **_: Any) -> dict[str, Tensor]:
        return self.load(layer_name)


def _open(files: list[str]) -> Checkpoint:
    """Opens the files that transformers has chosen and downloaded."""
    first = Path(files[0])
    index = first.with_name(re.sub(r"-\d+-of-\d+", "", first.name) + ".index.json")
    return nvfp4.open_checkpoint(first if len(files) == 1 else index if index.is_file() else first.parent)


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    """Loads one model.

    Attributes:
        report: what was replaced.
        decoded: the reason for each quantized layer that became floats.
        mismatched: the name, stored shape and right shape of each tensor that does not fit.
    """

    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        self._device_map = device_map  # transformers calls this again once it has inferred a map.

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        self._model, self._request = model, self.quantization_config
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        given = self._request.checkpoint
        self._checkpoint = _open(checkpoint_files) if given is None else given

    def _check(self, name: str, module: nn.Module) -> None:
        self._reader.check(name, module)
        tied = self._model.all_tied_weights_keys
        if module is self._model.get_output_embeddings():
            # A head that is stored in 4 bits is no longer the embedding.
            if tied.pop(f"{name}.weight", None):
                for config in self._model.config, self._model.config.get_text_config():
                    config.tie_word_embeddings = False
        elif any(join(name, key) in (*tied, *tied.values()) for key in layout_of(module).shapes):
            raise NotReplaceableError("its weight is tied to another")

    def update_weight_conversions(self, transforms: list[Any], *_: Any) -> list[Any]:
        """Decides what becomes of each layer, now that the model's renamings are known."""
        model, request = self._model, self._request
        self._reader = reader = Reader(self._checkpoint, model, transforms)
        self._sites, left_alone = find_sites(model, self._check, request.skip, request.linears)
        self._owners = {
            join(name, key): name
            for name, site in self._sites.items()
            for key in layout_of(site.module).shapes
        }
        self._built: dict[str, PackedModule] = {}
        self.report = Report(tuple(self._sites), left_alone)
        self.decoded: dict[str, str] = {}
        claimed: list[str] = []
        tickets: dict[str, int] = {}
        for parameter, origin in reader.origins.items():
            layers = reader.layers(parameter)
            if origin.native and not any(layer.format for layer in layers):
                continue
            for layer in layers:
                bias = layer.name + layer.convention.bias if origin.converter else None
                tickets |= {name: len(claimed) for name in layer.tensors if name != bias}
            claimed.append(parameter)
            if parameter not in self._owners:
                reason = left_alone.get(parameter.rpartition(".")[0], "it is not a linear layer's weight")
                reason = "its block is partly stored as floats" if reason == NOT_QUANTIZED else reason
                quantized = (p for p in origin.projections if any(m.format for m in reader.files.members(p)))
                self.decoded |= dict.fromkeys(quantized, reason)
        return [_Claim(tickets), _Redeem(claimed, self._load), *transforms]

    def _share(self, name: str) -> Share | None:
        module, ranks = self._sites[name].module, self._request.ranks
        if ranks is None or isinstance(module, nn.Linear):
            return None
        unit = FORMATS[self._reader.formats(name, module)[-1]].k_unit
        return ranks.share(tuple(floats_of(module).weights[-1].shape), unit)

    def param_element_size(self, model: Any, name: str, parameter: Tensor) -> float:
        """Returns the bytes that a weight will take, by which transformers fills each device."""
        if (owner := self._owners.get(name)) is None:
            return parameter.element_size()
        format = FORMATS[self._reader.formats(owner, self._sites[owner].module)[0]]
        size = 1 / format.per_byte + getattr(torch, format.scale_dtype).itemsize / format.block
        return size / self._request.ranks.world if self._share(owner) else size

    def _place(self, parameter: str) -> Any:
        if self._request.device is not None:
            return self._request.device
        place = get_device(self._device_map, parameter)
        others = {str(device) for device in (self._device_map or {}).values()} - {"cpu", "disk"}
        if parameter in self._owners and (place == "disk" or (str(place) == "cpu" and others)):
            raise ValueError(
                f"the device map offloads {self._owners[parameter]} to the {place}, but 4-bit layers cannot "
                "be offloaded; give the model more memory, or offload only float layers"
            )
        return "cpu" if place == "disk" else place

    def _load(self, parameter: str) -> dict[str, Tensor]:
        model, device = self._model, self._place(parameter)
        if (name := self._owners.get(parameter)) is None:
            dtype = model.get_parameter(parameter).dtype
            for pattern, planned in model._get_dtype_plan(dtype).items():
                dtype = planned if re.search(pattern.replace("*", ".*"), parameter) else dtype
            return {key: values.to(device) for key, values in self._reader.floats(parameter, dtype).items()}
        if name in self._built:
            return {}
        site, share = self._sites[name], self._share(name)
        state = self._reader.state(name, site.module, share or Share())
        self._built[name] = build(site, state, self._request.arithmetic, device)
        self._built[name]._share = share
        for part in site.module.modules():
            part._is_hf_initialized = True
        nan = torch.full((), torch.nan, device=device)
        return {
            join(name, key): nan.to(old.dtype).expand(old.shape)
            for key, old in site.module.named_parameters()
        }

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # transformers 5.17 does not compare shapes when there is a quantizer.
        self.mismatched = {
            (name, parameter.shape, self._shapes[name])
            for name, parameter in model.named_parameters()
            if self._shapes.get(name, parameter.shape) != parameter.shape
        }
        install(model, self._built)
