"""Builds and emulates kernels with the `cuda12` extra, in the environment that has it."""

import os
import subprocess

import pytest

from nvfp4._backends.select import BACKENDS, GPU_BACKENDS, PORTABLE
from tests.support import ROOT

PYTHON = os.environ.get("NVFP4_CUDA12_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="NVFP4_CUDA12_PYTHON is not set")]

# The self-check's cases serve here, as they have every tile and compare with the oracle.
SCRIPT = """
import sys
from nvfp4._selfcheck.cases import cases
from nvfp4.cuda_kernels.runtime import compatibility, toolchain
from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu

backend, target, format, step = sys.argv[1:]
assert toolchain.versions()["ptxas"].startswith("12.9."), toolchain.versions()
device = EmulatedGpu(target)
device.target = compatibility.build_target(device.capability)
print(device.target)
for name, run in list(cases(backend, device, format, full=False))[:: int(step)]:
    print(run() or "ok", name)
"""


def check(backend, target, format, step):
    """Runs every `step`th case, which must pass, and returns the target that was built for."""
    command = [PYTHON, "-c", SCRIPT, backend, target, format, str(step)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built_for, *lines = done.stdout.splitlines()
    assert any(" tile " in line for line in lines)
    assert not [line for line in lines if not line.startswith("ok ")]
    return built_for


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_every_tile(backend):
    target = "sm_80" if backend == PORTABLE else BACKENDS[backend].targets[0]
    assert check(backend, target, "nvfp4", 1) == target


@pytest.mark.parametrize(
    ("backend", "target", "format"),
    [("sm80", "sm_89", "nf4"), ("sm100", "sm_103a", "mxfp4"), ("sm120", "sm_121a", "fp4")],
)
def test_the_other_targets_and_formats(backend, target, format):
    assert check(backend, target, format, 6) == target


def test_thor_is_newer_than_this_toolkit():
    assert check(PORTABLE, "sm_110a", "nf4", 1) == "sm_90"
