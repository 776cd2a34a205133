"""Defines what a conversion writes for each layer and in the config. Every later release must read it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import nvfp4
from nvfp4._checkpoints import conventions, namings
from nvfp4._checkpoints.conventions import Convention
from nvfp4._checkpoints.layers import Layer
from nvfp4._checkpoints.writer import Slot
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.tensor import QuantizedTensor

_CT_FORMAT = "nvfp4-pack-quantized"
_WEIGHTS = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}


class Piece(NamedTuple):
    """One quantized layer of the output, which is made from `layer.weight()[part]` of a source layer."""

    name: str
    convention: Convention
    shape: tuple[int, ...]
    part: tuple[int | slice, ...] = ()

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

    def tensors(self, q: QuantizedTensor) -> list[np.ndarray]:
        """Returns the arrays of `q` as they are stored, in the order of `slots`."""
        parts = [part.swapaxes(1, 2) if part.ndim == 3 else part for part in (q.codes, q.scales)]
        return [*parts, np.asarray(q.global_scale, np.float32)]


def pieces(layer: Layer, convention: Convention) -> Iterator[list[Piece]]:
    """Yields the pieces that a source layer becomes, in lists whose members share a global scale."""
    shape = layer.entry(layer.convention.weight).shape
    if len(shape) == 2:
        yield [Piece(layer.name, convention, shape)]
    elif layer.transposed:
        if convention != conventions.MODELOPT:
            raise ValueError(
                f"{layer.name} is a stack of [K, N] experts, which compressed-tensors cannot store; "
                "pass --convention modelopt, or --exclude '*.experts'"
            )
        yield [Piece(layer.name, conventions.MODELOPT_STACK, (shape[0], shape[2], shape[1]))]
    else:  # Both exporters store an [E, N, K] stack as one ordinary layer for each expert.
        if layer.has(layer.convention.bias):
            raise ValueError(f"{layer.name} is a stack whose row order is not known; --exclude '*.experts'")
        prefix, _, last = layer.name.rpartition(".")
        experts, n, k = shape
        parts = {last: range(n)}
        if last == namings.GATE_UP:
            parts = {namings.GATE: range(n // 2), namings.UP: range(n // 2, n)}
        for e in range(experts):
            yield [
                Piece(f"{prefix}.{e}.{name}", convention, (len(rows), k), (e, slice(rows.start, rows.stop)))
                for name, rows in parts.items()
            ]


def _producer() -> dict[str, str]:
    """Returns the config's "producer" entry.

    Servers refuse any name but "modelopt", so the name and version describe the layout and not the writer.
    """
    return {"name": "modelopt", "version": "0.49.0", "written_by": f"nvfp4 {nvfp4.__version__}"}


def quantization_config(convention: Convention, ignore: list[str]) -> dict[str, Any]:
    if convention == conventions.MODELOPT:
        return {
            "config_groups": {"group_0": {"weights": _WEIGHTS, "targets": ["Linear"]}},
            "ignore": ignore,
            "quant_algo": "W4A16_NVFP4",
            "group_size": BLOCK,
            "producer": _producer(),
            "quant_method": "modelopt",
        }
    weights = _WEIGHTS | {"scale_dtype": "torch.float8_e4m3fn", "strategy": "tensor_group", "symmetric": True}
    group = {"format": _CT_FORMAT, "input_activations": None, "targets": ["Linear"], "weights": weights}
    return {
        "config_groups": {"group_0": group},
        "format": _CT_FORMAT,
        "ignore": ignore,
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def modelopt_config(ignore: list[str]) -> dict[str, Any]:
    """Returns the contents of hf_quant_config.json."""
    settings = {"quant_algo": "W4A16_NVFP4", "kv_cache_quant_algo": None, "group_size": BLOCK}
    return {"producer": _producer(), "quantization": settings | {"exclude_modules": ignore}}
