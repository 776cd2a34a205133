"""Decodes one stored layer, and checks its tensors against each other."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nvfp4._checkpoints import conventions, fp4, fp8, namings
from nvfp4._checkpoints.arrangements import Marks, unswizzled
from nvfp4._checkpoints.faults import Fault, unsupported
from nvfp4._checkpoints.files import FLOATS, Entry
from nvfp4._checkpoints.nf4 import nf4_state, read_nf4
from nvfp4._checkpoints.parts import Part, cut, cut_quantized
from nvfp4._checkpoints.schemes import Scheme
from nvfp4._checkpoints.tensors import LayerTensors, label
from nvfp4._checkpoints.values import global_flaws, unusable_scales
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.tensor import QuantizedTensor

Weight = QuantizedTensor | np.ndarray

FOUR_BIT = ("nvfp4", "mxfp4", "nf4")
EIGHT_BIT = ("fp8", "mxfp8")


@dataclass(frozen=True)
class Layer(LayerTensors):
    """Decodes one stored layer. Only `weight`, `scale` and `input_scale` check the values that they read."""

    scheme: Scheme
    marks: Marks
    hidden_size: object  # the config's, if it has one

    @cached_property
    def format(self) -> str | None:
        """One of `FOUR_BIT` or `EIGHT_BIT`, or None for floats. It raises a fault for any other format."""
        weight = self._supported_weight()
        convention = self.convention
        if convention == conventions.BITSANDBYTES:
            return "nf4"
        # Beside a float weight, a tensor named `scale` is a parameter of its own.
        if convention.scales is None or (convention == conventions.DEEPSEEK and weight.dtype in FLOATS):
            return None
        if refusal := self.scheme.refusal(self.name):
            raise unsupported(refusal, self.file(), self.name)
        self.marks.check_format(self)
        scales = self.entry(convention.scales)
        if weight.dtype in fp8.CODE_DTYPES:
            if self.has(convention.weight_global):
                raise unsupported(f"an FP8 weight ({weight}) with a global scale", self.file(), self.name)
            in_blocks = scales.dtype in fp8.EXPONENT_DTYPES and scales.shape[:-1] >= weight.shape[:-1]
            return "mxfp8" if in_blocks else "fp8"
        if weight.dtype == "I8" and scales.dtype in FLOATS:
            raise unsupported(f"an INT8 weight ({weight})", self.file(), self.name)
        self.entry(convention.weight, fp4.CODE_DTYPES)
        if convention.weight_global is None:
            return "mxfp4"
        if self.has(convention.weight_global) or scales.dtype == "F8_E4M3":
            return "nvfp4"
        # Scales that are stored as plain bytes show their format only by their number.
        return "nvfp4" if 2 * weight.nbytes <= BLOCK * scales.nbytes else "mxfp4"

    def _supported_weight(self) -> Entry:
        """Returns the weight's entry, or raises a fault if the layer has a tensor of a foreign format."""
        # A shard from the hub shows the tensors that the index omits only once it has been read.
        weight = self.entry(self.convention.weight) if self.has(self.convention.weight) else None
        for suffix, what in conventions.FOREIGN.items():
            if self.has(suffix):
                raise unsupported(f"{what}, which {label(suffix)} belongs to,", self.file(suffix), self.name)
        if weight and weight.dtype == "U32" and self.has(".scales"):
            raise unsupported("MLX's layout", self.file(), self.name)
        return weight or self.entry(self.convention.weight)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that `weight` gives, found without reading the weight."""
        if self.format == "nf4":
            return tuple(nf4_state(self)["shape"])
        if self.format in FOUR_BIT:
            shape = fp4.codes_shape(self, self.transposed)
            return (*shape[:-1], *(2 * size for size in shape[-1:]))
        shape = self.entry(self.convention.weight).shape
        return (shape[0], shape[2], shape[1]) if self.transposed else shape

    @property
    def tensors(self) -> list[str]:
        """The full names of the stored tensors that make up the layer, with its bias."""
        own = self.convention
        suffixes = (own.scales, own.weight_global, own.input_global, *own.others) if self.format else ()
        return [f"{self.name}{suffix}" for suffix in (own.weight, own.bias, *suffixes) if self.has(suffix)]

    def unscaled(self, part: Part | None = None) -> Weight:
        """Reads the weight as [N, K] or [E, N, K], with a global scale of 1 in place of the stored one."""
        if self.format == "nf4":
            return read_nf4(self) if part is None else cut_quantized(read_nf4(self), part)
        if self.format in ("nvfp4", "mxfp4"):
            return fp4.read_fp4(self, self.format, self.transposed, self.marks.arrangement(self), part)
        values = self.floats()
        if part is not None:
            return cut(values, part, values.shape[-1])
        return np.ascontiguousarray(values) if self.transposed else values

    def weight(self, part: tuple[slice, slice, slice] | None = None) -> Weight:
        """Reads the weight with its global scale, and refuses scales that cannot be used.

        Given a `Part`, it returns only that, and reads no more of an NVFP4 or MXFP4 layer's codes.
        """
        q = self.unscaled(None if part is None else Part(*part))
        if not isinstance(q, QuantizedTensor):
            return q
        for fault in self.faults(unusable_scales(q), self.convention.scales):
            raise fault
        if q.format != "nvfp4":
            return q
        assert self.convention.weight_global
        scale = self.scale(self.convention.weight_global)
        scale = scale[part[0]] if part and scale.ndim else scale
        return replace(q, global_scale=scale, global_kind=self.convention.global_kind)

    def floats(self) -> np.ndarray:
        """Reads a float weight or decodes an 8-bit one, and returns a view of it as [N, K] or [E, N, K]."""
        entry = self.entry(self.convention.weight)
        if self.format in EIGHT_BIT:
            scales = fp8.read_scales(self)
            if self.format == "mxfp8" and self.marks.arrangement(self).swizzled:
                scales = unswizzled(
                    self, scales, (*entry.shape[:-1], ceil_div(entry.shape[-1], fp8.MX_BLOCK))
                )
            values = fp8.decode_fp8(self, scales, self.scheme.tiles)
        elif entry.dtype in (*fp4.CODE_DTYPES, *fp8.CODE_DTYPES):
            # An FP8 or INT8 weight may never have had scales, but nothing in the file says so.
            kind = "missing" if entry.dtype in ("U8", "F4") or self.scheme.format else "unsupported"
            raise self.fault(kind, f"the weight is {entry}, but its scales are missing")
        else:
            values = self.read(self.convention.weight, FLOATS)
        return values.swapaxes(1, 2) if self.transposed else values

    @property
    def transposed(self) -> bool:
        """Whether a stack is stored as [E, K, N]. Both orders are in use under the same names."""
        if not self.convention.stacked:
            return False
        shape = self.entry("").array_shape
        if len(shape) != 3:
            raise self.fault("shape", f"the weight has shape {list(shape)}, but a stack has three axes")
        if self.format in FOUR_BIT and self.convention.scales:
            return self.entry(self.convention.scales).shape[-1:] == shape[-1:]
        prefix = self.name.rpartition(".")[0]
        pair = [f"{prefix}.{last}" for last in namings.FUSED]
        if self.name in pair and all(name in self.store for name in pair):
            entries = [self.store.entry(name) for name in pair]
            if all(len(entry.shape) == 3 for entry in entries):
                if any(entry.dtype == "U8" for entry in entries):  # ModelOpt made only the other one 4-bit.
                    return True
                (_, a, b), (_, c, d) = (entry.shape for entry in entries)
                if (a, b) in ((2 * d, c), (d, 2 * c)):
                    return b == 2 * c
        elif shape[1:].count(self.hidden_size) == 1:
            return (shape[1] == self.hidden_size) != self.name.endswith(namings.DOWN)
        detail = "it takes a matching gate_up_proj and down_proj, or hidden_size, to tell N from K in a stack"
        raise self.fault("shape", detail)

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
        """Reads the global scale for NVFP4 inputs. An 8-bit layer's is for FP8 inputs, and is of no use."""
        suffix = self.convention.input_global
        return self.scale(suffix) if self.format == "nvfp4" and suffix and self.has(suffix) else None

    def bias(self) -> np.ndarray | None:
        if self.has(self.convention.weight):  # Its shard may hold a bias that the index omits.
            self.entry(self.convention.weight)
        return self.read(self.convention.bias, FLOATS) if self.has(self.convention.bias) else None
