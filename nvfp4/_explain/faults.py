"""The known faults. Each alters the inputs so that a correct kernel would give the faulty result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from nvfp4._explain.addressing import Fetch, stuck_pointers, wrong_layouts
from nvfp4._explain.layer import GATE, UNCLAMPED, UP, Activation, Layer, Piece, X
from nvfp4.reference.activation import ACTIVATIONS
from nvfp4.reference.formats import E4M3_NAN, E8M0_NAN, FORMATS, pack_nibbles, unpack_nibbles
from nvfp4.reference.quantization import quantize
from nvfp4.reference.tensor import QuantizedTensor, multiplier

Plant = Callable[[Piece], Piece]
Forms = Iterator[tuple[str, Plant]]
Places = tuple[int, ...]

UNKNOWN = "unknown"
_NAN_SCALES = {"nvfp4": E4M3_NAN, "mxfp4": E8M0_NAN}
_K_STEPS = (16, 32, 64, 96, 128, 192, 256, 384, 512, 1024)


class Fault(NamedTuple):
    cause: str
    form: str  # This describes it in words.
    plant: Plant


# This one lies in the result's own bytes, so it leaves the inputs as they are.
RESULT_NIBBLES = Fault("nibble_order", "its own even values are in the high nibbles", lambda piece: piece)


def _altering(places: Places, alter: Callable[..., Any], *arguments: Any) -> Plant:
    """Returns a plant that puts `alter(piece, place, *arguments)` in each of these places."""

    def plant(piece: Piece) -> Piece:
        operands = (alter(piece, i, *arguments) if i in places else q for i, q in enumerate(piece.operands))
        return replace(piece, operands=tuple(operands))

    return plant


def _weight_places(layer: Layer) -> Places:
    return (GATE, UP)[: len(layer.weights)]


def _quantized_places(layer: Layer) -> Places:
    return (X,) * isinstance(layer.x, QuantizedTensor) + _weight_places(layer)


def _subsets(places: Places) -> list[Places]:
    return [some for size in range(len(places), 0, -1) for some in combinations(places, size)]


def _scaled_subsets(layer: Layer) -> list[Places]:
    """Lists the sets of operands whose block scales may share a code path."""
    if not FORMATS[layer.weights[0].format].block:
        return []
    weights, subsets = _weight_places(layer), []
    if isinstance(layer.x, QuantizedTensor) and FORMATS[layer.x.format].block:
        subsets = [(X, *weights), (X,)]
    return [weights, *subsets, *_subsets(weights)[1:]]


def _named(layer: Layer, places: Places) -> str:
    names = ["x", "gate", "up"] if layer.paired else ["x", "the weight"]
    *others, last = (names[place] for place in places)
    return f"{', '.join(others)} and {last}" if others else last


def _with_global(q: QuantizedTensor, source: QuantizedTensor) -> QuantizedTensor:
    return replace(q, global_scale=source.global_scale, global_kind=source.global_kind)


def _swapped(layer: Layer) -> Forms:
    def swap(data: bool, globals_: bool, biases: bool, piece: Piece) -> Piece:
        x, *pair = piece.operands
        pair = [_with_global(pair[i ^ data], pair[i ^ globals_]) for i in (0, 1)]
        return replace(piece, operands=(x, *pair), biases=piece.biases[:: -1 if biases else 1])

    if not layer.paired:
        return
    yield "the activation is applied to up, and multiplied by gate", partial(swap, True, True, True)
    yield "gate and up are exchanged, but not their global scales", partial(swap, True, False, True)
    yield "the global scales of gate and up are exchanged", partial(swap, False, True, False)
    if any(bias is not None for bias in layer.biases):
        yield "gate and up are exchanged, but not their biases", partial(swap, True, True, False)
        yield "only the codes and block scales are exchanged", partial(swap, True, False, False)
        yield "the biases of gate and up are exchanged", partial(swap, False, False, True)


def _size(q: QuantizedTensor) -> np.float32:
    return multiplier(q.global_scale, q.global_kind)


def _shared_global(layer: Layer) -> Forms:
    def from_pair(piece: Piece, place: int, choose: Callable[..., Any]) -> QuantizedTensor:
        return _with_global(piece.operands[place], choose(piece.operands[GATE:]))

    @cache
    def sources(place: int, choose: Callable[..., Any]) -> QuantizedTensor:
        return choose([layer.operands(expert)[place] for expert in range(layer.weights[0].shape[0])])

    def from_experts(piece: Piece, place: int, choose: Callable[..., Any]) -> QuantizedTensor:
        return _with_global(piece.operands[place], sources(place, choose))

    first, largest, smallest = (lambda some: some[0]), partial(max, key=_size), partial(min, key=_size)
    if layer.paired:
        yield "gate's global scale is used for up too", _altering((UP,), from_pair, first)
        yield "up's global scale is used for gate too", _altering((GATE,), from_pair, lambda pair: pair[1])
    if layer.offsets is None:
        return
    for name, choose in (("larger", largest), ("smaller", smallest)) if layer.paired else ():
        yield f"gate and up both use the {name} global scale", _altering((GATE, UP), from_pair, choose)
    for places in _subsets(_quantized_places(layer)):
        for name, pick in (("first", first), ("largest", largest), ("smallest", smallest)):
            form = f"every expert uses the {name} global scale of {_named(layer, places)}"
            yield form, _altering(places, from_experts, pick)


def _inverted_global(layer: Layer) -> Forms:
    def invert(piece: Piece, place: int) -> QuantizedTensor:
        q = piece.operands[place]
        return replace(q, global_kind="divide" if q.global_kind == "multiply" else "multiply")

    # Overflow can hide whose it is, so the likeliest comes first. Then the fewest, so as not to name a 1.
    for places in dict.fromkeys([_weight_places(layer), *reversed(_subsets(_quantized_places(layer)))]):
        form = f"the global scale of {_named(layer, places)} divides where it should multiply, or the reverse"
        yield form, _altering(places, invert)


def _nibble_order(layer: Layer) -> Forms:
    def permute(piece: Piece, place: int, order: np.ndarray) -> QuantizedTensor:
        q = piece.operands[place]
        order = order[np.arange(len(order)) ^ 1] ^ 1 if q.format == "nf4" else order  # high nibble first
        codes = unpack_nibbles(q.codes).reshape(len(q.codes), -1, len(order))[..., order]
        return replace(q, codes=pack_nibbles(codes.reshape(q.shape)))

    weights, pairs = _weight_places(layer), np.array([1, 0])
    # Reordering x within a block gives the same sums as the opposite reordering of the weights.
    either = "the weights or x" if isinstance(layer.x, QuantizedTensor) else "the weights"
    yield f"the two nibbles of each byte are exchanged in {either}", _altering(weights, permute, pairs)
    for places in _subsets(weights)[1:]:
        form = f"the two nibbles of each byte are exchanged in {_named(layer, places)}"
        yield form, _altering(places, permute, pairs)
    for name, order in (("nibbles", np.arange(8)[::-1]), ("bytes", np.arange(8) ^ 6)):
        yield f"the {name} of each 32-bit word are reversed in {either}", _altering(weights, permute, order)
    for width in (width for width in (8, 16, 32, 64) if layer.k % width == 0):
        halves = np.arange(width).reshape(-1, 2).T.ravel()
        form = f"in each {width} values of {either}, byte j is taken to hold values j and j + {width // 2}"
        yield form, _altering(weights, permute, halves)
        form = f"in each {width} values of {either}, byte j holds j and j + {width // 2} but is read in order"
        yield form, _altering(weights, permute, np.argsort(halves))


def _fetching(piece: Piece, place: int, fetch: Fetch, beyond: float) -> QuantizedTensor:
    scales = piece.whole[place].scales
    index = fetch(piece.indices(place)[:, None], np.arange(scales.shape[1]), scales.shape)
    inside = (index >= 0) & (index < scales.size)
    found = scales[np.divmod(np.where(inside, index, 0), scales.shape[1])]
    return replace(piece.operands[place], scales=np.where(inside, found, scales.dtype.type(beyond)))


def _scale_layout(layer: Layer) -> Forms:
    weight = layer.weights[0]
    # What lies outside the matrix is zeros, or else anything at all, which a NaN scale stands for.
    for beyond in (0, _NAN_SCALES.get(weight.format, np.nan)):
        for places in _scaled_subsets(layer):
            for form, fetch in wrong_layouts(weight.scales.shape[-1]):
                plant = _altering(places, _fetching, fetch, beyond)
                yield f"the block scales of {_named(layer, places)} {form}", plant


def _scale_not_advanced(layer: Layer) -> Forms:
    def first_expert(piece: Piece, place: int) -> QuantizedTensor:
        return replace(piece.operands[place], scales=layer.weights[place - GATE].scales[0, piece.cols])

    for places in _scaled_subsets(layer):
        subject = f"in {_named(layer, places)}, the block scales"
        for form, fetch in stuck_pointers(layer.k, FORMATS[layer.weights[0].format].block):
            yield f"{subject} {form}", _altering(places, _fetching, fetch, 0)
        if layer.offsets is not None and X not in places:
            yield f"{subject} of the first expert serve every expert", _altering(places, first_expert)


def _k_tail(layer: Layer) -> Forms:
    def cut(piece: Piece, place: int, kept: int) -> Any:
        x = piece.operands[place]
        if not isinstance(x, QuantizedTensor):
            return np.where(np.arange(layer.k) < kept, x, np.zeros((), x.dtype))
        codes = x.codes.copy()
        codes[:, kept // FORMATS[x.format].per_byte :] = 0
        return replace(x, codes=codes)

    # A ragged last step, steps that a split of K leaves over, or a pipeline that is not drained.
    ends = {layer.k - layer.k % (step * parts) for step in _K_STEPS for parts in range(1, 9)}
    ends |= {(-(-layer.k // step) - lost) * step for step in _K_STEPS for lost in range(1, 5)}
    for kept in sorted((end for end in ends if 0 < end < layer.k), reverse=True):
        form = f"the sums stop after {kept} of K={layer.k} values, and leave out the last {layer.k - kept}"
        yield form, _altering((X,), cut, kept)


def _activating(layer: Layer, **changes: Any) -> Plant:
    assert layer.activation is not None
    return partial(replace, activation=layer.activation._replace(**changes))


def _clamp_ignored(layer: Layer) -> Forms:
    if layer.activation is None or (limit := layer.activation.up_range[1]) == np.inf:
        return
    yield f"limit={limit:g} is not applied", _activating(layer, gate_range=UNCLAMPED, up_range=UNCLAMPED)
    yield "gate is not clamped", _activating(layer, gate_range=UNCLAMPED)
    yield "up is not clamped", _activating(layer, up_range=UNCLAMPED)
    yield "up is not clamped from below", _activating(layer, up_range=(-np.inf, limit))
    yield "up is not clamped from above", _activating(layer, up_range=(-limit, np.inf))


def _other_activations(layer: Layer) -> Forms:
    if layer.activation and not layer.paired:
        yield "the activation is left out", partial(replace, activation=None)
    for name, other in ACTIVATIONS.items():
        if other.inputs == len(layer.weights) and name != (layer.activation and layer.activation.name):
            form = f"the activation is {name}; if that is meant, pass activation={name!r}"
            yield form, partial(replace, activation=Activation(name))


def _unnamed(layer: Layer) -> Forms:
    """Lists slips that are worth describing, though they have no cause of their own."""

    def unscaled(piece: Piece, place: int) -> QuantizedTensor:
        return replace(piece.operands[place], global_scale=1.0)

    @cache
    def amax() -> float:
        magnitudes = np.abs(layer.x.astype(np.float32))
        return magnitudes.max(where=np.isfinite(magnitudes), initial=0)

    def quantized(piece: Piece, place: int) -> QuantizedTensor:
        return quantize(piece.operands[place], amax=amax(), check_finite=False)

    for places in reversed(_subsets(_quantized_places(layer))):
        yield f"the global scale of {_named(layer, places)} is left out", _altering(places, unscaled)
    if any(bias is not None for bias in layer.biases):
        yield "the bias is left out", partial(replace, biases=(None,) * len(layer.biases))
    if layer.weights[0].format == "nvfp4" and not isinstance(layer.x, QuantizedTensor):
        yield "x is quantized to NVFP4 first; if that is meant, pass it quantized", _altering((X,), quantized)
    yield from _other_activations(layer)
    if layer.activation and ACTIVATIONS[layer.activation.name].defaults:
        yield "alpha is left out", _activating(layer, alpha=1.0)
        yield "beta is left out", _activating(layer, beta=0.0)
        yield "alpha and beta are left out", _activating(layer, alpha=1.0, beta=0.0)
        yield "gate is clamped from below too", _activating(layer, gate_range=layer.activation.up_range)


_CAUSES = {
    "gate_up_swapped": _swapped,
    "shared_global_scale": _shared_global,
    "inverted_global_scale": _inverted_global,
    "clamp_ignored": _clamp_ignored,
    "nibble_order": _nibble_order,
    "k_tail_dropped": _k_tail,
    "scale_not_advanced": _scale_not_advanced,
    "scale_layout": _scale_layout,
    UNKNOWN: _unnamed,
}


def faults_of(layer: Layer) -> Iterator[Fault]:
    """Yields every form of every cause that can apply, the simplest causes first."""
    return (Fault(cause, *form) for cause, forms in _CAUSES.items() for form in forms(layer))
