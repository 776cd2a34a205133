"""Divides feed-forward blocks among the processes of `torch.distributed`."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4.reference.tensor import check_choice

WHOLE = slice(None)


class Share(NamedTuple):
    """One process's part of a block: some of its experts, or some of its hidden values."""

    experts: slice = WHOLE
    hidden: slice = WHOLE

    @property
    def has_down_bias(self) -> bool:
        """Whether this part adds down's bias, which must be in the sum only once."""
        return not self.hidden.start

    def route(self, routing: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Renumbers the chosen experts as this part has them. The others get -1, which `moe` skips."""
        if self.experts == WHOLE:
            return routing
        ids, weights = routing
        mine = (ids >= self.experts.start) & (ids < self.experts.stop)
        return torch.where(mine, ids - self.experts.start, -1), weights


class Ranks(NamedTuple):
    """This process's place in the default process group, and how blocks are divided."""

    kind: str
    rank: int
    world: int

    def _span(self, size: int, unit: int, what: str) -> slice:
        pieces = size // unit
        if pieces < self.world:
            raise ValueError(
                f"{size} {what} cannot be divided among {self.world} processes; use {pieces} at most"
            )
        start, stop = (unit * (pieces * rank // self.world) for rank in (self.rank, self.rank + 1))
        return slice(start, stop)

    def share(self, down_shape: tuple[int, ...], unit: int) -> Share:
        """Returns this process's part of a block whose hidden values come in multiples of `unit`."""
        if self.kind == "expert" and len(down_shape) == 3:
            return Share(experts=self._span(down_shape[0], 1, "experts"))
        return Share(hidden=self._span(down_shape[-1], unit, "hidden values"))


def join_group(parallel: str) -> Ranks:
    """Joins the default process group, unless the caller has done so."""
    check_choice("parallel", parallel, ("tensor", "expert"))
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise RuntimeError(
                f"parallel={parallel!r} needs several processes; start the program with torchrun"
            )
        dist.init_process_group()
    return Ranks(parallel, dist.get_rank(), dist.get_world_size())
