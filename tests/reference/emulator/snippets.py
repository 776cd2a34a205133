"""Launches a few lines of hand-written PTX."""

import struct
import warnings

import numpy as np
import pytest

from nvfp4.reference.emulator import EmulationError, EmulationWarning
from nvfp4.reference.emulator.breaches import Breaches
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.kernel import Kernel
from nvfp4.reference.emulator.tensor_maps import TensorMap

_MODULE = """.version 9.0
.target TARGET
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry snippet(.param .u64 data, .param .align 64 .b8 map[128])
{
.reg .pred p, q, first; .reg .b8 b<4>; .reg .b16 h, g; .reg .b32 r<160>, tid, rank;\
.reg .b64 w<4>, base, mine, tensor;
ld.param.u64 base, [data]; mov.u32 tid, %tid.x; mov.u32 rank, %ctaid.x; mad.wide.u32 mine, tid, 4, base;
mov.b64 tensor, map; cvta.param.u64 tensor, tensor; setp.eq.u32 first, tid, 0;
BODY
ret;
}"""


def module(body, target):
    return _MODULE.replace("BODY", body).replace("TARGET", target)


def run(
    body,
    *,
    words=None,
    threads=32,
    cluster=1,
    target="sm_90a",
    shared_bytes=2048,
    approximate=False,
    strict=True,
    **options,
):
    """`base` points to `words`, by default 0 to 127, and `mine` to word tid. `tensor` maps the first 128 of
    them, 4 to a box. The words are returned."""
    memory = GlobalMemory()
    data = memory.upload(np.arange(128, dtype=np.uint32) if words is None else words)
    arguments = [struct.pack("<Q", data.pointer), bytes(TensorMap(data.pointer, 4, (128,), (), (4,)))]
    grid, kernel = (cluster, 1, 1), Kernel(module(body, target), approximate=approximate)
    options |= {"cluster": grid, "shared_bytes": shared_bytes, "breaches": Breaches(strict)}
    kernel.launch(memory, arguments, options.pop("grid", grid), threads, **options)
    options["breaches"].warn(stacklevel=1)
    return data.data.view(np.uint32)


def vector(first, count):
    return "{" + ", ".join(f"r{first + i}" for i in range(count)) + "}"


def run_on_registers(body, inputs, outputs, **options):
    """r0 and up start as the rows of `inputs`, a word for each lane. Returns those named in `outputs`."""
    inputs = np.ascontiguousarray(inputs).view(np.uint32).reshape(-1, 32)
    loads = "".join(f"ld.global.b32 r{i}, [mine+{128 * i}];" for i in range(len(inputs)))
    stores = "".join(f"st.global.b32 [mine+{128 * i}], r{register};" for i, register in enumerate(outputs))
    words = np.concatenate([inputs, np.zeros((len(outputs), 32), np.uint32)])
    return run(loads + body + stores, words=words, **options).reshape(-1, 32)[: len(outputs)]


def assert_fault(body, old, new, message, *, seeds=4, **options):
    """Replacing `old` by `new` is reported under every schedule, and the lenient level at least warns."""
    assert old in body
    for seed in range(seeds):
        with pytest.raises(EmulationError, match=message):
            run(body.replace(old, new), seed=seed, **options)
    with warnings.catch_warnings(), pytest.raises((EmulationError, EmulationWarning)):
        warnings.simplefilter("error", EmulationWarning)
        run(body.replace(old, new), strict=False, **options)
