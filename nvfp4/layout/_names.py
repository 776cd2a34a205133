"""Parses layouts as the command line spells them: `name[.T][:argument,...,key=value,...]`."""

import inspect
from collections.abc import Callable
from typing import Any

from nvfp4.layout._checks import one_of
from nvfp4.layout._instructions import ldmatrix, mma, mma_scales, wgmma, wmma_gfx12
from nvfp4.layout._layout import Layout
from nvfp4.layout._memory import gate_up, microblocks, nibbles, scale_swizzle
from nvfp4.layout._shared import shared_memory
from nvfp4.layout._tensor_memory import tmem_accumulator, tmem_load, tmem_scales

_BUILDERS: tuple[Callable[..., Layout], ...] = (
    *(nibbles, microblocks, scale_swizzle, gate_up, shared_memory),
    *(mma, wgmma, wmma_gfx12, ldmatrix, mma_scales),
    *(tmem_accumulator, tmem_scales, tmem_load),
)
BUILDERS = {builder.__name__: builder for builder in _BUILDERS}


def usage(name: str) -> str:
    parameters = inspect.signature(BUILDERS[name]).parameters.values()
    return f"{name}:" + ",".join(f"{p.name}={'...' if p.default is None else p.default}" for p in parameters)


def _value(text: str) -> Any:
    if text.removeprefix("-").isdecimal():
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def parse(text: str) -> Layout:
    head, _, tail = text.partition(":")
    name = one_of(head.removesuffix(".T").replace("-", "_"), "layout", BUILDERS)
    parts = [part.strip().partition("=") for part in tail.split(",") if part.strip()]
    positional = [_value(key) for key, equals, _ in parts if not equals]
    named = {key.strip(): _value(value.strip()) for key, equals, value in parts if equals}
    try:
        inspect.signature(BUILDERS[name]).bind(*positional, **named)
    except TypeError as error:
        raise ValueError(f"layout {text!r}: {error}; write {usage(name)}") from None
    layout = BUILDERS[name](*positional, **named)
    return layout.T if head.endswith(".T") else layout
