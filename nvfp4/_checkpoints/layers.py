"""Decodes one stored layer, and checks its tensors against each other."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nvfp4._checkpoints import conventions, namings
from nvfp4._checkpoints.faults import Fault, unsupported
from nvfp4._checkpoints.files import FLOATS
from nvfp4._checkpoints.nf4 import read_nf4
from nvfp4._checkpoints.schemes import Scheme
from nvfp4._checkpoints.tensors import LayerTensors, label
from nvfp4._checkpoints.values import global_flaws, unusable_scales
from nvfp4.reference.tensor import QuantizedTensor

Weight = QuantizedTensor | np.ndarray

_BLOCK_BYTES = {"nvfp4": 8, "mxfp4": 16}
_SCALE_DTYPES = {"nvfp4": ("F8_E4M3", "U8"), "mxfp4": ("U8", "F8_E8M0")}


@dataclass(frozen=True)
class Layer(LayerTensors):
    """Decodes one stored layer. Only `weight`, `scale` and `input_scale` check the values that they read."""

    scheme: Scheme

    @property
    def format(self) -> str | None:
        """The name of the layer's quantized format, or None if it holds floats."""
        convention = self.convention
        if convention.scales is None:
            return None
        if convention == conventions.BITSANDBYTES:
            return "nf4"
        if convention != conventions.COMPRESSED_TENSORS:
            return "nvfp4" if convention.weight_global else "mxfp4"
        if self.has(convention.weight_global) or self.scheme.format == "nvfp4":
            return "nvfp4"
        return "nvfp4" if self.entry(convention.scales).dtype == "F8_E4M3" else "mxfp4"

    def unscaled(self) -> Weight:
        """Reads the weight as [N, K] or [E, N, K], with a global scale of 1 in place of the stored one."""
        if self.format is None:
            return self._floats()
        return read_nf4(self) if self.format == "nf4" else self._fp4(self.format)

    def weight(self) -> Weight:
        """Reads the weight with its global scale, and refuses scales that cannot be used."""
        q = self.unscaled()
        if not isinstance(q, QuantizedTensor):
            return q
        for fault in self.faults(unusable_scales(q), self.convention.scales):
            raise fault
        if q.format != "nvfp4":
            return q
        assert self.convention.weight_global
        scale = self.scale(self.convention.weight_global)
        return replace(q, global_scale=scale, global_kind=self.convention.global_kind)

    def _floats(self) -> np.ndarray:
        entry = self.entry(self.convention.weight)
        if entry.dtype == "U8":
            raise self.fault("missing", f"the weight is {entry}, but its scales are missing")
        values = self.read(self.convention.weight, FLOATS)
        return np.ascontiguousarray(values.swapaxes(1, 2)) if self.transposed else values

    @property
    def transposed(self) -> bool:
        """Whether a stack is stored as [E, K, N]. Both orders are in use under the same names."""
        if self.convention not in (conventions.FLOAT_STACK, conventions.MODELOPT_STACK):
            return False
        shape = self.entry("").shape
        if len(shape) != 3:
            raise self.fault("shape", f"the weight has shape {list(shape)}, but a stack has three axes")
        if self.convention.scales:
            return self.entry(self.convention.scales).shape[-1:] == shape[-1:]
        prefix = self.name.rpartition(".")[0]
        pair = [f"{prefix}.{last}" for last in namings.FUSED]
        if self.name in pair and all(name in self.store for name in pair):
            entries = [self.store.entry(name) for name in pair]
            if all(len(entry.shape) == 3 for entry in entries):
                if any(entry.dtype == "U8" for entry in entries):  # ModelOpt left only this one as floats.
                    return True
                (_, a, b), (_, c, d) = (entry.shape for entry in entries)
                if (a, b) in ((2 * d, c), (d, 2 * c)):
                    return b == 2 * c
        raise self.fault(
            "shape", "it takes a matching gate_up_proj and down_proj to tell N from K in a stack"
        )

    def _fp4(self, format: str) -> QuantizedTensor:
        convention = self.convention
        block_bytes = _BLOCK_BYTES[format]
        assert convention.scales
        if (stored := self.entry(convention.weight)).dtype.startswith("F8"):
            raise unsupported(f"an FP8 weight ({stored})", self.file(), self.name)
        codes = self.read(convention.weight, ("U8",))
        scales = self.read(convention.scales, _SCALE_DTYPES[format]).view(np.uint8)
        if convention in (conventions.GPT_OSS, conventions.OPENAI) and codes.shape[:-1] == scales.shape:
            codes = codes.reshape(*codes.shape[:-2], math.prod(codes.shape[-2:]))
        elif self.transposed and scales.ndim == 3:
            codes, scales = (np.ascontiguousarray(part.swapaxes(1, 2)) for part in (codes, scales))
        if (
            scales.ndim not in (2, 3)
            or not scales.size
            or codes.shape != (*scales.shape[:-1], scales.shape[-1] * block_bytes)
        ):
            raise self.fault(
                "shape",
                f"the codes are {stored} and the scales {self.entry(convention.scales)}, but "
                f"{format.upper()} has one scale for each {block_bytes} bytes along K",
                convention.scales,
            )
        return QuantizedTensor(codes, scales, format=format)

    def _experts(self) -> tuple[int, ...]:
        """Returns (E,) for a stack of experts, and () for a matrix."""
        shape = self.entry(self.convention.weight).shape
        return shape[:1] if len(shape) >= 3 else ()

    def unchecked_scale(self, suffix: str) -> np.ndarray:
        """Reads a global scale as a float32 scalar or [E], without checking its values."""
        values = self.read(suffix, ("F32", "BF16", "F16")).astype(np.float32)
        if values.size == 1:
            return values.reshape(())
        if values.shape[:1] == (values.size,) == self._experts():
            return values.reshape(-1)
        detail = f"{label(suffix)} has shape {list(values.shape)}, but must be one number, or one an expert"
        raise self.fault("shape", detail, suffix)

    def scale_faults(self, values: np.ndarray, suffix: str) -> list[Fault]:
        return self.faults(global_flaws(values, label(suffix)), suffix)

    def scale(self, suffix: str) -> np.ndarray:
        values = self.unchecked_scale(suffix)
        for fault in self.scale_faults(values, suffix):
            raise fault
        return values

    def input_scale(self) -> np.ndarray | None:
        suffix = self.convention.input_global
        return self.scale(suffix) if suffix and self.has(suffix) else None

    def bias(self) -> np.ndarray | None:
        return self.read(self.convention.bias, FLOATS) if self.has(self.convention.bias) else None
