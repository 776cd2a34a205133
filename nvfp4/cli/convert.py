"""Quantize a float or FP8 model to an NVFP4 checkpoint."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from nvfp4._checkpoints.calibration import fallback_warning
from nvfp4._checkpoints.convert import Conversion
from nvfp4._checkpoints.sources import locate
from nvfp4.cli.model_options import torch_commands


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
    method: str,
    calibrate: Path | None,
    context: int,
    device: str | None,
    overwrite: bool,
    quiet: bool,
) -> int:
    from tqdm import tqdm

    if method == "hessian" and calibrate is None:
        raise ValueError("--method hessian needs the layers' inputs; pass --calibrate TEXT, or use search")
    calibration = None
    if calibrate is not None:
        options = {"text": calibrate, "context": context, "device": device, "hessians": method == "hessian"}
        calibration = partial(torch_commands().calibrate_layers, source, **options)
    job = Conversion(
        locate(source), destination, convention, include, exclude, overwrite, method, calibration
    )
    for warning in job.warnings:
        print(f"nvfp4: {warning}", file=sys.stderr)
    bar = tqdm(total=job.read_bytes, unit="B", unit_scale=True, mininterval=0.5, disable=quiet)
    with _exit_on_signals(), bar:
        job.run(bar.update)
    if job.shortfalls:
        print(f"nvfp4: {fallback_warning(job.shortfalls, method)}", file=sys.stderr)
    count = sum(map(len, job.selection.groups))
    print(
        f"{destination}: {count} layers in NVFP4 ({convention}), {len(job.selection.kept)} left as floats; "
        f"{job.read_bytes / 1e6:,.1f} MB became {job.written_bytes / 1e6:,.1f} MB"
    )
    return 0
