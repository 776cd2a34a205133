"""The child process that runs Numba. It answers each pickled spec and target with PTX, or with an error."""

import gc
import importlib
import os
import pickle
import sys
import traceback
import warnings

from nvfp4.cuda_kernels.runtime import toolchain
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import BuildError


def generate_ptx(spec: KernelSpec, target: str) -> str:
    try:
        from nvfp4.cuda_kernels.runtime.numba_glue import compile_ptx
    except ImportError as error:
        raise BuildError(f"compiling needs numba-cuda ({error}); {toolchain.INSTALL_HINT}") from error
    module, function = spec.builder.split(":")
    build = getattr(importlib.import_module(module), function)
    return compile_ptx(build(spec, target), spec, toolchain.capability(target))


def _answer(spec: KernelSpec, target: str) -> str | BuildError:
    try:
        return generate_ptx(spec, target)
    except BuildError as error:
        return error
    except Exception:  # Numba's own errors do not all survive pickling.
        return BuildError(f"{spec.name} did not compile for {target}:\n{traceback.format_exc()}")


def main() -> None:
    gc.disable()  # Its scans of Numba's millions of objects would be a quarter of a build, and free little.
    warnings.simplefilter("ignore", DeprecationWarning)  # Numba's are nothing that a caller can act on.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the answers.
    try:
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()
    except (EOFError, BrokenPipeError):
        os._exit(0)  # The parent has gone, and an orderly exit would spend a second on Numba's objects.


if __name__ == "__main__":
    main()
