"""From a spec to a cubin, through the cache."""

import hashlib
import importlib
from collections.abc import Iterable
from functools import cache as memoize
from pathlib import Path

from nvfp4 import cuda_kernels, reference
from nvfp4.cuda_kernels.runtime import cache, toolchain
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import Binary, BuildError


def source_digest(folders: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# The kernels take constants from the oracle, so its source counts too. Read at import, with the code.
_SOURCES = source_digest(Path(package.__path__[0]) for package in (cuda_kernels, reference))


def cache_key(spec: KernelSpec, target: str) -> str:
    identity = repr((spec, target, _SOURCES, toolchain.versions()))
    return f"{spec.name}-{target}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def generate_ptx(spec: KernelSpec, target: str) -> str:
    try:
        from nvfp4.cuda_kernels.runtime.numba_glue import compile_ptx
    except ImportError as error:
        raise BuildError(
            f"compiling a kernel needs numba-cuda ({error}); {toolchain.INSTALL_HINT}"
        ) from error
    module, function = spec.builder.split(":")
    build = getattr(importlib.import_module(module), function)
    return compile_ptx(build(spec, target), spec, toolchain.capability(target))


@memoize
def compile_kernel(spec: KernelSpec, target: str) -> Binary:
    key = cache_key(spec, target)
    binary = cache.load(key)
    if binary is None:
        binary = toolchain.assemble(generate_ptx(spec, target), target)
        cache.store(key, binary)
    return binary
