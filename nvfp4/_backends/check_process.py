"""Runs the cases in child processes, each case within a time limit."""

import json
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from nvfp4.cuda_kernels.runtime.device import Device
from nvfp4.cuda_kernels.runtime.worker import start_child

CASE_SECONDS = 120.0  # A case compiles up to three kernels, perhaps on a busy machine.
MARK = "nvfp4-case "  # This starts the child's messages, among whatever libraries print.
COMMAND = (sys.executable, "-P", "-m", "nvfp4._selfcheck.child")


class Outcome(NamedTuple):
    case: str
    failure: str | None
    conclusive: bool = True  # It is False if the case could not be tried, as for want of memory.
    stopped: bool = False  # A case that timed out or was killed may only have met a busy machine.


@contextmanager
def _child(request: dict[str, Any], errors: IO[bytes]) -> Iterator[queue.Queue[Any]]:
    """Passes on the child's messages, and then its exit status as an int."""
    messages = queue.Queue[Any]()
    options = {"stdin": subprocess.DEVNULL, "stderr": errors, "errors": "replace"}
    process = start_child([*COMMAND, json.dumps(request)], **options)

    def listen() -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for line in lines:
                if MARK in line:
                    messages.put(json.loads(line.partition(MARK)[2]))
        messages.put(process.wait())

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield messages
    finally:
        process.kill()  # The listener reaps it, since waiting here could hang with the driver.


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(0)
    return "".join(f": {line}" for line in errors.read().decode(errors="replace").strip().splitlines()[-1:])


def _until_a_failure(request: dict[str, Any], on_total: Callable[[int], object]) -> Iterator[Outcome]:
    """Runs one child. It names each case before it starts, so one that hangs or crashes is known."""
    with tempfile.TemporaryFile() as errors, _child(request, errors) as messages:
        running: str | None = None
        while True:
            try:
                message = messages.get(timeout=CASE_SECONDS)
            except queue.Empty:
                failure = f"no answer in {CASE_SECONDS:g} s"
                yield Outcome(running or "start-up", failure, running is not None, stopped=True)
                return
            if isinstance(message, int):
                failure = f"the process ended with status {message}{_last_words(errors)}"
                yield Outcome(running or "start-up", failure, running is not None, message == -signal.SIGKILL)
                return
            if message is None:
                return
            if isinstance(message, dict):
                on_total(message["total"])
                continue
            if isinstance(message, str):
                running = message
                continue
            outcome, running = Outcome(*message), None
            yield outcome
            if outcome.failure:
                return


def run_cases(
    backend: str, device: Device, format: str, full: bool, on_total: Callable[[int], object] = lambda _: None
) -> Iterator[Outcome]:
    """Yields each outcome. After a failure a new child goes on, as a fault spoils all later launches.

    `on_total` is told how many cases there are, once the child has started.
    """
    request: dict[str, Any] = {
        "backend": backend,
        "index": device.index,
        "target": device.target,
        "format": format,
        "full": full,
    }
    done, last = 0, None
    while done == 0 or (last is not None and last.failure and last.conclusive):
        last = None
        try:
            for last in _until_a_failure(request | {"first": done}, on_total):
                done += 1
                yield last
        except OSError as error:
            yield Outcome("start-up", f"no child process could start: {error}", conclusive=False)
            return
