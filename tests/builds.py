"""Bounds the memory of a long run. Numba keeps all that it compiles, so only a process's end frees it."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

from nvfp4.cuda_kernels.runtime import compiler
from nvfp4.cuda_kernels.runtime.compiler import generate_ptx

BUILDS_PER_PROCESS = 40


def _in_the_child(spec, target):
    return generate_ptx(spec, target)


@contextmanager
def bounded_builds(limit=BUILDS_PER_PROCESS):
    """Lets this process compile `limit` kernels, and gives each further `limit` to a new child."""
    builds, child = itertools.count(), None

    def generate(spec, target):
        nonlocal child
        done = next(builds)
        if done < limit:
            return generate_ptx(spec, target)
        if done % limit == 0:
            children.close()
            child = children.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        return child.submit(_in_the_child, spec, target).result()

    with ExitStack() as children, mock.patch.object(compiler, "generate_ptx", generate):
        yield
