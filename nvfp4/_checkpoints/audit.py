"""Lists everything that is wrong with a checkpoint, holding one layer at a time."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np

from nvfp4._api.swizzle import swizzled_shapes
from nvfp4._checkpoints import conventions, values
from nvfp4._checkpoints.arrangements import NAME_IT
from nvfp4._checkpoints.faults import Fault, Lost
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.model import Model, check_alike, check_chain
from nvfp4._checkpoints.sources import Folder, Source
from nvfp4.reference.tensor import QuantizedTensor

_TRANSFORMERS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def _is_nvfp4(layer: Layer) -> bool:
    with suppress(Fault):  # The check of the weight reports it.
        return layer.format == "nvfp4"
    return False


class Audit:
    """Checks a whole checkpoint when it is constructed, and holds what it found.

    Attributes:
        errors: the faults that spoil the model.
        notes: findings that are valid, but that another library may misread.
        formats: the format of each layer that could be read, or "float" if it is not quantized.
    """

    def __init__(
        self, source: Source, convention: str | None = None, progress: Callable[[Any], Iterable[Layer]] = iter
    ) -> None:
        self.errors: list[Fault] = []
        self.notes: list[Fault] = []
        self.formats: dict[str, str] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._globals: dict[tuple[str, str | None], np.ndarray] = {}
        with self._noting():
            self._model = Model(source, convention, tolerant=True)
            self._check_all(progress)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Records a fault that the body raises as an error, and lets the audit go on."""
        try:
            yield
        except Fault as fault:
            # The fault is copied, because its traceback would keep tensors alive.
            self.errors.append(type(fault)(*fault.args))

    def _check_all(self, progress: Callable[[Any], Iterable[Layer]]) -> None:
        model = self._model
        self.errors += model.store.faults.values()
        for layer in progress(model.layers.values()):
            for check in (self._check_weight, self._check_bias):
                with self._noting():
                    check(layer)
            self._check_globals(layer)
        for block in model.blocks():
            self._check_block(model.projections(block) or [])
        self._check_index()
        self._note_files()
        # A layer that a broken file took with it is named once, not for each of its tensors.
        unique: dict[Any, Fault] = {}
        for fault in self.errors:
            unique.setdefault((fault.file, fault.layer) if isinstance(fault, Lost) else str(fault), fault)
        self.errors = list(unique.values())

    def _check_index(self) -> None:
        """Finds the lost or missing tensors that no layer's check has reported."""
        store = self._model.store
        named = {fault.detail for fault in self.errors}
        for name, shard in store.shards.items():
            try:
                store.entry(name)
            except Fault as fault:
                if shard not in store.faults and fault.detail not in named:
                    self.errors.append(fault)

    def _note_files(self) -> None:
        """Notes the files that were not read, and those that could be ComfyUI's without its mark."""
        model = self._model
        source = model.store.source
        # The hub's listing would need the network, even for a model that is cached.
        for name in source.unread(model.store.files) if isinstance(source, Folder) else []:
            detail = "it is not among the model's files, so it was not read; name it to audit it"
            self.notes.append(Fault("unread", detail, source.describe(name)))
        unmarked = {layer.file() for layer in model.layers.values() if self._could_be_comfy(layer)}
        for file in sorted(unmarked):
            detail = f"nothing says who wrote it, so it was read as ModelOpt's; if it is ComfyUI's, {NAME_IT}"
            self.notes.append(Fault("unmarked", detail, file))

    def _could_be_comfy(self, layer: Layer) -> bool:
        if layer.scheme.format or layer.convention != conventions.MODELOPT:
            return False
        if self.formats.get(layer.name) != "nvfp4" or layer.marks.is_stated(layer):
            return False
        scales = layer.entry(str(layer.convention.scales))
        return not _TRANSFORMERS_FILE.fullmatch(scales.path.name) and scales.shape in swizzled_shapes(
            scales.shape
        )

    def _check_weight(self, layer: Layer) -> None:
        weight = layer.unscaled()
        self._shapes[layer.name] = weight.shape
        self.formats[layer.name] = layer.format or "float"
        if isinstance(weight, QuantizedTensor):
            flaws = *values.unusable_scales(weight), *values.erasing_scales(weight)
            self.errors += layer.faults(flaws, layer.convention.scales)
        else:
            self.errors += layer.faults(values.float_flaws(weight, layer.convention.stacked, "weights"), None)

    def _check_bias(self, layer: Layer) -> None:
        bias = layer.bias()
        suffix = layer.convention.bias
        if bias is None:
            return
        shape = self._shapes.get(layer.name)
        self.errors += layer.faults(values.float_flaws(bias, suffix == "_bias", "biases"), suffix)
        if shape and layer.format and bias.shape != shape[:-1]:
            raise layer.fault("shape", f"the bias has shape {list(bias.shape)} and the weight {list(shape)}")

    def _check_globals(self, layer: Layer) -> None:
        convention = layer.convention
        wanted = []
        if _is_nvfp4(layer):
            calibrated = layer.scheme.calibrated or layer.has(convention.input_global)
            wanted = [convention.weight_global, convention.input_global][: 1 + calibrated]
        for suffix in filter(None, wanted):
            with self._noting():
                scale = layer.unchecked_scale(suffix)
                self.errors += (faults := layer.scale_faults(scale, suffix))
                if not faults:
                    self._globals[layer.name, suffix] = scale

    def _check_block(self, names: list[str]) -> None:
        groups = []
        for name in names:
            members, absent = self._model.roll_call(name)
            self.errors += absent
            groups.append(members)
        for together in groups if self._model.scheme.partly_calibrated else [chain(*groups)]:
            self._check_optional(list(filter(_is_nvfp4, together)), "input_global")
        shapes = {}
        for name, members in zip(names, groups, strict=True):
            self._check_optional(members, "bias")
            if read := [layer for layer in members if layer.name in self._shapes]:
                odd = check_alike(read, [str(list(self._shapes[layer.name])) for layer in read])
                self.errors += odd
                usual = next(layer for layer in read if layer.name not in {fault.layer for fault in odd})
                shapes[name] = self._shapes[usual.name]
        if len(shapes) == len(names):
            with self._noting():
                check_chain(shapes, self._model.label)
        if len(names) == 3:
            ups = {layer.name.rpartition(".")[0]: layer for layer in groups[1]}
            for gate in groups[0]:
                if up := ups.get(gate.name.rpartition(".")[0]):
                    self._compare_globals(gate, up)

    def _check_optional(self, layers: list[Layer], field: str) -> None:
        """Checks that all of these layers have the optional tensor `field`, or that none does."""
        suffixes = [(layer, suffix) for layer in layers if (suffix := getattr(layer.convention, field))]
        if any(layer.has(suffix) for layer, suffix in suffixes):
            for layer, suffix in suffixes:
                with self._noting():
                    layer.entry(suffix)

    def _compare_globals(self, gate: Layer, up: Layer) -> None:
        """Adds a note wherever gate and up have different global scales."""
        convention = gate.convention
        for suffix, outcome in (
            (
                convention.weight_global,
                "nvfp4 applies each, but a server that keeps one is wrong by their ratio",
            ),
            (convention.input_global, "x is quantized once, so nvfp4 takes the one with the wider range"),
        ):
            pair = [self._globals.get((layer.name, suffix)) for layer in (gate, up)]
            if suffix is None or pair[0] is None or pair[1] is None:
                continue
            if pair[0].size != pair[1].size and pair[0].ndim == pair[1].ndim:
                continue  # The stacks differ in E, which is an error already.
            for expert, (a, b) in enumerate(np.broadcast(pair[0], pair[1])):
                if a != b:
                    detail = f"gate and up differ in {suffix[1:]}, {a!s} and {b!s}; {outcome}"
                    which = expert if pair[0].ndim or pair[1].ndim else None
                    self.notes.append(Fault("split_globals", detail, gate.file(suffix), gate.name, which))
