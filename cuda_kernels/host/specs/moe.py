"""The kernels around `moe`'s products."""

from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.runtime.signature import U32, KernelSpec, Pointer

MAX_ROUTED_EXPERTS = 8192  # whose counters fit in any card's shared memory


class SortArguments(NamedTuple):
    ids: Pointer
    rows: Pointer  # receives each slot's row
    offsets: Pointer
    slots: U32
    experts: U32


@dataclass(frozen=True)
class Sort(KernelSpec):
    id_bytes: int

    builder = "nvfp4.cuda_kernels.moe.routing:build_sort"
    arguments = SortArguments
    threads = 1024
    shared_bytes = 4 * (MAX_ROUTED_EXPERTS + 32)

    @property
    def name(self) -> str:
        return f"nvfp4_sort_int{8 * self.id_bytes}"


class GatherArguments(NamedTuple):
    x: Pointer
    out: Pointer
    rows: Pointer
    end: Pointer  # to the last expert's end row; 0 to fill the rows of skipped slots too
    tokens: U32
    top_k: U32
    pieces: U32  # in a row


@dataclass(frozen=True)
class Gather(KernelSpec):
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
    rows: Pointer
    end: Pointer
    tokens: U32
    top_k: U32
    pieces: U32


@dataclass(frozen=True)
class Combine(KernelSpec):
    dtype: str
    weights_dtype: str
    piece_values: int  # 1, or 16 bytes of them

    builder = "nvfp4.cuda_kernels.moe.routing:build_combine"
    arguments = CombineArguments

    @property
    def name(self) -> str:
        return f"nvfp4_combine_{self.piece_values}_{self.dtype}_{self.weights_dtype}"
