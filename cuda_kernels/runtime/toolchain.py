"""Assembles PTX into machine code with ptxas, for any target and with no GPU.

nvJitLink would compile PTX as relocatable code, which ignores `setmaxnreg` and serialises `wgmma`.
"""

import re
import shutil
import subprocess
import tempfile
import warnings
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

INSTALL_HINT = (
    "install the `cuda` extra: pip install '.[cuda]' in a checkout of nvfp4, "
    "or '.[cuda12]' if the driver is for CUDA 12"
)


class BuildError(RuntimeError):
    """A kernel could not be built, or would be built slow."""


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    registers: int


def capability(target: str) -> tuple[Any, ...]:
    """Returns a target's compute capability, such as (9, 0, "a") for "sm_90a"."""
    match = re.fullmatch(r"sm_(\d+)(\d)([af]?)", target)
    if not match:
        raise ValueError(f"target={target!r} is not a GPU architecture; write it like 'sm_90a'")
    return (int(match[1]), int(match[2]), *match[3])


@cache
def ptxas() -> str:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError as error:
        raise BuildError(f"the CUDA packages are missing; {INSTALL_HINT}") from error
    path = find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")
    if path is None:
        raise BuildError(f"ptxas was not found; {INSTALL_HINT}")
    return str(path)


def is_installed() -> bool:
    try:
        return bool(ptxas()) and util.find_spec("numba_cuda") is not None
    except BuildError:
        return False


def _ask_ptxas(option: str) -> str:
    return subprocess.run([ptxas(), option], capture_output=True, text=True, check=True).stdout


@cache
def targets() -> frozenset[str]:
    """Returns the targets that ptxas knows. Toolkit 12.9 lists them only in its help."""
    return frozenset(re.findall(r"'(sm_\d+[af]?)'", _ask_ptxas("--help")))


def check_target(target: str) -> None:
    capability(target)
    if target not in targets():
        raise BuildError(
            f"ptxas {versions()['ptxas']} does not know {target}; install a later toolkit with "
            "pip install --upgrade '.[cuda]', in a new environment if this one has the `cuda12` extra"
        )


@cache
def versions() -> dict[str, str]:
    """Returns the version of everything that shapes a cubin, without importing Numba."""
    found = {"ptxas": re.findall(r"V(\d[\d.]+)", _ask_ptxas("--version"))[0]}
    for package in ("numba-cuda", "numba", "llvmlite", "nvidia-nvvm"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue  # libNVVM may come from the toolkit that ptxas does.
    return found


def check_report(report: str) -> None:
    """Refuses what ptxas only remarks on in C75xx notes, such as serialised `wgmma`, and warns of spills.

    A spill costs little time and no bit, and another release of ptxas may make one where ours does not.
    """
    if re.search(r"\b[1-9]\d* bytes (stack frame|spill)", report):
        warnings.warn(f"a kernel spills to local memory, so it may be slower:\n{report}", RuntimeWarning, 2)
    if re.search(r"\bC75\d\d\b|Potential Performance Loss", report):
        raise BuildError(f"ptxas serialised wgmma or ignored setmaxnreg:\n{report}")


def assemble(ptx: str, target: str) -> Binary:
    with tempfile.TemporaryDirectory(prefix="nvfp4-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas(), "--verbose", f"--gpu-name={target}", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        report = done.stdout + done.stderr
        if done.returncode:
            raise BuildError(
                f"{ptxas()} failed for {target}. If it names a PTX version, take libNVVM and ptxas "
                f"from one CUDA toolkit.\n{report}"
            )
        check_report(report)
        registers = int(re.findall(r"Used (\d+) registers", report)[0])
        return Binary(ptx, Path(folder, "kernel.cubin").read_bytes(), registers)


def disassemble(cubin: bytes) -> str:
    """Returns a cubin's machine code as text. It needs nvdisasm, which the `dev` extra has."""
    from cuda.pathfinder import find_nvidia_binary_utility

    nvdisasm = find_nvidia_binary_utility("nvdisasm") or "nvdisasm"
    with tempfile.TemporaryDirectory(prefix="nvfp4-") as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([nvdisasm, "--print-code", path], text=True)


@cache
def has_dependent_launch(target: str) -> bool:
    return capability(target)[0] >= 9
