"""Keeps the self-check's verdict for each backend, format, card, driver, toolchain and source."""

import hashlib
import json
import threading
from collections.abc import Iterable, Iterator

from nvfp4._backends.check_process import Outcome, run_cases
from nvfp4.cuda_kernels.runtime import cache, compiler, toolchain
from nvfp4.cuda_kernels.runtime.device import Device

_known: dict[tuple[str, ...], str | None] = {}
_checking = threading.Lock()


def _file_name(backend: str, device: Device, format: str = "nvfp4") -> str:
    card = device.name, device.target, device.sms, device.driver
    identity = repr((card, compiler.ALL_SOURCES, toolchain.versions()))
    return f"selfcheck-{backend}-{format}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"


def remember(backend: str, device: Device, outcomes: Iterable[Outcome], format: str) -> str | None:
    """Stores and returns the first failure. One that may not be the kernels' lasts only this process."""
    failed = next((outcome for outcome in outcomes if outcome.failure), None)
    failure = None if failed is None else f"{failed.case}: {failed.failure}"
    _known[backend, format, device.name, device.target] = failure
    if failed is None or (failed.conclusive and not failed.stopped):
        verdict = {"passed": failed is None, "failure": failure}
        cache.write(
            _file_name(backend, device, format),
            json.dumps(verdict).encode(),
            "each process repeats the self-check",
        )
    return failure


def _short_check(backend: str, device: Device, format: str) -> Iterator[Outcome]:
    """Runs the short check behind a progress bar, since the caller's first `pack` waits for it."""
    from tqdm import tqdm

    title = f"nvfp4 checks its {backend} kernels for {format} weights on the {device.name}"
    with tqdm(desc=title, unit="case", mininterval=0, miniters=1) as bar:
        for outcome in run_cases(backend, device, format, full=False, on_total=bar.reset):
            bar.update()
            yield outcome


def first_failure(backend: str, device: Device, format: str = "nvfp4") -> str | None:
    """Returns the short check's first failure for this weight format. It runs if there is no verdict yet."""
    key = backend, format, device.name, device.target
    with _checking:
        if key not in _known:
            name = _file_name(backend, device, format)
            try:
                verdict = json.loads((cache.directory() / name).read_bytes())
                _known[key] = None if verdict["passed"] is True else str(verdict["failure"])
            except (OSError, RuntimeError, ValueError, TypeError, KeyError):  # It is absent or damaged.
                remember(backend, device, _short_check(backend, device, format), format)
        return _known[key]
