"""The specs and arguments of the kernels around `moe`'s GEMMs.

A *slot* is one of a token's top-k choices of an expert, and a *piece* is what one thread moves of a row.
"""

from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.runtime.signature import U32, KernelSpec, Pointer

MAX_ROUTED_EXPERTS = 8192  # The counters of this many fit in any card's shared memory.
LINE_BYTES = 128  # L2 discards this much at a time.


class SortArguments(NamedTuple):
    ids: Pointer  # each slot's expert
    rows: Pointer  # receives each slot's row
    sources: Pointer  # receives each row's token
    offsets: Pointer  # receives each expert's end row
    slots: U32
    top_k: U32
    experts: U32


@dataclass(frozen=True)
class Sort(KernelSpec):
    """The kernel that gives each slot a row, so that the rows are grouped by expert."""

    id_bytes: int

    builder = "nvfp4.cuda_kernels.moe.routing:build_sort"
    arguments = SortArguments
    threads = 1024
    shared_bytes = 2 * 4 * (MAX_ROUTED_EXPERTS + 32)

    @property
    def name(self) -> str:
        return f"nvfp4_sort_int{8 * self.id_bytes}"


class GatherArguments(NamedTuple):
    x: Pointer
    out: Pointer
    rows: Pointer  # each slot's row
    end: Pointer  # the address of the last expert's end row, or 0 to fill the rows of skipped slots too
    tokens: U32
    top_k: U32
    pieces: U32  # the pieces in a row


@dataclass(frozen=True)
class Gather(KernelSpec):
    """The kernel that copies each token to the rows of its slots."""

    piece_bytes: int

    builder = "nvfp4.cuda_kernels.moe.routing:build_gather"
    arguments = GatherArguments

    @property
    def name(self) -> str:
        return f"nvfp4_gather_{self.piece_bytes}"


class CombineArguments(NamedTuple):
    results: Pointer
    weights: Pointer
    out: Pointer
    rows: Pointer  # each slot's row
    end: Pointer  # the address of the last expert's end row
    tokens: U32
    top_k: U32
    pieces: U32  # the pieces in a row
    discards: U32  # whether the rows of results are whole lines of L2


@dataclass(frozen=True)
class Combine(KernelSpec):
    """The kernel that adds up each token's rows of results, times their routing weights."""

    dtype: str
    weights_dtype: str
    piece_values: int  # the values in a piece: 1, or as many as fill 16 bytes

    builder = "nvfp4.cuda_kernels.moe.routing:build_combine"
    arguments = CombineArguments

    @property
    def name(self) -> str:
        return f"nvfp4_combine_{self.piece_values}_{self.dtype}_{self.weights_dtype}"
