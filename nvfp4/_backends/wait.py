"""Orders work that is not a kernel launch with a caller's GPU arrays. Host arrays never load the driver."""

from collections.abc import Iterator
from contextlib import contextmanager

from nvfp4._core.array_ops import device_of
from nvfp4._core.interop import Origin
from nvfp4.reference.arrays import Array


def wait_for(origin: Origin, stream: int | None, caller: str) -> None:
    """Waits until arrays from `origin` have been written, so that the host may read them."""
    if origin.device is not None:
        from nvfp4._backends.gpu.memory import memory_for

        memory_for(origin, stream).wait(caller)


@contextmanager
def copying(array: Array, origin: Origin, *others: object) -> Iterator[None]:
    """Returns a context in which a library's own operations can read an adopted array, and any others.

    If those were borrowed, they are kept from their owner until the operations have run.
    """
    with device_of(array):
        try:
            yield
        finally:
            if origin.borrowed:
                from nvfp4._backends.gpu.memory import keep_borrowed

                keep_borrowed(origin, (array, *others))
