"""The child process: it prints how many cases there are, each one's name and outcome, and then None."""

import json
import sys
from typing import Any

from nvfp4._backends.check_process import MARK, Outcome
from nvfp4._selfcheck.cases import cases
from nvfp4.cuda_kernels.runtime.emulated import EmulatedGpu
from nvfp4.cuda_kernels.runtime.gpu import get_gpu


def _say(message: Any) -> None:
    print(MARK + json.dumps(message), flush=True)


def main(backend: str, index: int | None, target: str, format: str, full: bool, first: int) -> None:
    device = EmulatedGpu(target) if index is None else get_gpu(index)
    device.allocate(1)  # A card that cannot be opened at all is no fault of any case.
    listed = list(cases(backend, device, format, full))
    _say({"total": len(listed)})
    for name, run in listed[first:]:
        _say(name)
        try:
            _say(Outcome(name, run()))
        except Exception as error:
            conclusive = not isinstance(error, MemoryError | OSError)
            _say(Outcome(name, f"{type(error).__name__}: {error}", conclusive))
    _say(None)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
