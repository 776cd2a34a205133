"""Defines `open_checkpoint`, and the `Checkpoint` mapping that it returns."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nvfp4._checkpoints import namings, projections
from nvfp4._checkpoints.arrangements import ARRANGEMENTS
from nvfp4._checkpoints.blocks import Block, PackedBlock, pack_block, read_block
from nvfp4._checkpoints.layers import Weight
from nvfp4._checkpoints.model import Model, join
from nvfp4._checkpoints.sources import locate
from nvfp4.reference.tensor import check_choice

_HALVES = (namings.GATE, namings.UP)


def _hint(name: object, known: Iterable[str], otherwise: str) -> str:
    """Suggests the known name that is closest to `name`, or returns `otherwise`.

    Only names with the same digits are compared, since a large model has 100,000 names.
    """
    digits = [char for char in str(name) if char.isdigit()]
    alike = [other for other in known if [char for char in other if char.isdigit()] == digits]
    close = difflib.get_close_matches(str(name), alike[:1000], 1)
    return f"did you mean {close[0]!r}?" if close else otherwise


class Checkpoint(Mapping[str, Any]):
    """A read-only mapping from a model's layer names to their weights, made by `nvfp4.open_checkpoint`.

    `ckpt[name]` reads a QuantizedTensor if the layer is in 4 bits, and otherwise a float NumPy array, as
    [N, K] or [E, N, K]. FP8 and MXFP8 layers are decoded to float32. Nothing is cached, and no file stays
    open.

    Iteration gives each stored layer once. Two other kinds of name can be looked up: `experts.up_proj` for
    the stack of every `experts.<e>.up_proj`, and `gate_proj` or `up_proj` for half of a `gate_up_proj`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model

    @property
    def config(self) -> dict[str, Any]:
        """The contents of config.json, or an empty dict if the model has no such file."""
        return self._model.config

    @property
    def tensors(self) -> Mapping[str, np.ndarray]:
        """A mapping from each tensor's full name to its stored values, which are read at each look-up."""
        return self._model.store

    @property
    def blocks(self) -> list[str]:
        """The names of the feed-forward blocks, in the model's order."""
        return self._model.blocks()

    def _resolve(self, name: object) -> tuple[str, int | None] | None:
        """Returns the projection that holds `name` and which half of it is meant, or None if none does."""
        if not isinstance(name, str):
            return None
        if self._model.has(name):
            return name, None
        prefix, _, last = name.rpartition(".")
        if last in _HALVES and self._model.has(fused := join(prefix, namings.GATE_UP)):
            return fused, _HALVES.index(last)
        return None

    def _find(self, name: str) -> tuple[str, int | None]:
        if found := self._resolve(name):
            return found
        if name in self.tensors:
            hint = "that is a tensor, so look in .tensors, or leave out its suffix"
        else:
            hint = _hint(name, self, "list(checkpoint) gives the names")
        raise KeyError(f"{self._model.label} has no layer {name!r}; {hint}")

    def __getitem__(self, name: str) -> Any:
        projection, half = self._find(name)
        weight: Weight = projections.read_weight(self._model, projection)
        return weight if half is None else projections.half_of_weight(self._model, projection, weight, half)

    def __contains__(self, name: object) -> bool:
        return self._resolve(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.layers)

    def __len__(self) -> int:
        return len(self._model.layers)

    # A Mapping's own comparison would read the whole model.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"Checkpoint({self._model.label!r}, layers={len(self)})"

    def bias(self, name: str) -> np.ndarray | None:
        """Returns a layer's bias, [N] or [E, N], in its stored dtype, or None if it has none."""
        projection, half = self._find(name)
        bias = projections.read_bias(self._model, projection)
        if bias is None or half is None:
            return bias
        return projections.half_of_bias(self._model, projection, bias, half)

    def input_scale(self, name: str) -> tuple[Any, str] | None:
        """Returns `(global_scale, global_kind)` for an NVFP4 layer's input, or None if it was not calibrated.

        The scale is a float32 number, or [E] where each expert has its own.
        """
        projection, _ = self._find(name)
        scale = projections.read_input_scale(self._model, projection)
        if scale is None:
            return None
        return scale[()], self._model.members(projection)[0].convention.global_kind

    def block(self, name: str) -> Block:
        """Reads the weights of a block such as "model.layers.0.mlp", or those of its routed experts.

        Raises ValueError if one of them is not in 4 bits, or if `nvfp4.mlp` lacks the activation.
        """
        names = self._model.projections(name) if isinstance(name, str) else None
        if names is None:
            hint = _hint(name, self.blocks, "checkpoint.blocks gives the names")
            raise KeyError(f"{self._model.label} has no feed-forward block {name!r}; {hint}")
        return read_block(self._model, name, names)

    def pack(
        self,
        name: str,
        *,
        activation_format: str | None = None,
        backend: str = "auto",
        device: Any = None,
        emulate: bool = False,
    ) -> PackedBlock:
        """Reads a feed-forward block and packs it for `nvfp4.mlp` or `nvfp4.moe`.

        `backend`, `device` and `emulate` are passed to `nvfp4.pack`.

        Args:
            activation_format: None for 16-bit activations, whatever the checkpoint was calibrated for.
                Otherwise a format that `nvfp4.mlp` takes; "nvfp4" uses any calibrated scales.
        """
        block = self.block(name)
        try:
            return pack_block(block, activation_format, backend=backend, device=device, emulate=emulate)
        except ValueError as error:
            raise ValueError(f"{self._model.label}: {name}: {error}") from None


def open_checkpoint(
    path: str | os.PathLike[str], *, revision: str | None = None, convention: str | None = None
) -> Checkpoint:
    """Opens a model's safetensors files as a mapping from layer names to weights.

    Only the config and the headers are read until a layer is asked for.

    Args:
        path: a folder, one safetensors file, or a Hugging Face name, whose shards are downloaded as needed.
        revision: a branch, tag or commit on the hub.
        convention: "comfyui", "modelopt" or "modelopt-swizzled", for a file that has ModelOpt's names and
            does not say how its bytes are arranged. It overrides any mark in the file.
    """
    if convention is not None:
        check_choice("convention", convention, ARRANGEMENTS)
    return Checkpoint(Model(locate(path, revision), convention))
