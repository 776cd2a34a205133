"""From a spec to a cubin, through the cache."""

import gc
import hashlib
import importlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nvfp4 import cuda_kernels, reference
from nvfp4.cuda_kernels.runtime import cache, toolchain
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import Binary, BuildError

_compiling = threading.Lock()  # a build patches Numba, and threads that want one kernel should share it


def source_digest(folders: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            if path.relative_to(folder).parts[0] != "emulator":  # it only reads PTX
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# The kernels take constants from the oracle, so its source counts too. Read at import, with the code.
SOURCES = source_digest(Path(package.__path__[0]) for package in (cuda_kernels, reference))


def cache_key(spec: KernelSpec, target: str) -> str:
    identity = repr((spec, target, SOURCES, toolchain.versions()))
    return f"{spec.name}-{target}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes millions of long-lived objects, and scanning them is a quarter of a build."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def generate_ptx(spec: KernelSpec, target: str) -> str:
    # Numba's own deprecation warnings are nothing that a caller can act on.
    with _collector_paused(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            from nvfp4.cuda_kernels.runtime.numba_glue import compile_ptx
        except ImportError as error:
            raise BuildError(f"compiling needs numba-cuda ({error}); {toolchain.INSTALL_HINT}") from error
        module, function = spec.builder.split(":")
        build = getattr(importlib.import_module(module), function)
        return compile_ptx(build(spec, target), spec, toolchain.capability(target))


def compile_kernel(spec: KernelSpec, target: str) -> Binary:
    key = cache_key(spec, target)
    with _compiling:
        binary = cache.load(key)
        if binary is None:
            binary = toolchain.assemble(generate_ptx(spec, target), target)
            cache.store(key, binary)
    return binary
