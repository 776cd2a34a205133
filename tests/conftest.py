import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

from nvfp4._backends import select
from tests.support import EMULATED, LIBRARIES, Library

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@cache
def own_backend():
    """Of this machine's GPU; None if it has none that we can use."""
    try:
        return select.backend_for(select.gpus()[0])
    except select.NoGPUError:
        return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The emulator takes NumPy arrays, and leaves big cases to the slow tier or to a GPU."""
    kept = []
    for item in items:
        params = getattr(item, "callspec", SimpleNamespace(params={})).params
        if item.get_closest_marker("emulated"):
            libraries = {value for value in params.values() if isinstance(value, str)} & set(LIBRARIES)
            if item.get_closest_marker("too_big_to_emulate") or libraries - {"numpy"}:
                continue
            if item.get_closest_marker("slow_to_emulate"):
                item.add_marker(pytest.mark.slow)
        kept.append(item)
    items[:] = kept


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        needed = set(mark.args) - {select.PORTABLE}
        if own_backend() is None or (needed and own_backend() not in needed):
            pytest.skip(f"needs a GPU for {' or '.join(mark.args) or 'any backend'}")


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


@pytest.fixture(params=_libraries("numpy", "cupy"))
def quantizer(request):
    """One library for each implementation of the quantizer."""
    return Library(request.param)
