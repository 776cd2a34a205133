"""The inputs of the call that is being explained, and pieces of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nvfp4._core.interop import adopt
from nvfp4._core.weights import PackedWeights
from nvfp4.reference.activation import check_parameters
from nvfp4.reference.arrays import float_dtype, to_numpy
from nvfp4.reference.operations import activated, check_bias, check_groups, check_weights
from nvfp4.reference.tensor import (
    QuantizedTensor,
    check_pairing,
    check_weight_format,
    has_group_globals,
    tensor_to_numpy,
    with_one_global,
)

X, GATE, UP = range(3)  # These index the operands. A single weight is at GATE.


UNCLAMPED = (-np.inf, np.inf)


class Activation(NamedTuple):
    """An activation's name and SwiGLU's parameters. Each clamp has two ends, so that a fault can move one."""

    name: str
    gate_range: tuple[float, float] = UNCLAMPED
    up_range: tuple[float, float] = UNCLAMPED
    alpha: float = 1.0
    beta: float = 0.0


def on_host(value: Any, argument: str) -> Any:
    if isinstance(value, QuantizedTensor):
        return tensor_to_numpy(value)
    return to_numpy(adopt(value, argument)[0])


def take_rows(matrix: Any, rows: np.ndarray) -> Any:
    if not isinstance(matrix, QuantizedTensor):
        return matrix[rows]
    return replace(matrix, codes=matrix.codes[rows], scales=matrix.scales[rows])


@dataclass(frozen=True)
class Layer:
    """A call's checked inputs, on the host. A dense call has one expert, which owns every row."""

    x: Any  # [M, K]
    weights: tuple[QuantizedTensor, ...]
    biases: tuple[np.ndarray | None, ...]
    activation: Activation | None
    offsets: np.ndarray | None
    out_shape: tuple[int, ...]

    @property
    def k(self) -> int:
        return self.x.shape[1]

    @property
    def paired(self) -> bool:
        return len(self.weights) == 2

    @property
    def live_rows(self) -> int:
        """How many rows belong to some expert."""
        return self.x.shape[0] if self.offsets is None else int(self.offsets[-1])

    def owners(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros_like(rows) if self.offsets is None else np.searchsorted(self.offsets, rows, "right")

    def groups(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each expert that owns some of these rows, with those rows."""
        rows = rows[rows < self.live_rows]
        owners = self.owners(rows)
        return ((int(expert), rows[owners == expert]) for expert in np.unique(owners))

    def operands(self, expert: int) -> tuple[Any, ...]:
        """Returns the whole matrices, each with the one global scale that this expert uses."""
        x = self.x
        if isinstance(x, QuantizedTensor) and x.expert_offsets is not None:
            scale = x.global_scale[expert] if has_group_globals(x) else x.global_scale
            x = replace(x, global_scale=scale, expert_offsets=None)
        return (x, *(q if self.offsets is None else q[expert] for q in self.weights))

    def piece(self, expert: int, rows: np.ndarray, cols: np.ndarray) -> "Piece":
        x, *weights = whole = self.operands(expert)
        operands = (take_rows(x, rows), *(take_rows(q, cols) for q in weights))
        biases = tuple(None if b is None else np.atleast_2d(b)[expert, cols] for b in self.biases)
        return Piece(operands, biases, self.activation, self, whole, rows, cols)


@dataclass(frozen=True)
class Piece:
    """What one expert's `rows` x `cols` of the result are made from. Faults alter the first three fields."""

    operands: tuple[Any, ...]
    biases: tuple[np.ndarray | None, ...]
    activation: Activation | None
    layer: Layer
    whole: tuple[Any, ...]  # The operands were cut from these matrices.
    rows: np.ndarray
    cols: np.ndarray

    def indices(self, place: int) -> np.ndarray:
        """Returns the indices of an operand's rows in its whole matrix."""
        return self.rows if place == X else self.cols


def _as_matrix(x: Any, grouped: bool) -> Any:
    m = math.prod(x.shape[:-1])
    if not isinstance(x, QuantizedTensor):
        return x.reshape(m, x.shape[-1])
    if grouped:
        return x
    x = with_one_global(x, "x")
    codes, scales = (part.reshape(m, part.shape[-1]) for part in (x.codes, x.scales))
    return replace(x, codes=codes, scales=scales, expert_offsets=None)


def _check_activation(name: str | None, weights: int, limit: Any, alpha: Any, beta: Any) -> Activation | None:
    if name is None and weights == 2:
        name = "swiglu"
    if name is not None:
        activated(name, weights)
    parameters = check_parameters(name, limit, alpha, beta)
    if name is None or not parameters:
        return None if name is None else Activation(name)
    limit, alpha, beta = map(float, parameters)
    return Activation(name, (-np.inf, limit), (-limit, limit), alpha, beta)


def check_layer(
    x: Any,
    gate: Any,
    up: Any,
    *,
    bias: Any,
    activation: str | None,
    limit: Any,
    alpha: Any,
    beta: Any,
    expert_offsets: Any,
) -> Layer:
    if isinstance(gate, PackedWeights):
        raise TypeError("gate is packed, but explain takes QuantizedTensors; pass what nvfp4.unpack returns")
    weights, biases = check_weights(gate, up, bias)
    checked_activation, gate = _check_activation(activation, len(weights), limit, alpha, beta), weights[0]
    check_weight_format(gate)

    x, shape = on_host(x, "x"), gate.shape
    if isinstance(x, QuantizedTensor):
        check_pairing(x.format, gate.format)
    else:
        float_dtype(x, "x")
    given = None if expert_offsets is None else on_host(expert_offsets, "expert_offsets")
    offsets = check_groups(x, shape, given)
    if x.shape[-1:] != shape[-1:]:
        raise ValueError(
            f"x has shape {x.shape} but the weight has K={shape[-1]}; x is [..., K] and weights are [N, K]"
        )
    return Layer(
        _as_matrix(x, offsets is not None),
        tuple(map(tensor_to_numpy, weights)),
        tuple(None if b is None else check_bias(on_host(b, "bias"), shape) for b in biases),
        checked_activation,
        offsets,
        (*x.shape[:-1], shape[-2]),
    )
