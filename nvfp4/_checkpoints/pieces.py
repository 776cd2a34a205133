"""Defines the layers that a conversion writes for a source layer. Every later release must read them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nvfp4._checkpoints import conventions, namings
from nvfp4._checkpoints.conventions import Convention
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.writer import Slot
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.tensor import QuantizedTensor

# These families store stacks as [E, K, N] with the gate first. Each convention's exporter splits them into a
# layer for each expert, except that ModelOpt keeps Llama 4's.
_SPLIT_FAMILIES = {
    conventions.COMPRESSED_TENSORS: ("llama4", "qwen3_vl_moe"),
    conventions.MODELOPT: ("qwen3_vl_moe",),
}


class Piece(NamedTuple):
    """One quantized layer of the output, which is made from `layer.weight()[part]` of a source layer."""

    name: str
    convention: Convention
    shape: tuple[int, ...]
    part: tuple[()] | tuple[int, slice] = ()

    def slots(self) -> list[Slot]:
        """Returns the name, dtype and shape of its codes, its block scales and its global scale."""
        *experts, n, k = self.shape
        convention = self.convention
        transposed = self.convention == conventions.MODELOPT_STACK
        codes, scales = ((*experts, k // per, n) if transposed else (n, k // per) for per in (2, BLOCK))
        return [
            Slot(f"{self.name}{convention.weight}", "U8", codes),
            Slot(f"{self.name}{convention.scales}", "F8_E4M3", scales),
            Slot(f"{self.name}{convention.weight_global}", "F32", convention.global_shape),
        ]

    def input_slot(self) -> Slot:
        """Returns the slot of its input scale, which only a calibrated checkpoint has."""
        return Slot(f"{self.name}{self.convention.input_global}", "F32", self.convention.global_shape)

    def tensors(self, q: QuantizedTensor) -> list[np.ndarray]:
        """Returns the arrays of `q` as they are stored, in the order of `slots`."""
        parts = [part.swapaxes(1, 2) if part.ndim == 3 else part for part in (q.codes, q.scales)]
        return [*parts, np.asarray(q.global_scale, np.float32)]


def usual_name(layer: Layer, family: str) -> str:
    """Returns a layer's name, or for one of GraniteMoE's stacks the name that other families give it."""
    prefix, _, last = layer.name.rpartition(".")
    if family.startswith("granitemoe") and last in namings.GRANITE and len(layer.shape) == 3:
        return f"{prefix}.experts.{namings.FUSED[namings.GRANITE.index(last)]}"
    return layer.name


def pieces(layer: Layer, convention: Convention, family: str) -> Iterator[list[Piece]]:
    """Yields the pieces that a source layer becomes, in lists whose members share a global scale."""
    shape = layer.shape
    if len(shape) == 2:
        yield [Piece(layer.name, convention, shape)]
    elif layer.transposed and not family.startswith(_SPLIT_FAMILIES[convention]):
        if convention != conventions.MODELOPT:
            raise ValueError(
                f"{layer.name} is a stack of [K, N] experts, which compressed-tensors cannot store; pass "
                "--exclude '*.experts', or --convention modelopt, which nvfp4 loads but which vLLM has no "
                "gpt-oss loader for"
            )
        yield [Piece(layer.name, conventions.MODELOPT_STACK, shape)]
    else:  # Both exporters store an [E, N, K] stack as one ordinary layer for each expert.
        if layer.has(layer.convention.bias):
            raise ValueError(f"{layer.name} is a stack whose row order is not known; --exclude '*.experts'")
        prefix, _, last = usual_name(layer, family).rpartition(".")
        experts, n, k = shape
        parts = {last: range(n)}
        if last == namings.GATE_UP:
            parts = {namings.GATE: range(n // 2), namings.UP: range(n // 2, n)}
        for e in range(experts):
            yield [
                Piece(f"{prefix}.{e}.{name}", convention, (len(rows), k), (e, slice(rows.start, rows.stop)))
                for name, rows in parts.items()
            ]
