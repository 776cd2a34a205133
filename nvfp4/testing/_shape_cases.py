"""Defines the cases about the edges of tiles, of experts, and of the memory that the operands lie in."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nvfp4._explain.layer import on_host
from nvfp4.reference.formats import E4M3_NAN
from nvfp4.testing._arrays import mapped
from nvfp4.testing._rules import Rules
from nvfp4.testing._trial import WITH_GLOBALS, Trial, require_same_bits

RULES = Rules()

_NAN_BYTE = 0xFF  # This byte makes a NaN in every float type and every kind of scale.


def _distinct(t: Trial, shapes: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    return list(dict.fromkeys(t.declared.fit(*shape) for shape in shapes))


def _kept(got: Any) -> Any:
    """Copies a result to the host, since a kernel may write its next result over this one."""
    return mapped(np.copy, on_host(got, "the result"))


@RULES.add()
def k_tail(t: Trial) -> None:
    """K need not fill the last step. All of it is summed, and nothing beyond it, where NaN lies."""
    for shape in _distinct(t, [(3, 16, k) for k in (576, 80, 48, 16, 2880)]):
        t.run(*t.inputs(*shape), padding=_NAN_BYTE)


@RULES.add()
def ragged_n(t: Trial) -> None:
    """N need not fill the last tile, and padding it does not move the place where up begins."""
    for shape in _distinct(t, [(3, n, 64) for n in (160, 176, 352, 17, 1)]):
        t.run(*t.inputs(*shape))


@RULES.add()
def token_counts(t: Trial) -> None:
    """Every row is written and right, on both sides of each M at which a kernel may change its tile."""
    counts = [1, *(edge + more for edge in (8, 16, 32, 64, 128, 256) for more in (0, 1))]
    _, weights = t.inputs(1, 32, 64)
    call = t.bind(weights)
    for m, _, k in _distinct(t, [(m, 32, 64) for m in counts]):
        x = t.x(t.values(m, k))
        t.judge(call(t.library.move(x)), x, weights)


@RULES.add()
def many_tiles(t: Trial) -> None:
    """The result has several tiles each way, and more one way than the other."""
    t.run(*t.inputs(264, 528, 64))


@RULES.add(when=lambda d: d.format != "fp4")
def ragged_scales(t: Trial) -> None:
    """130 rows of 5 scales leave padding both ways in a swizzled layout."""
    t.run(*t.inputs(130, 130, 5 * {"mxfp4": 32, "nf4": 64}.get(t.declared.format, 16)))


@RULES.add()
def stale_padding(t: Trial) -> None:
    """The bytes after x and the weights have no effect, be they zeros, large numbers or NaN."""
    for shape in _distinct(t, [(m, 24, 80) for m in (1, 8, 33)]):
        inputs = t.inputs(*shape)
        first, *others = (_kept(t.run(*inputs, padding=byte)) for byte in (0x00, 0x7E, 0x7F, 0xFF))
        for other in others if "deterministic" in t.declared.supports else ():
            require_same_bits(other, first, f"With M={shape[0]} and other padding")


@RULES.add(when=lambda d: d.x_type != "fp4" and d.max_m != 1)
def nan_stays_in_its_row(t: Trial) -> None:
    """Tokens of NaN or Inf, such as those that pad a batch, spoil no other token."""
    x, weights = t.inputs(19, 32, 80)
    spoiled = np.s_[1::6]
    if not t.declared.quantized:
        x[spoiled], x[4::6] = np.nan, np.inf
    elif x.format == "fp8":
        x.codes[spoiled] = E4M3_NAN
    else:
        x.scales[spoiled] = E4M3_NAN if x.format == "nvfp4" else _NAN_BYTE
    t.run(x, weights)


@RULES.add("empty")
def no_tokens(t: Trial) -> None:
    """With M = 0 the result has shape [0, N]."""
    t.run(*t.inputs(0, 32, 64))


def _views(t: Trial, x: np.ndarray) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Yields strided views made from x, each as its description, the view and the values that it holds."""
    m, k = x.shape
    move = t.library.move
    wide = np.full((m, k + 64), np.nan, x.dtype)
    wide[:, :k] = x
    yield "the first columns of a wider array", move(wide)[:, :k], x
    yield "a transpose", move(x.T).T, x
    yield "every other column", move(x.repeat(2, 1))[:, ::2], x
    yield "one element past an aligned address", move(np.append(x[0, :1], x))[1:].reshape(m, k), x
    yield "one row, broadcast", t.library.module.broadcast_to(move(x[:1]), (m, k)), x[[0] * m]
    if t.library.name != "torch":  # torch has no negative strides.
        yield "reversed", move(x[::-1])[::-1], x


@RULES.add("strided", when=lambda d: not d.quantized)
def views(t: Trial) -> None:
    """x may have any strides, and start anywhere."""
    x, weights = t.inputs(5, 32, 80)
    call = t.bind(weights)
    for name, view, values in _views(t, x):
        t.judge(call(view), values, weights, f"and x as {name}")


@RULES.add("deterministic")
def repeatable(t: Trial) -> None:
    """Twenty runs give the same bits, at a shape where K is likely to be split."""
    x, weights = t.inputs(3, 16, 1024)
    call = t.bind(weights)
    given = t.library.move(x)
    first = _kept(call(given))
    t.judge(first, x, weights)
    for run in range(2, 21):
        require_same_bits(call(given), first, f"In run {run}")


@RULES.add("batch_invariant", when=lambda d: d.max_m != d.multiples[0])
def batch_invariant(t: Trial) -> None:
    """A token has the same bits alone as in a large batch."""
    x, weights = t.inputs(257, 16, 1024)
    call = t.bind(weights)
    unit = t.declared.multiples[0]
    together = _kept(call(t.library.move(x)))
    t.judge(together, x, weights)
    for row in (0, x.shape[0] - unit):

        def cut(array: np.ndarray, rows: slice = slice(row, row + unit)) -> np.ndarray:
            return array[rows]

        require_same_bits(call(t.library.move(mapped(cut, x))), mapped(cut, together), f"Token {row} alone")


@RULES.add("expert_offsets")
def padded_experts(t: Trial) -> None:
    """An expert's codes, scales and bias begin where the last one's end, though N fills no whole tile."""
    x, weights, offsets = t.grouped([2, 1, 3], 144, 80)
    t.run(x, weights, t.bias(weights) if "bias" in t.declared.supports else None, expert_offsets=offsets)


@RULES.add("expert_offsets")
def empty_experts(t: Trial) -> None:
    """An expert may have no rows, be it first, last or between, and the next may have more than a tile."""
    x, weights, offsets = t.grouped([0, 3, 0, 0, 129, 0], 32, 64)
    t.run(x, weights, expert_offsets=offsets)


@RULES.add("expert_offsets", when=lambda d: d.format in WITH_GLOBALS)
def expert_globals(t: Trial) -> None:
    """Each expert has global scales of its own, for gate and for up."""
    x, weights, offsets = t.grouped([2, 3, 2], 32, 64, [[1, 2, 0.6], [3, 0.5, 1.4]])
    t.run(x, weights, expert_offsets=offsets)


@RULES.add("expert_offsets")
def many_experts(t: Trial) -> None:
    """There may be 512 experts, most of them with no rows."""
    x, weights, offsets = t.grouped([int(expert % 73 == 0) for expert in range(512)], 16, 32)
    t.run(x, weights, expert_offsets=offsets)
