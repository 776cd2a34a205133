"""Waits for a caller's GPU arrays. Host arrays never load the driver."""

from nvfp4._core.interop import Origin


def wait_for(origin: Origin, stream: int | None, caller: str) -> None:
    """Waits until arrays from `origin` have been written, so that the host may read them."""
    if origin.device is not None:
        from nvfp4._backends.gpu.memory import synchronize

        synchronize(origin, stream, caller)
