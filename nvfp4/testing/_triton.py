"""Stands in for Triton's CUDA driver, so that Triton compiles as it would for a card that is not there."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import driver
from triton.runtime.jit import TensorWrapper

from nvfp4.reference.emulator import EmulationError, TiledArray
from nvfp4.testing._card import Card

_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_SWIZZLES = (0, 32, 64, 128)
_LAUNCHER_ARGUMENTS = 6  # A stream, a function, two kinds of metadata and two hooks follow the grid.


def _run_once(call: Callable[[], None], quantiles: list[float]) -> list[float]:
    """Stands in for the autotuner's timer. Every configuration is checked, and the first one wins."""
    call()
    return [0.0] * len(quantiles)


def _driver(card: Card) -> Any:
    properties = {"max_shared_mem": card.shared_bytes, "multiprocessor_count": card.sms, "warpSize": 32}
    return SimpleNamespace(
        get_current_device=lambda: f"emulated {card.target}",  # Triton keeps its kernels by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.number, 32),
        get_device_capability=lambda device=None: divmod(card.number, 10),
        get_active_torch_device=lambda: torch.device("cpu"),
        launcher_cls=lambda source, metadata: None,
        utils=SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=lambda *binary: (None, None, 0, 0, 1024),
        ),
    )


def _tensor(value: Any) -> Any:
    return value.base if isinstance(value, TensorWrapper) else value


def _descriptor(descriptor: Any, layout: dict[str, Any] | None) -> list[Any]:
    """Returns the parameters that a tensor descriptor becomes. Its `layout` is None on a card with no TMA."""
    base, shape, strides = _tensor(descriptor.base), descriptor.shape, descriptor.strides
    options = [descriptor.padding == "nan"]
    if hasattr(descriptor, "round_f32_to_tf32"):
        options.append(descriptor.round_f32_to_tf32)
    if layout is None:
        return [base, *shape, *strides, *options, *shape, *strides]
    if any(options) or layout.get("is_im2col"):
        raise EmulationError(
            "only tiled tensor descriptors that pad with zeros and do not round are modelled"
        )
    array, swizzle = base.as_strided(shape, strides), _SWIZZLES[layout["swizzle"]]
    return [TiledArray(array, tuple(layout["block_size"]), swizzle, layout["fp4_padded"]), *shape, *strides]


def _parameters(kind: Any, value: Any, layouts: Iterator[dict[str, Any]]) -> list[Any]:
    if isinstance(kind, tuple):
        return [part for pair in zip(kind, value, strict=True) for part in _parameters(*pair, layouts)]
    if kind == "constexpr":
        return []
    if kind.startswith("tensordesc"):
        return _descriptor(value, next(layouts, None))
    return [np.array(value, _FLOATS[kind])[()] if kind in _FLOATS else _tensor(value)]


def _launch(card: Card, kernel: Any, x: int, y: int, z: int, *rest: Any) -> None:
    metadata = kernel.metadata
    grid = (x * metadata.num_ctas, y, z)
    if not math.prod(grid):
        return
    kinds, layouts = tuple(kernel.src.signature.values()), iter(metadata.tensordesc_meta or ())
    arguments = _parameters(kinds, rest[_LAUNCHER_ARGUMENTS:], layouts)
    for size in (metadata.global_scratch_size, metadata.profile_scratch_size):
        arguments.append(np.zeros(size * math.prod(grid), np.uint8) if size else None)
    block, cluster = 32 * metadata.num_warps, metadata.num_ctas
    card.launch(
        kernel.asm["ptx"], arguments, grid=grid, block=block, cluster=cluster, shared_bytes=metadata.shared
    )


@contextmanager
def redirected(card: Card) -> Iterator[None]:
    def launcher(kernel: Any) -> Callable[..., None]:
        kernel._init_handles()  # This raises Triton's own error for a kernel that is too big for the card.
        return partial(_launch, card, kernel)

    choices: dict[Any, dict[Any, Any]] = {}
    tune, source_hash = Autotuner.run, ASTSource.hash

    def hash_with_file(source: Any) -> str:
        """Triton's cache ignores a kernel's file, so its PTX could name an old one, such as a past cell."""
        return sha256(f"{source_hash(source)} {source.fn.fn.__code__.co_filename!a}".encode()).hexdigest()

    def tune_apart(tuner: Any, *args: Any, **options: Any) -> Any:
        """Keeps the choices made here from outlasting the emulation, in memory or on disk."""
        with patch.dict(
            vars(tuner), cache=choices.setdefault(tuner, {}), cache_results=False, do_bench=_run_once
        ):
            return tune(tuner, *args, **options)

    with (
        patch.object(driver, "_active", _driver(card)),
        patch.object(CompiledKernel, "run", property(launcher)),
        patch.object(ASTSource, "hash", hash_with_file),
        patch.object(Autotuner, "run", tune_apart),
    ):
        yield
