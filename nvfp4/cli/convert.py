"""Quantize a float model to an NVFP4 checkpoint."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nvfp4._checkpoints.convert import Conversion
from nvfp4._checkpoints.sources import locate


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into SystemExit, since ending at once would leave the partial folder behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def run(
    source: str,
    destination: Path,
    convention: str,
    include: list[str],
    exclude: list[str],
    overwrite: bool,
    quiet: bool,
) -> int:
    from tqdm import tqdm

    job = Conversion(locate(source), destination, convention, include, exclude, overwrite)
    for name in job.selection.ragged:
        print(f"nvfp4: {name} stays as floats, since its K is not a multiple of 16", file=sys.stderr)
    bar = tqdm(total=job.read_bytes, unit="B", unit_scale=True, mininterval=0.5, disable=quiet)
    with _exit_on_sigterm(), bar:
        job.run(bar.update)
    count = sum(map(len, job.selection.groups))
    print(
        f"{destination}: {count} layers in NVFP4 ({convention}), {len(job.selection.kept)} left as floats; "
        f"{job.read_bytes / 1e6:,.1f} MB became {job.written_bytes / 1e6:,.1f} MB"
    )
    return 0
