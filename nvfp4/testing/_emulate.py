"""`emulate`, inside which the launches of Triton and numba-cuda run on an emulated card."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from nvfp4.testing._card import Card


@contextmanager
def emulate(card: str, *, strict: bool = False, seed: int = 0) -> Iterator[None]:
    """Compiles the kernels that are launched inside it for `card`, and runs their PTX on the CPU.

    Triton kernels take torch tensors on the CPU, and numba-cuda kernels take NumPy arrays. No GPU is used.
    While it lasts, it applies to every thread of the process.

    Args:
        card: "sm_80", "sm_90", "sm_100" or "sm_120", or another of their families, such as "sm_89".
        strict: whether the breaches of the ISA that cards tolerate are errors, and not warnings.
        seed: the random seed for the order of CTAs and warps, and for completion times.

    Raises:
        EmulationError: at a launch, if the kernel has a race, a bad address or a deadlock, or uses something
            that is not modelled.
    """
    emulated = Card.named(card, strict, operator.index(seed))
    has_triton, has_numba = find_spec("triton"), find_spec("numba_cuda")
    if not has_triton and not has_numba:
        raise ImportError("emulate needs a compiler; install triton, or the `cuda` extra for numba-cuda")
    with ExitStack() as patches:
        if has_triton:
            from nvfp4.testing import _triton

            patches.enter_context(_triton.redirected(emulated))
        if has_numba:
            from nvfp4.testing import _numba

            patches.enter_context(_numba.redirected(emulated))
        yield
