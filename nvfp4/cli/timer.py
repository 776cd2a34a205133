"""Defines the interface that the CPU and GPU timers of `nvfp4 bench` share."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from nvfp4._api.verify import Verification


class Tuned(NamedTuple):
    """The planner's schedule and the fastest one in words, the latter's microseconds, and its check."""

    planned: str
    best: str
    microseconds: float
    report: Verification


class Timing(NamedTuple):
    """The microseconds that one fused call and its peer took, and the result of the call that was timed."""

    ours: float
    peer: float | None
    result: np.ndarray
    tuned: Tuned | None = None


class Timer(Protocol):
    """Times the fused call on x, and a dense peer on `peer_x` if it has one."""

    method: str  # how the times are taken, in words for the report

    def __call__(self, x: Any, out_dtype: str, peer_x: np.ndarray | None = None) -> Timing: ...
