"""Keeps objects alive for as long as queued work, or a captured graph, can still use their memory."""

import atexit
import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from nvfp4.cuda_kernels.runtime.driver import check, cu, outside_capture, record_event

_POLL_SECONDS = 0.02
_exiting = threading.Event()
_polling = threading.Lock()

# The driver reports a graph's end from a thread of its own, which would deadlock if it waited for the GIL.
# So its callback is the C function that releases one of CPython's raw locks, and runs no Python.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


@atexit.register
def _stop_polling() -> None:
    """Waits for a poll that is under way, since freeing a tensor while Python shuts down can abort it."""
    _exiting.set()
    if _polling.acquire(timeout=1):
        _polling.release()


def _lock_of(graph: Any) -> int:
    """Returns a held lock, which the driver releases when the graph, its copies and their runs are gone."""
    lock = _new_lock()
    _acquire(lock, 0)
    flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
    token = check(cu.cuUserObjectCreate(lock, cu.CUhostFn(_RELEASE), 1, flags))
    move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
    check(cu.cuGraphRetainUserObject(graph, token, 1, move))
    return lock


class Keeper:
    """What one GPU's work still needs. A thread lets go of it in time, and runs only while there is any."""

    def __init__(self, context: AbstractContextManager[Any]) -> None:
        self._context = context
        self._queued: dict[int, deque[tuple[Any, Sequence[Any]]]] = {}  # each stream's events and objects
        self._captured: dict[int, tuple[int, dict[int, Any]]] = {}  # each capture's lock, and objects by id
        self._lock = threading.Lock()
        self._watched = False

    def until_done(self, stream: int, objects: Sequence[Any]) -> None:
        """Keeps the objects until the stream has run all that it holds now."""
        with self._context, outside_capture(), self._lock:
            done = self._pop_done(stream)
            self._queued.setdefault(stream, deque()).append((record_event(stream), objects))
            self._watch()
        del done  # Their finalizers may call the driver, or this library, so they run outside the lock.

    def with_graph(self, stream: int, objects: Sequence[Any]) -> None:
        """Keeps the objects for as long as the graph that the stream is capturing can run."""
        with self._context, self._lock:
            result = cu.cuStreamGetCaptureInfo(stream)
            if check(result) != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
                return  # A spoilt capture gives no graph.
            capture, graph = int(result[2]), result[3]
            if capture not in self._captured:
                self._captured[capture] = _lock_of(graph), {}
            self._captured[capture][1].update((id(each), each) for each in objects)
            self._watch()

    def release(self) -> None:
        """Lets go of whatever is no longer needed."""
        with self._context, outside_capture(), self._lock:
            done: list[Any] = [self._pop_done(stream) for stream in self._queued]
            self._queued = {stream: waiting for stream, waiting in self._queued.items() if waiting}
            for capture, (lock, _) in list(self._captured.items()):
                if _acquire(lock, 0):
                    _free_lock(lock)
                    done.append(self._captured.pop(capture))

    def _pop_done(self, stream: int) -> list[Any]:
        done, waiting = [], self._queued.get(stream)
        # After a fault the query fails, and nothing runs any more.
        while waiting and cu.cuEventQuery(waiting[0][0])[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
            done.append(waiting.popleft())
            cu.cuEventDestroy(done[-1][0])
        return done

    def _watch(self) -> None:
        if not self._watched:
            self._watched = True
            threading.Thread(target=self._poll, name="nvfp4 keeper", daemon=True).start()

    def _poll(self) -> None:
        while self._watched_still() and not _exiting.wait(_POLL_SECONDS):
            with _polling:
                self.release()

    def _watched_still(self) -> bool:
        with self._lock:
            self._watched = bool(self._queued or self._captured)
            return self._watched
