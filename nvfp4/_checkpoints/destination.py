"""Writes a folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def check_destination(destination: Path, overwrite: bool) -> None:
    """Raises ValueError unless a checkpoint may be written at `destination`, which is a resolved path."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise ValueError(f"{destination} is a file; name a new folder")
    if destination == Path.cwd().resolve() or os.path.ismount(destination):
        raise ValueError(f"{destination} cannot be replaced as a whole; name a new folder inside it")
    contents = list(destination.iterdir())
    if contents and not overwrite:
        raise ValueError(f"{destination} exists; name a new folder, or pass --overwrite to replace it")
    is_model = any(path.suffix == ".safetensors" for path in contents)
    if contents and (not is_model or any(path.is_dir() for path in contents)):
        raise ValueError(
            f"{destination} holds other things than one checkpoint, so it is not replaced; name a new folder"
        )


def _way_to(path: Path) -> Iterator[Path]:
    """Yields each folder, link and file that opening `path` goes through, with no link in its own parents."""
    for step in (*reversed(path.parents), path):
        place = step.parent.resolve() / step.name
        yield place
        if place.is_symlink():
            yield from _way_to(place.parent / place.readlink())


def check_spares(destination: Path, sources: Iterable[Path]) -> None:
    """Raises ValueError if replacing `destination` would remove one of these files, or a link on its way."""
    for path in sources:
        if path.exists() and any(place.parent == destination for place in _way_to(path.absolute())):
            raise ValueError(
                f"{destination} holds the model that is being converted, as {path} leads there; "
                "name a new folder"
            )


@contextmanager
def staged(destination: Path, overwrite: bool, nbytes: int) -> Iterator[Path]:
    """Yields an empty folder, which is renamed to `destination` if the `with` body raises nothing."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(destination.parent).free) < nbytes:
        raise OSError(f"{destination} needs {nbytes / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB are free")
    scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}.partial-", dir=destination.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        for path in new.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        check_destination(destination, overwrite)  # It may have appeared meanwhile.
        if destination.exists():
            destination.rename(old)
        new.rename(destination)
    finally:
        if old.exists() and new.exists():  # The work stopped between the two renames.
            old.rename(destination)
        shutil.rmtree(scratch)
