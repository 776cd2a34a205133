import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

from nvfp4 import _backends
from tests.support import LIBRARIES, Library, needs_toolchain

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@cache
def has_hopper():
    try:
        return _backends.backend_for(_backends.gpus()[0]) == "sm90"
    except _backends.NoGPUError:
        return False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The emulator takes NumPy arrays, and leaves big cases to the slow tier or to a GPU."""
    kept = []
    for item in items:
        values = [
            v
            for v in getattr(item, "callspec", SimpleNamespace(params={})).params.values()
            if isinstance(v, str)
        ]
        if "emulated" in values:
            if item.get_closest_marker("too_big_to_emulate") or set(values) & (set(LIBRARIES) - {"numpy"}):
                continue
            if item.get_closest_marker("slow_to_emulate"):
                item.add_marker(pytest.mark.slow)
        kept.append(item)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs a Hopper GPU")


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


_HOPPERS = [pytest.param("sm90", marks=pytest.mark.gpu), pytest.param("emulated", marks=needs_toolchain)]


def _backend_name(request, monkeypatch):
    """Under "emulated", a test that asks for sm90 gets the emulator, and otherwise runs unchanged."""
    if request.param != "emulated":
        return request.param
    select = _backends.select
    monkeypatch.setattr(
        _backends, "select", lambda name, device, index, emulate: select(name, device, index, name == "sm90")
    )
    return "sm90"


@pytest.fixture(params=["reference", *_HOPPERS])
def backend(request, monkeypatch):
    return _backend_name(request, monkeypatch)


@pytest.fixture(params=_HOPPERS)
def hopper(request, monkeypatch):
    return _backend_name(request, monkeypatch)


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
