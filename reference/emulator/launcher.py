"""The public entry point, which launches a kernel's PTX on host arrays and scalars."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nvfp4.reference.emulator.arguments import Arguments
from nvfp4.reference.emulator.breaches import Breaches
from nvfp4.reference.emulator.kernel import Kernel
from nvfp4.reference.emulator.machine import Shape

_MAX_SHARED_BYTES = 232448  # the most that any card gives one CTA


def _shape(value: Any, name: str) -> Shape:
    try:
        sides = [operator.index(side) for side in (value if np.iterable(value) else [value])]
    except TypeError:
        raise TypeError(f"{name}={value!r} must be an integer, or a tuple of up to three") from None
    if not 1 <= len(sides) <= 3 or min(sides) < 1:
        raise ValueError(f"{name}={value!r} must have one to three sides, each at least 1")
    x, y, z, *_ = *sides, 1, 1
    return x, y, z


@lru_cache(maxsize=8)
def _parsed(ptx: str, entry: str | None) -> Kernel:
    return Kernel(ptx, entry, approximate=True)


def launch(
    ptx: str,
    arguments: Sequence[Any],
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    cluster: int | Sequence[int] | None = None,
    shared_bytes: int = 0,
    entry: str | None = None,
    seed: int = 0,
    allow_scale_reuse: bool = False,
    strict: bool = True,
) -> None:
    """Runs a kernel on the CPU. It writes straight into the arrays that it is given.

    Args:
        ptx: the text of a module that ptxas accepts, such as `nvcc -ptx` writes.
        arguments: one value for each parameter. A contiguous NumPy array or a torch tensor on the CPU is a
            pointer, and None a null one. A Python number takes the parameter's type. A NumPy scalar or
            `bytes` is passed bit for bit. A `TiledArray` is a tensor map. A tuple is a struct, laid out as
            in C, whose fields are any of these but Python numbers.
        grid: the number of CTAs, as x or (x, y, z).
        block: the number of threads in a CTA, as x or (x, y, z).
        cluster: the number of CTAs in a cluster. The default is what the kernel declares, or else one.
        shared_bytes: the bytes of dynamic shared memory for each CTA.
        entry: the kernel's name in the PTX, if the module has several.
        seed: the random seed for the order of CTAs and warps, completion times, and places in tensor memory.
        allow_scale_reuse: assume that a `tcgen05.cp` waits for the same thread's earlier `tcgen05.mma`.
            Published kernels rely on that, but the ISA does not promise it.
        strict: whether every breach of the ISA is an error. If false, those that cards tolerate give one
            `EmulationWarning` for each kind, and tensor memory is allocated from its lowest column.

    Raises:
        EmulationError: the kernel did something illegal or unordered, or something that is not modelled.
            What it wrote until then stays in the arrays.
        TypeError, ValueError: the arguments do not fit the kernel. Nothing has run.
    """
    if not isinstance(ptx, str):
        raise TypeError(
            f"ptx is a {type(ptx).__name__}, but must be the module's text; read or decode it first"
        )
    if not isinstance(arguments, list | tuple):
        raise TypeError(
            f"arguments is a {type(arguments).__name__}, but must be a list with one for each parameter"
        )
    if not 0 <= operator.index(shared_bytes) <= _MAX_SHARED_BYTES:
        raise ValueError(f"shared_bytes={shared_bytes} must be from 0 to {_MAX_SHARED_BYTES}")
    kernel = _parsed(ptx, entry)
    encoder = Arguments()
    program = kernel.program
    if len(arguments) != len(program.parameters):
        raise TypeError(f"{program.name} takes {len(program.parameters)} arguments, but got {len(arguments)}")
    encoded = [
        encoder.encode(arguments[i], each, f"argument {i}") for i, each in enumerate(program.parameters)
    ]
    cluster = program.directives.get("reqnctapercluster", 1) if cluster is None else cluster
    breaches = Breaches(strict)
    kernel.launch(
        encoder.memory,
        encoded,
        _shape(grid, "grid"),
        _shape(block, "block"),
        cluster=_shape(cluster, "cluster"),
        shared_bytes=int(shared_bytes),
        seed=operator.index(seed),
        allow_scale_reuse=allow_scale_reuse,
        breaches=breaches,
    )
    breaches.warn(stacklevel=2)
