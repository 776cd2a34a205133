"""Says which thread holds each SwiGLU value of a tile, and whether that suits NVFP4's microblocks."""

from collections.abc import Iterable

import numpy as np

from nvfp4.layout._checks import cells, whole
from nvfp4.layout._fragment import WARP
from nvfp4.layout._layout import Layout
from nvfp4.layout._table import Storage, Style
from nvfp4.layout._words import counted, listed
from nvfp4.reference.formats import BLOCK


def _ranks(thread: np.ndarray, *order: np.ndarray) -> np.ndarray:
    """Numbers the distinct keys of each thread from 0, in their order."""
    keys = np.stack([array.ravel() for array in np.broadcast_arrays(thread, *order)])
    rank = np.unique(np.ravel_multi_index(tuple(keys), keys.max(1) + 1), return_inverse=True)[1]
    first = np.full(thread.max() + 1, rank.size)
    np.minimum.at(first, keys[0], rank)
    return (rank - first[keys[0]]).reshape(thread.shape)


def _shortest_run(thread: np.ndarray) -> int:
    starts = np.flatnonzero(np.diff(thread, axis=1, prepend=-1))
    return int(np.diff(starts, append=thread.size).min())


class Epilogue(Layout):
    """A tile's SwiGLU values as [token, output]. A value belongs to the thread with its up accumulator.

    `print` gives its `report`.

    Attributes:
        threads: the number of threads that hold accumulators.
        values_per_subtile: the number of gate and up accumulators that a thread holds of each subtile.
        pairs_in_thread: whether every gate accumulator is in the same thread as its up accumulator.
        contiguous: the shortest run of neighbouring outputs that a thread finishes alone.
        sixteen_contiguous: whether `contiguous` is 16 or more.
        whole_microblock: whether every NVFP4 microblock of the tile is in one thread.
        subtiles_per_microblock: the most subtiles that one microblock's up accumulators lie in.
    """

    def __init__(self, name: str, thread: np.ndarray, subtile: np.ndarray, notes: Iterable[str] = ()) -> None:
        """`thread` and `subtile` give each accumulator's thread and subtile, as [gate or up, token, output].

        No two subtiles may have the same number.
        """
        gate, up = thread
        token, output = cells(*thread.shape[1:])
        step = _ranks(thread, subtile)
        blocks = range(0, up.shape[1], BLOCK)
        self.threads = int(thread.max()) + 1
        self._notes = tuple(notes)
        self.values_per_subtile = int(np.bincount((step * self.threads + thread).ravel()).max())
        self.pairs_in_thread = bool((gate == up).all())
        self.contiguous = _shortest_run(up) if self.pairs_in_thread else 0
        self.sixteen_contiguous = self.contiguous >= BLOCK
        self.subtiles_per_microblock = max(len(np.unique(subtile[1, 0, i : i + BLOCK])) for i in blocks)
        self._threads = thread
        self._spill = up.shape[1] % BLOCK
        # A stray has an accumulator outside the thread that owns the first value of its microblock.
        self._strays = (thread != up[token, output // BLOCK * BLOCK]).any(0)
        self.whole_microblock = not self._strays.any() and not self._spill
        places = {"thread": up, "warp": up // WARP, "lane": up % WARP, "subtile": step[1]}
        places |= {"value": (value := _ranks(up, step[1], token, output))}
        places |= {"microblock": output // BLOCK} | ({} if self.pairs_in_thread else {"gate_thread": gate})
        most = max(len(self.sharing(0, i // BLOCK)) for i in blocks)
        key = f"T is the thread. A microblock of {BLOCK} outputs lies in {counted(most, 'thread')}"
        style = Style(
            "T{thread}", ("thread", 1), ("microblock", 1), key, (16, 2 * BLOCK), apart=("microblock",)
        )
        super().__init__(name, ("token", "output"), places, Storage(("thread", "value"), up, value), style)

    def positions(self, thread: int = 0) -> np.ndarray:
        """Returns the (token, output) of each SwiGLU value that the thread owns, in ascending order."""
        return np.argwhere(self._threads[1] == whole(thread, "thread", least=0, most=self.threads - 1))

    def sharing(self, token: int = 0, microblock: int = 0) -> tuple[int, ...]:
        """Returns the threads that hold a gate or up accumulator of this microblock."""
        tokens, outputs = self._threads.shape[1:]
        whole(token, "token", least=0, most=tokens - 1)
        whole(microblock, "microblock", least=0, most=(outputs - 1) // BLOCK)
        return tuple(np.unique(self._threads[:, token, BLOCK * microblock :][:, :BLOCK]).tolist())

    def _owned(self, thread: int) -> str:
        tokens, outputs = self.positions(thread).T
        if not len(tokens):
            return f"Thread {thread} owns none: it holds only gate accumulators."
        return f"Thread {thread} owns {len(tokens)}: {listed('token', tokens)} x {listed('output', outputs)}."

    def _contiguity(self) -> str:
        if not self.pairs_in_thread:
            token, output = np.argwhere(self._threads[0] != self._threads[1])[0]
            gate, up = self._threads[:, token, output]
            return f"No. Gate and up must first meet: output {output}'s are in threads {gate} and {up}."
        if self.sixteen_contiguous:
            subtiles = counted(self.subtiles_per_microblock, "up subtile")
            return (
                f"Yes, from {subtiles} and the matching gate accumulators. It has {self.contiguous} in a row."
            )
        return f"No. It has {self.contiguous} in a row."

    def _microblocks(self, thread: int) -> str:
        if self.whole_microblock:
            return "Yes. A thread finds the block's scale alone, with no shuffle."
        reasons = ["No."]
        if shared := [(int(token), int(output) // BLOCK) for token, output in np.argwhere(self._strays)]:
            own = {
                (token, output // BLOCK) for token, output in np.argwhere((self._threads == thread).any(0))
            }
            token, block = next((each for each in shared if each in own), shared[0])
            threads = self.sharing(token, block)
            warps = {each // WARP for each in threads}
            reasons.append(
                f"Microblock {block} of token {token} is shared by {len(threads)} threads: "
                f"{listed('lane', np.mod(threads, WARP))} of {listed('warp', warps)}."
            )
            reasons.append("Shuffles can join them." if len(warps) == 1 else "That takes shared memory.")
        if self._spill:
            reasons.append(
                f"The tile ends {self._spill} outputs into a microblock, so the next has its rest."
            )
        return " ".join(reasons)

    def report(self, thread: int = 0) -> str:
        """Says in words what this thread holds and owns, and whether that makes whole NVFP4 microblocks."""
        tokens, outputs = self._threads.shape[1:]
        held = f"{self.values_per_subtile} accumulators, before the activation."
        answers = {
            "How many values does a thread hold per subtile?": held,
            "Which output positions does it own?": self._owned(thread),
            "Do consecutive gate/up subtiles give it 16 contiguous SwiGLU values?": self._contiguity(),
            "Are those exactly one NVFP4 microblock?": self._microblocks(thread),
        }
        lines = [
            f"{self.name}: {tokens} tokens x {outputs} outputs in {self.threads} threads",
            *self._notes,
            "",
        ]
        lines += [f"{i}. {question}\n   {answer}" for i, (question, answer) in enumerate(answers.items(), 1)]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.report()
