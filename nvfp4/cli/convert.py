"""Quantize a float or FP8 model to an NVFP4 checkpoint."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nvfp4._checkpoints.convert import Conversion
from nvfp4._checkpoints.sources import locate


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into SystemExit, since ending at once would leave the partial folder."""
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # Only the main thread may set a handler, and nohup's choice to ignore SIGHUP must stand.
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) != signal.SIG_IGN
            ):
                previous = signal.signal(number, lambda number, frame: sys.exit(128 + number))
                restore.callback(signal.signal, number, previous)
        yield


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
    for warning in job.warnings:
        print(f"nvfp4: {warning}", file=sys.stderr)
    bar = tqdm(total=job.read_bytes, unit="B", unit_scale=True, mininterval=0.5, disable=quiet)
    with _exit_on_signals(), bar:
        job.run(bar.update)
    count = sum(map(len, job.selection.groups))
    print(
        f"{destination}: {count} layers in NVFP4 ({convention}), {len(job.selection.kept)} left as floats; "
        f"{job.read_bytes / 1e6:,.1f} MB became {job.written_bytes / 1e6:,.1f} MB"
    )
    return 0
