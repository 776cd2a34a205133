"""Finds what must move to turn one register layout into another, such as an accumulator into an operand."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nvfp4.layout._checks import whole
from nvfp4.layout._fragment import WARP, Fragment, bits_of, checked_fragment
from nvfp4.layout._layout import Layout
from nvfp4.layout._picture import Picture
from nvfp4.layout._table import Style
from nvfp4.layout._words import counted

KINDS = ("direct", "registers", "lanes", "warps")  # the kinds of move, cheapest first
_VERDICTS = {
    "direct": "Direct: every value is already in its thread, and in order.",
    "registers": "Not direct, but no value leaves its thread: registers must be reordered.",
    "lanes": "Not direct: values must be shuffled between lanes.",
    "warps": "Not direct: values must pass between warps, through shared memory.",
}


class Move(NamedTuple):
    """A cell that must move. `source` and `target` are its places in the two layouts."""

    row: int
    column: int
    kind: str
    source: Any
    target: Any


@dataclass(frozen=True, repr=False, eq=False)
class Moves:
    """The result of `moves`. `print` gives it in words.

    Attributes:
        kind: the costliest move that is needed: "direct" (none), "registers", "lanes" or "warps".
        counts: the number of cells that need each kind of move.
        steps: every cell that must move, in the order of the target's threads and registers.
        k_order: None, or an order of k that keeps every value in its thread. The target's k-th column is
            then the source's `k_order[k]`, and the other operand must be reordered alike.
    """

    source: Fragment
    target: Fragment
    kind: str
    counts: dict[str, int]
    steps: tuple[Move, ...]
    k_order: tuple[int, ...] | None
    _kinds: np.ndarray

    @property
    def direct(self) -> bool:
        """Whether converting and packing each thread's values in order is all that it takes."""
        return self.kind == "direct"

    def draw(self, highlight: Any = None, **options: Any) -> Picture:
        """Draws the matrix, coloured by the move that each value needs. See `Layout.draw` for arguments."""
        source, target = self.source, self.target
        places = {"source": source._holders()[0], "target": target._holders()[0], "move": self._kinds}
        key = "the thread that has the value, and the one that needs it"
        by_move = ("move", 1)
        style = Style("{source}\u2192{target}", by_move, by_move, key, words={"move": KINDS}, apart=("move",))
        both = Layout(f"{source.name} \u2192 {target.name}", target.axes, places, target._storage, style)
        return both.draw(highlight, **options)

    def __repr__(self) -> str:
        return self.report()

    def report(self, show: int = 8) -> str:
        """Describes the result in words, and lists the first `show` steps."""
        whole(show, "show", least=0)
        source, target = self.source, self.target
        lines = [f"{source.name} -> {target.name}", _VERDICTS[self.kind]]
        if source.dtype != target.dtype:
            each = counted(32 // bits_of(target.dtype), "value")
            lines.append(f"Convert {source.dtype} to {target.dtype}, {each} to a register.")
        if self.steps:
            words = "stay", "change register", "change lane", "change warp"
            found = [f"{n:,} {word}" for n, word in zip(self.counts.values(), words, strict=True) if n]
            lines.append(f"Of {self._kinds.size:,} values, {', '.join(found)}:")
        for step in self.steps[:show]:
            cell = step.row, step.column
            lines.append(f"  {cell}: {source._describe(*cell)} -> {target._describe(*cell)}")
        lines += [f"  and {len(self.steps) - show:,} more"] if len(self.steps) > show else []
        if self.k_order:
            order = " ".join(map(str, self.k_order))
            lines.append(f"No value leaves its thread if both operands take k in the order {order}.")
        return "\n".join(lines)


def _k_order(old: np.ndarray, new: np.ndarray) -> tuple[int, ...] | None:
    """Returns an order of k that keeps every value in its thread, or None if there is none.

    `old` and `new` give each [row, k]'s thread. Reordering is allowed since a GEMM sums over all of k.
    """
    have, want = np.lexsort(old), np.lexsort(new)
    return tuple(have[np.argsort(want)].tolist()) if (old[:, have] == new[:, want]).all() else None


def moves(source: Fragment, target: Fragment) -> Moves:
    """Finds whether registers laid out as `source` can serve as `target`, and if not, what must move."""
    source, target = checked_fragment(source, "source"), checked_fragment(target, "target")
    if source.shape != target.shape:
        common = "x".join(str(math.lcm(*pair)) for pair in zip(source.shape, target.shape, strict=True))
        raise ValueError(
            f"the source is {source.shape} and the target {target.shape}, but they must be one matrix; "
            f"give both shape={common}, or transpose one"
        )
    (old, old_value), (new, new_value) = source._holders(), target._holders()
    kinds = np.select([old // WARP != new // WARP, old != new, old_value != new_value], [3, 2, 1])
    rows, columns = np.unravel_index(np.lexsort((new_value.ravel(), new.ravel())), kinds.shape)
    moving = kinds[rows, columns] > 0
    at = rows[moving], columns[moving]
    places = (map(p._make, np.transpose(p).tolist()) for p in (source.locate(*at), target.locate(*at)))
    steps = tuple(map(Move, at[0].tolist(), at[1].tolist(), (KINDS[kind] for kind in kinds[at]), *places))
    order = None
    if kinds.max() > 1 and "k" in target.axes:
        order = _k_order(*(np.moveaxis(array, target.axes.index("k"), 1) for array in (old, new)))
    counts = dict(zip(KINDS, np.bincount(kinds.ravel(), minlength=len(KINDS)).tolist(), strict=True))
    return Moves(source, target, KINDS[kinds.max()], counts, steps, order, kinds)
