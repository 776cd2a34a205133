import ctypes
import os
import platform
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

from nvfp4._backends import select
from nvfp4.cuda_kernels.runtime import compiler
from nvfp4.reference.parallel import usable_cores
from tests.support import EMULATED, LIBRARIES, Library

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


LEFT_OUT = pytest.StashKey[dict]()  # This holds how many GPU tests cannot run here, for each reason.


@cache
def why_it_cannot_run(*backends):
    """Says why this machine cannot run a test that needs any of these backends, or returns None."""
    try:
        gpu = select.gpus()[0]
    except select.NoGPUError as error:
        return str(error)
    own, needed = select.backend_for(gpu), set(backends) - {select.PORTABLE}
    if own is None:
        return f"nvfp4 has no kernel for the {gpu.name}"
    return f"they are for other cards than the {gpu.name}" if needed and own not in needed else None


def pytest_configure(config):
    """Under xdist every core is busy already, and each compiler process takes seconds to start."""
    if hasattr(config, "workerinput"):
        compiler.usable_cores = lambda: min(usable_cores(), 4)


def _fit_to_the_emulator(items):
    """The emulator takes NumPy arrays, and leaves big cases to the slow tier or to a GPU."""
    for item in items:
        params = getattr(item, "callspec", SimpleNamespace(params={})).params
        if item.get_closest_marker("emulated"):
            libraries = {value for value in params.values() if isinstance(value, str)} & set(LIBRARIES)
            if item.get_closest_marker("too_big_to_emulate") or libraries - {"numpy"}:
                continue
            if item.get_closest_marker("slow_to_emulate"):
                item.add_marker(pytest.mark.slow)
        yield item


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    items[:] = _fit_to_the_emulator(items)
    yield  # -m and -k choose here, so only GPU tests that were asked for are counted.
    reasons = {
        item: reason
        for item in items
        for mark in item.iter_markers("gpu")
        if (reason := why_it_cannot_run(*mark.args))
    }
    items[:] = [item for item in items if item not in reasons]
    items.sort(key=lambda item: not item.get_closest_marker("starts_first"))
    config.hook.pytest_deselected(items=list(reasons))
    config.stash[LEFT_OUT] = dict(Counter(reasons.values()))
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = config.stash[LEFT_OUT]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, and each leaves out the same tests."""
    if left_out := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[LEFT_OUT] = left_out


def pytest_terminal_summary(terminalreporter, config):
    for reason, count in config.stash.get(LEFT_OUT, {}).items():
        terminalreporter.write_line(f"{count} GPU tests were left out: {reason}", yellow=True)


@pytest.fixture(scope="module", autouse=True)
def _return_freed_memory():
    """glibc keeps the gigabytes that the emulator has freed, and later modules would add to them."""
    yield
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def golden():
    if not os.environ.get("NVFP4_GOLDEN_DIR"):
        pytest.skip("NVFP4_GOLDEN_DIR is not set, so other libraries' outputs are not available")
    folder = Path(os.environ["NVFP4_GOLDEN_DIR"])
    assert folder.is_dir(), f"NVFP4_GOLDEN_DIR={folder} is not a folder"
    return folder


_ON_GPUS = [pytest.param(name, marks=pytest.mark.gpu(name)) for name in select.GPU_BACKENDS]
_EMULATED = [pytest.param(f"emulated-{name}", marks=EMULATED) for name in select.GPU_BACKENDS]


def _backend_name(request, monkeypatch):
    """An emulated test gets the emulator when it asks for its backend, and otherwise runs unchanged."""
    name, real = request.param.removeprefix("emulated-"), select.select
    if name != request.param:
        monkeypatch.setattr(
            select,
            "select",
            lambda asked, device, index, _, format: real(asked, device, index, asked == name, format),
        )
    return name


@pytest.fixture(params=["reference", *_ON_GPUS, *_EMULATED])
def backend(request, monkeypatch):
    return _backend_name(request, monkeypatch)


@pytest.fixture(params=[*_ON_GPUS, *_EMULATED])
def kernel_backend(request, monkeypatch):
    return _backend_name(request, monkeypatch)


@pytest.fixture(params=_ON_GPUS)
def gpu_backend(request):
    return request.param


def _libraries(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] if LIBRARIES[name] else []) for name in names]


@pytest.fixture(params=_libraries(*LIBRARIES))
def library(request):
    return Library(request.param)


@pytest.fixture(params=_libraries("cupy", "torch-cuda"))
def gpu_library(request):
    return Library(request.param)


@pytest.fixture
def simulated(monkeypatch):
    """An H100 and CuPy, both simulated. Returns the driver."""
    pytest.importorskip("numba_cuda")
    from tests.simulation import install

    yield from install(monkeypatch)


@pytest.fixture
def idle(simulated, tmp_path, monkeypatch):
    """A card that builds and runs nothing. It lists the kernels that were built `ahead`, and those `late`."""
    from nvfp4.cuda_kernels.runtime import gpu

    card, binary = SimpleNamespace(ahead=[], late=[], driver=simulated), SimpleNamespace(ptx="", cubin=b"")

    def build_together(specs, target, on_built):
        for spec in specs:
            card.ahead.append(spec)
            on_built(spec, binary)

    simulated.clock = lambda spec, grid: 1000.0
    monkeypatch.setenv("NVFP4_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_together", build_together)
    monkeypatch.setattr(compiler, "cached", lambda spec, target: binary if spec in card.ahead else None)
    monkeypatch.setattr(gpu, "compile_kernel", lambda spec, target: card.late.append(spec) or binary)
    monkeypatch.setattr(gpu.get_gpu(0), "l2_bytes", 1 << 18)
    return card


SIMULATED = pytest.param("simulated", marks=pytest.mark.lengthy)


@pytest.fixture(params=[SIMULATED, *_libraries("cupy", "torch-cuda")])
def stream_library(request):
    """A library with streams and graphs."""
    if request.param != "simulated":
        return Library(request.param)
    request.getfixturevalue("simulated")
    return Library("cupy")


@pytest.fixture(params=_libraries("numpy", "cupy"))
def quantizer(request):
    """One library for each implementation of the quantizer."""
    return Library(request.param)
