"""`QuantizedTensor`, the record that holds a quantized tensor, and the checks of its parts."""

import math
import operator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from nvfp4.reference.arrays import Array, as_bytes, ceil_div, dtype_name, on_device, to_numpy
from nvfp4.reference.experts import check_offsets
from nvfp4.reference.formats import BLOCK, E2M1, E4M3, FORMATS, Format

GLOBAL_KINDS = ("multiply", "divide")


def check_choice(argument: str, value: Any, choices: Any) -> None:
    """Raises ValueError unless `value` is one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument}={value!r} is unknown; use one of {', '.join(map(repr, choices))}")


def check_k(k: int, unit: int = BLOCK) -> None:
    """Raises ValueError unless K is a positive multiple of `unit`."""
    if k <= 0 or k % unit:
        padded = max(ceil_div(k, unit), 1) * unit
        raise ValueError(f"K={k} is not a positive multiple of {unit}; pad K to {padded} with zeros")


def check_shape(shape: tuple[int, ...], format: str) -> None:
    """Raises ValueError unless values of this shape can be held in this format."""
    form = FORMATS[format]
    if not form.straddles_rows or shape[-1] == 0:
        check_k(shape[-1], form.k_unit)


def _host_reals(value: Any, argument: str) -> np.ndarray:
    array = to_numpy(value)
    if array.dtype.kind not in "fiu" and dtype_name(array.dtype) != "bfloat16":
        raise TypeError(f"{argument}={value!r} is not a real number; pass a float")
    return array


def _check_float32(value: Array, argument: str) -> None:
    if dtype_name(value.dtype) != "float32":
        raise TypeError(f"{argument} has dtype {dtype_name(value.dtype)}; convert it to float32")


def host_scalar(value: Any, argument: str) -> np.float32:
    """Returns a single number on the host, rounded to float32."""
    array = _host_reals(value, argument)
    if array.size != 1:
        raise ValueError(f"{argument} has shape {array.shape}, but must be a single number")
    with np.errstate(over="ignore"):
        return np.float32(array.item())


def device_scalar(value: Array, argument: str) -> Array:
    """Checks that a GPU array is a single float32, and returns it.

    Its value is not checked, since reading it would synchronise.
    """
    if any(size != 1 for size in value.shape):
        raise ValueError(f"{argument} has shape {tuple(value.shape)}, but must be a single number")
    _check_float32(value, argument)
    return value


def checked_global(value: Any, argument: str = "global_scale") -> Any:
    """Checks a global scale, and returns it as it is stored: np.float32, or the caller's own GPU scalar."""
    if on_device(value):
        return device_scalar(value, argument)
    scalar = host_scalar(value, argument)
    if not 0 < scalar < np.inf:
        raise ValueError(f"{argument}={scalar} must be positive and finite in float32; use 1.0 for none")
    return scalar


def one_for_each(value: Any, experts: int | None, argument: str) -> Array:
    """Returns `value` as float32 [E] if it has a number for each expert, or None if it is a single number.

    A host array is copied, and a GPU array keeps the caller's own memory.
    """
    shape = tuple(value.shape if on_device(value) else to_numpy(value).shape)
    if experts is None or shape not in ((experts,), (experts, 1), (experts, 1, 1)):
        if experts is not None and math.prod(shape) != 1:
            raise ValueError(
                f"{argument} has shape {shape}, but there are E={experts} experts; "
                f"pass a single number, or one for each expert in shape ({experts},)"
            )
        return None
    if on_device(value):
        _check_float32(value, argument)
        return value.reshape(experts)
    with np.errstate(over="ignore"):
        return _host_reals(value, argument).astype(np.float32).reshape(-1)


def checked_globals(value: Any, experts: int | None, argument: str = "global_scale") -> Any:
    """Checks one global scale, or one for each expert, and returns what is stored. GPU values go unread."""
    values = one_for_each(value, experts, argument)
    if values is None:
        return checked_global(value, argument)
    if on_device(values):
        return values
    usable = (values > 0) & (values < np.inf)
    if not usable.all():
        expert = usable.argmin()
        raise ValueError(
            f"expert {expert} has {argument}={values[expert]}, which must be positive and finite in "
            "float32; calibrate that expert, or use 1.0 for none"
        )
    return values


def _beside(value: Any, codes: Array) -> Array:
    """Returns `value` on the host, unless both it and the codes are on a GPU."""
    return value if on_device(codes) and on_device(value) else to_numpy(value)


def _sizes(shape: Any) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if not sizes or min(sizes) < 0:
        raise ValueError(f"flat_shape={sizes} is not the shape of an array; pass (N, K)")
    return sizes


def _scales_array(form: Format, scales: Any, codes: Array) -> Array:
    """Returns a caller's scales with the dtype that they are held in."""
    if form.scale is None:
        return codes[..., :0] if scales is None else as_bytes(scales, "scales", (E4M3.dtype,))
    if form.scale_dtype == "uint8":
        return as_bytes(scales, "scales", (form.scale.dtype,))
    if not hasattr(scales, "dtype") or dtype_name(scales.dtype) != form.scale_dtype:
        raise TypeError(
            f"{form.name.upper()} scales must be a {form.scale_dtype} absmax array; "
            "undo any double quantization"
        )
    return scales


def _reshaped(form: Format, codes: Array, scales: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns codes and scales that may have come flat, in the shapes that values of `shape` have."""
    wanted = form.shapes(shape)
    found, needed = ([math.prod(s) for s in pair] for pair in ((codes.shape, scales.shape), wanted))
    if found != needed:
        raise ValueError(
            f"there are {found[0]} bytes of codes and {found[1]} scales, but {form.name.upper()} values "
            f"of shape {shape} need {needed[0]} and {needed[1]}, in blocks of {form.block}; check flat_shape"
        )
    return codes.reshape(wanted[0]), scales.reshape(wanted[1])


def check_activation_format(format: str, argument: str) -> None:
    """Raises ValueError if `argument`, which is for activations, came with a format for weights only."""
    if not FORMATS[format].for_x:
        raise ValueError(
            f"{format.upper()} is for weights, and {argument} for activations; use another format"
        )


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A quantized tensor [..., K], whose values are code * block scale, times or over the global scale.

    If it is a stack of experts [E, N, K], `q[e]` is one expert's [N, K] tensor, over the same memory.

    Attributes:
        codes: uint8 [..., K/2], two E2M1 codes a byte, the even element in the low nibble. NF4 has its own
            codes, with the even element in the high nibble, and FP8 is E4M3 [..., K].
        scales: row-major. They are uint8 E4M3 [..., K/16] for NVFP4, uint8 E8M0 [..., K/32] for MXFP4, and
            float32 [..., K/64] for NF4. FP4 and FP8 have none: pass None, which is held as [..., 0].
        format: "nvfp4", "mxfp4", "fp4", "nf4" or "fp8".
        global_scale: a float32 number, on the host or (beside GPU codes) a one-element GPU array.
            For [E, N, K] it may be float32 [E], one for each expert.
        global_kind: whether decoding is to "multiply" or "divide" by it. It is never converted,
            because 1/(1/g) is not always g.
        expert_offsets: None, or int32 [E] for activations [M, K] whose rows are grouped by expert.
            `global_scale` may then be [E] too. Rows after the last group decode to +0.
        flat_shape: the shape of NF4 values whose codes and scales are flat, as bitsandbytes keeps them.
            If K is a multiple of 64 they are viewed as rows, and this becomes None.
    """

    codes: Array
    scales: Array
    global_scale: Any = 1.0
    _: KW_ONLY
    format: str = "nvfp4"
    global_kind: str = "multiply"
    expert_offsets: Array = None
    flat_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)
        check_choice("global_kind", self.global_kind, GLOBAL_KINDS)
        self._take_bytes()
        if on_device(self.codes) != on_device(self.scales):
            raise ValueError("one of codes and scales is on a GPU and the other is not; move them together")
        experts = self.shape[0] if self.codes.ndim == 3 else None
        if self.expert_offsets is not None:
            check_activation_format(self.format, "expert_offsets")
            object.__setattr__(
                self, "expert_offsets", check_offsets(_beside(self.expert_offsets, self.codes), self.shape)
            )
            experts = self.expert_offsets.shape[0]
        object.__setattr__(
            self, "global_scale", checked_globals(_beside(self.global_scale, self.codes), experts)
        )

    def _take_bytes(self) -> None:
        """Checks the codes and scales against the format, and stores them in its dtypes and shapes."""
        form = FORMATS[self.format]
        codes = as_bytes(self.codes, "codes", (form.element.dtype,))
        if codes.ndim == 0:
            raise ValueError("codes is a scalar, but must have shape [..., K/2]")
        flat = self.flat_shape
        if flat is not None and not form.straddles_rows:
            raise ValueError(f"flat_shape is for NF4; reshape {self.format} codes to rows, and leave it out")
        shape = (*codes.shape[:-1], form.per_byte * codes.shape[-1]) if flat is None else _sizes(flat)
        check_shape(shape, self.format)
        codes_shape, scales_shape = form.shapes(shape)
        scales = _scales_array(form, self.scales, codes)
        if form.straddles_rows:
            codes, scales = _reshaped(form, codes, scales, shape)
        if tuple(scales.shape) != scales_shape:
            rule = f"one for each {form.block} values, unswizzled and unpadded"
            raise ValueError(
                f"scales have shape {tuple(scales.shape)}, but codes of shape {codes_shape} need "
                f"{scales_shape}: " + (rule if form.block else f"{self.format} has none, so pass None")
            )
        object.__setattr__(self, "codes", codes)
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "flat_shape", shape if shape[-1] % form.k_unit else None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        *leading, row_bytes = self.codes.shape
        return self.flat_shape or (*leading, FORMATS[self.format].per_byte * row_bytes)

    def __getitem__(self, expert: int) -> "QuantizedTensor":
        if self.codes.ndim != 3:
            raise TypeError(
                f"q has shape {self.shape}, but q[e] takes an expert from [E, N, K]; "
                "index its codes and scales instead"
            )
        if isinstance(expert, bool) or not hasattr(expert, "__index__"):
            raise TypeError(f"q[{expert!r}] does not name one expert; pass an integer")
        expert = operator.index(expert)
        count = self.shape[0]
        if not -count <= expert < count:
            raise IndexError(f"there is no expert {expert} among E={count}; they are counted from 0")
        scale = self.global_scale[expert] if has_expert_globals(self) else self.global_scale
        return replace(self, codes=self.codes[expert], scales=self.scales[expert], global_scale=scale)

    def __repr__(self) -> str:
        scale = "<on the GPU>" if on_device(self.global_scale) else self.global_scale
        scale = "<one for each expert>" if has_expert_globals(self) or has_group_globals(self) else scale
        return (
            f"QuantizedTensor(shape={self.shape}, format={self.format!r}, "
            f"global_scale={scale!s}, global_kind={self.global_kind!r})"
        )


def check_quantized(q: Any, argument: str) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{argument} is a {type(q).__name__}, not a QuantizedTensor; call nvfp4.quantize")


def check_weight_format(q: QuantizedTensor) -> None:
    """Raises ValueError unless `q` has a format and a K that weights may have."""
    if not FORMATS[q.format].for_weights:
        raise ValueError(f"the weight is {q.format}, which is for activations; quantize it to a 4-bit format")
    check_k(q.shape[-1], FORMATS[q.format].k_unit)


def check_compute(compute: Any, format: str | None = None) -> None:
    """Raises ValueError unless this is a kind of arithmetic, and one that weights of this format can have."""
    if compute is None:
        return
    if not isinstance(compute, str) or compute != "fp8":
        raise ValueError(f"compute={compute!r} is unknown; pass 'fp8', or None to keep the weights exact")
    if format is not None and FORMATS[format].element is not E2M1:
        raise ValueError(f"compute='fp8' takes nvfp4, mxfp4 or fp4 weights, not {format}; leave it out")


def check_pairing(x_format: str, weight_format: str, compute: str | None = None) -> None:
    """Raises ValueError unless weights of one format can multiply quantized x of the other."""
    if x_format not in (allowed := (compute,) if compute else FORMATS[weight_format].x_formats):
        weights = f"weights with compute={compute!r}" if compute else f"{weight_format} weights"
        raise ValueError(
            f"x is {x_format}, but {weights} take {' or '.join(('float', *allowed))} activations; "
            "pass one of those"
        )


def has_expert_globals(q: QuantizedTensor) -> bool:
    """Returns whether `q` is a stack [E, N, K] with a global scale for each expert."""
    return q.codes.ndim == 3 and tuple(q.global_scale.shape) == (q.codes.shape[0],)


def has_group_globals(q: QuantizedTensor) -> bool:
    """Returns whether `q` has `expert_offsets`, and a global scale for each expert's rows."""
    return q.expert_offsets is not None and tuple(q.global_scale.shape) == tuple(q.expert_offsets.shape)


def with_one_global(q: QuantizedTensor, argument: str) -> QuantizedTensor:
    """Returns `q` with the single global scale that each side of a GEMM takes, or raises ValueError."""
    if has_group_globals(q):
        raise ValueError(
            f"{argument} has a global scale for each expert's rows, but this product takes only one; "
            "multiply it by stacked weights, or quantize it without expert_offsets"
        )
    if not has_expert_globals(q):
        return q
    if q.shape[0] != 1:  # A batch of one, with a global scale of shape [1], is an ordinary activation.
        raise ValueError(
            f"{argument} has a global scale for each of {q.shape[0]} experts, but a product takes only one; "
            "pass one expert at a time, as q[e]"
        )
    return replace(q, global_scale=q.global_scale[0])


def tensor_to_numpy(q: QuantizedTensor) -> QuantizedTensor:
    """Returns `q` with all its arrays in NumPy."""
    return replace(q, codes=to_numpy(q.codes), scales=to_numpy(q.scales))


def multiplier(global_scale: np.float32, global_kind: str) -> np.float32:
    """Returns what a sum is multiplied by: the global scale, or its reciprocal rounded to float32."""
    with np.errstate(over="ignore"):
        return global_scale if global_kind == "multiply" else np.float32(1) / global_scale
