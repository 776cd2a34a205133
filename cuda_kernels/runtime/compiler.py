"""Turns a spec into a cubin, through the cache."""

import atexit
import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path

from nvfp4 import cuda_kernels, reference
from nvfp4.cuda_kernels.runtime import cache, toolchain
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import Binary
from nvfp4.cuda_kernels.runtime.worker import Worker
from nvfp4.reference.parallel import usable_cores

# No kernel imports these, so a change to them leaves the compiled kernels as they are.
HOST_ONLY = (
    "cuda_kernels/host/families.py",
    "cuda_kernels/host/launch/",
    "cuda_kernels/host/operands.py",
    "cuda_kernels/host/planner/",
    "cuda_kernels/runtime/cache.py",
    "cuda_kernels/runtime/compatibility.py",
    "cuda_kernels/runtime/device.py",
    "cuda_kernels/runtime/driver.py",
    "cuda_kernels/runtime/emulated.py",
    "cuda_kernels/runtime/gpu.py",
    "cuda_kernels/runtime/kernel.py",
    "cuda_kernels/runtime/lifetimes.py",
    "cuda_kernels/runtime/recording.py",
    "cuda_kernels/runtime/tensor_maps.py",
    "cuda_kernels/runtime/timing.py",
    "cuda_kernels/runtime/worker.py",
)
_EMULATOR = "reference/emulator/"  # It only reads PTX.


def source_digest(folders: Iterable[Path], left_out: tuple[str, ...] = ()) -> str:
    """Hashes the Python files in these folders, but for the emulator and the paths that begin so."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            if not path.relative_to(folder.parent).as_posix().startswith((_EMULATOR, *left_out)):
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# The kernels take constants from the oracle, so its source counts too. Both digests are read at import, so
# that they describe the code that is running.
_FOLDERS = [Path(package.__path__[0]) for package in (cuda_kernels, reference)]
KERNEL_SOURCES = source_digest(_FOLDERS, HOST_ONLY)
ALL_SOURCES = source_digest(_FOLDERS)


def cache_key(spec: KernelSpec, target: str) -> str:
    identity = repr((spec, target, KERNEL_SOURCES, toolchain.versions()))
    return f"{spec.name}-{target}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


_compiling, _worker = threading.Lock(), Worker()  # Threads that want the same kernel share its build.


def _leave_the_parent_s_worker() -> None:
    global _compiling, _worker
    _compiling, _worker = threading.Lock(), Worker()


atexit.register(lambda: _worker.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_parent_s_worker)


def _build(spec: KernelSpec, target: str, worker: Worker) -> Binary:
    toolchain.check_target(target)
    binary = toolchain.assemble(worker.ptx(spec, target), target)
    cache.store(cache_key(spec, target), binary)
    return binary


def cached(spec: KernelSpec, target: str) -> Binary | None:
    return cache.load(cache_key(spec, target))


def compile_kernel(spec: KernelSpec, target: str) -> Binary:
    with _compiling:
        return cached(spec, target) or _build(spec, target, _worker)


def compile_together(
    specs: Iterable[KernelSpec], target: str, on_built: Callable[[KernelSpec, Binary], object]
) -> None:
    """Builds kernels on every core, beginning with the first while the others are still being found.

    Those of one tile form a batch, and share most of their functions if one process builds them all. So a
    process joins another's batch only when none is left to begin.
    """
    workers = [Worker() for _ in range(usable_cores())]
    idle, taking, stopped = list(workers), threading.Lock(), threading.Event()
    batches: dict[object, list[KernelSpec]] = {}

    def take(own: Iterable[list[KernelSpec]]) -> KernelSpec | None:
        with taking:
            longest = max(own, key=len, default=None)
            return longest.pop(0) if longest and not stopped.is_set() else None

    def work(own: Iterable[list[KernelSpec]]) -> None:
        worker = idle.pop()
        try:
            while spec := take(own):
                on_built(spec, _build(spec, target, worker))
        finally:
            idle.append(worker)

    try:
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                tasks: list[Future[None]] = []
                for spec in specs:
                    batch = batches.setdefault(getattr(spec, "tile", None), [])
                    batch.append(spec)
                    if len(tasks) < len(batches):
                        tasks.append(pool.submit(work, [batch]))
                tasks += [pool.submit(work, batches.values()) for _ in workers]
                for finished in as_completed(tasks):
                    finished.result()
            finally:
                stopped.set()
                for worker in workers:
                    worker.interrupt()
    finally:
        for worker in workers:
            worker.stop()
