"""Keeps compiled kernels on disk.

An entry is a zip file, whose checksums expose damage, and appears by an atomic rename. So processes
need no lock: at worst two of them compile the same kernel.
"""

import contextlib
import io
import os
import uuid
import warnings
import zipfile
from pathlib import Path

from nvfp4.cuda_kernels.runtime.toolchain import Binary


def directory() -> Path:
    if chosen := os.environ.get("NVFP4_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nvfp4")


def load(key: str) -> Binary | None:
    """Returns the entry, or None if it is missing, unreadable or damaged."""
    try:
        with zipfile.ZipFile(directory() / f"{key}.zip") as entry:
            ptx, cubin, registers = (entry.read(f"{key}.{field}") for field in Binary._fields)
        return Binary(ptx.decode(), cubin, int(registers))
    except Exception:  # zipfile reports damage through half a dozen unrelated types.
        return None


def write(name: str, content: bytes, loss: str) -> None:
    """Writes one file of the cache. If it cannot, it warns, and `loss` says what that costs."""
    try:
        folder = directory()
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{uuid.uuid4().hex}.part"
        try:
            draft.write_bytes(content)
            draft.replace(folder / name)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    except (OSError, RuntimeError) as error:  # The second means that there is no home directory.
        reason = getattr(error, "strerror", None) or error
        warnings.warn(
            f"nvfp4 cannot write its kernel cache ({reason}), so {loss}; "
            "set NVFP4_CACHE_DIR to a writable folder",
            stacklevel=1,
        )


def store(key: str, binary: Binary) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as entry:
        entry.writestr(f"{key}.ptx", binary.ptx)
        entry.writestr(f"{key}.cubin", binary.cubin)
        entry.writestr(f"{key}.registers", str(binary.registers))
    write(f"{key}.zip", content.getvalue(), "each process compiles anew")
