import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from nvfp4 import _backends
from tests.support import LIBRARIES, Library

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@cache
def has_hopper():
    try:
        return _backends.backend_for(_backends.gpus()[0]) == "sm90"
    except _backends.NoGPUError:
        return False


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


@pytest.fixture(params=["reference", pytest.param("sm90", marks=pytest.mark.gpu)])
def backend(request):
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
