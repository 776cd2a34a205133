"""Has Numba run in a child process.

Numba cannot be interrupted safely, holds the GIL, and never frees what it compiles. A child can be killed at
Ctrl-C, can work beside others, and is replaced before it grows large.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import BuildError

BUILDS_PER_PROCESS = 40
COMMAND = (sys.executable, "-P", "-m", "nvfp4.cuda_kernels.runtime.generator")

_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # Importing NumPy would start a spinning thread for each core.


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
    """Starts an interpreter that imports what this one does, with a pipe for its output.

    multiprocessing would run the user's script again, unless that guards its top level.
    """
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | _ONE_THREAD | {"PYTHONPATH": path}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, **options)


class Worker:
    """One child, which starts when it is first needed and ends with this process. It serves one thread."""

    def __init__(self) -> None:
        self._process: Any = None
        self._builds = 0

    def ptx(self, spec: KernelSpec, target: str) -> str:
        if self._process is None or self._builds == BUILDS_PER_PROCESS or self._process.poll() is not None:
            self.stop()
            # In a session of its own, the child does not get the terminal's or Jupyter's Ctrl-C.
            self._process = start_child(COMMAND, stdin=subprocess.PIPE, start_new_session=True)
        process = self._process
        self._builds += 1
        try:
            pickle.dump((spec, target), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise BuildError(
                f"the process that compiled {spec.name} ended with status {process.wait()}; "
                "if that is -9, the machine may be short of memory"
            ) from None
        except BaseException:
            self.stop()  # Its answer would be taken for the next kernel's.
            raise
        if isinstance(answer, BuildError):
            raise answer
        return answer

    def interrupt(self) -> None:
        """Kills the child. Any thread may call this, and one that waits for PTX then gets an error."""
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        process, self._process, self._builds = self._process, None, 0
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
