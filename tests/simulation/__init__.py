"""A GPU with streams, graphs and memory pools, for the tests of the code around the kernels."""

import sys
import threading

from nvfp4._backends import signatures
from nvfp4._backends.gpu import tuned
from nvfp4.cuda_kernels.runtime.gpu import get_gpu
from tests.cuda_kernels.mock_driver import forget_the_driver
from tests.simulation import libraries
from tests.simulation.driver import SimulatedDriver


def install(monkeypatch):
    driver = SimulatedDriver(monkeypatch)
    monkeypatch.setattr(libraries, "driver", driver)
    monkeypatch.setitem(sys.modules, "cupy", libraries)
    threads, keeper = set(threading.enumerate()), get_gpu(0).keeper
    yield driver
    driver.open = False
    with keeper._lock:
        keeper._queued, keeper._captured = {}, {}
    for thread in set(threading.enumerate()) - threads:
        if thread.name == "nvfp4 keeper":
            thread.join()
    for forget in (
        forget_the_driver,
        signatures.forget_all,
        tuned.times_of.cache_clear,
        tuned.schedule_of.cache_clear,
    ):
        forget()
