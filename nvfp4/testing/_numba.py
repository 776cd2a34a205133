"""Takes over numba-cuda's launches, and compiles their kernels to PTX with no GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.errors import normalize_kernel_dimensions
from numba.cuda.np.numpy_support import as_dtype

from nvfp4.cuda_kernels.runtime.numba_glue import without_gpu
from nvfp4.cuda_kernels.runtime.toolchain import capability
from nvfp4.reference.arrays import ceil_div
from nvfp4.testing._card import Card

_FORALL_THREADS = 128


@lru_cache(maxsize=64)
def _ptx(kernel: Any, kinds: tuple[Any, ...], target: str) -> str:
    options = kernel.targetoptions
    if options.get("debug") or options.get("link"):
        raise ValueError(f"{kernel.__name__} is compiled with debug or link, which cannot be emulated")
    ptx, _ = cuda.compile(
        kernel.py_func,
        kinds,
        device=False,
        abi="numba",
        cc=capability(target),
        lineinfo=True,
        **{name: options.get(name) for name in ("fastmath", "opt", "launch_bounds")},
    )
    return ptx


def _parameters(kind: Any, value: Any, name: str) -> list[Any]:
    """Returns the parameters that an argument becomes in Numba's calling convention."""
    if isinstance(kind, types.Array) and isinstance(value, np.ndarray):
        return [None, None, value.size, value.itemsize, value, *value.shape, *value.strides]
    if isinstance(kind, types.BaseTuple):
        return [part for pair in zip(kind, value, strict=True) for part in _parameters(*pair, name)]
    if isinstance(kind, types.Complex):
        number = as_dtype(kind).type(value)
        return [number.real, number.imag]
    if isinstance(kind, types.Number | types.Boolean):
        return [as_dtype(kind).type(value)]
    raise TypeError(f"{name} is a {type(value).__name__}; pass NumPy arrays, numbers and tuples of them")


def _kinds(kernel: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the types that a kernel is compiled for: those that it declares, or else its arguments'."""
    if len(args) != (count := kernel.py_func.__code__.co_argcount):
        raise TypeError(f"{kernel.__name__} takes {count} arguments, but got {len(args)}")
    given = tuple(map(kernel.typeof_pyval, args))
    declared = vars(kernel).get("declared_types") or ([] if kernel._can_compile else kernel.signatures)
    if not declared:
        return given
    chosen = kernel.typingctx.resolve_overload(kernel, [types.void(*kinds) for kinds in declared], given, {})
    if chosen is None:
        raise TypeError(f"{kernel.__name__} takes {' or '.join(map(str, declared))}, but got {given}")
    return chosen.args


@contextmanager
def redirected(card: Card) -> Iterator[None]:
    def run(kernel: Any, grid: Any, block: Any, shared_bytes: int, *args: Any) -> None:
        kinds = _kinds(kernel, args)
        arguments = [p for i, kind in enumerate(kinds) for p in _parameters(kind, args[i], f"argument {i}")]
        card.launch(
            _ptx(kernel, kinds, card.target), arguments, grid=grid, block=block, shared_bytes=shared_bytes
        )

    def configure(
        kernel: Any, grid: Any, block: Any, stream: Any = 0, sharedmem: int = 0
    ) -> Callable[..., None]:
        return partial(run, kernel, *normalize_kernel_dimensions(grid, block), sharedmem)

    def forall(
        kernel: Any, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0
    ) -> Callable[..., None]:
        threads = tpb or _FORALL_THREADS
        return (
            partial(run, kernel, ceil_div(ntasks, threads), threads, sharedmem) if ntasks else lambda *_: None
        )

    def declare(kernel: Any, kinds: tuple[Any, ...]) -> None:
        """Notes a signature given to `cuda.jit`, which would otherwise be loaded on a GPU at once."""
        vars(kernel).setdefault("declared_types", []).append(kinds)

    replacements: dict[str, Any] = {"configure": configure, "forall": forall, "compile": declare}
    with (
        without_gpu(capability(card.target)),
        patch.multiple(CUDADispatcher, **replacements, disable_compile=lambda kernel, disable=True: None),
        patch.object(cuda, "synchronize", lambda: None),
    ):
        yield
