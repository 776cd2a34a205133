"""Stands in for the CUDA driver's functions. The enums and structs are those of the real cuda-bindings."""

import ctypes
import inspect
from functools import cache, partial

from nvfp4._backends import select
from nvfp4.cuda_kernels.runtime import driver, gpu
from nvfp4.cuda_kernels.runtime.driver import cu

SHARED_BYTES = 227 << 10
_CACHES = gpu.device_count, gpu.get_gpu, driver.checked_version
_signature = cache(inspect.signature)


def forget_the_driver():
    for cached in _CACHES:
        cached.cache_clear()


class MockDriver:
    """One card, which runs nothing. It keeps each call's name and arguments in `calls`."""

    def __init__(self, monkeypatch, capability, version=13000, sms=132, max_cluster=8):
        self.calls, self.contexts = [], 0
        attributes = {
            "COMPUTE_CAPABILITY_MAJOR": capability[0],
            "COMPUTE_CAPABILITY_MINOR": capability[1],
            "MULTIPROCESSOR_COUNT": sms,
            "L2_CACHE_SIZE": 50 << 20,
            "MEMORY_CLOCK_RATE": 2619000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": SHARED_BYTES,
        }
        answers = {
            "cuDriverGetVersion": lambda: version,
            "cuDeviceGetCount": lambda: 1,
            "cuDeviceGet": cu.CUdevice,
            "cuDeviceGetName": lambda length, device: b"mock card".ljust(length, b"\0"),
            "cuDeviceGetAttribute": lambda key, _: attributes[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")],
            "cuDevicePrimaryCtxRetain": lambda device: cu.CUcontext(1),
            "cuCtxGetCurrent": lambda: cu.CUcontext(0),
            "cuCtxPushCurrent": lambda context: self._enter(1),
            "cuCtxPopCurrent": lambda: self._enter(-1),
            "cuThreadExchangeStreamCaptureMode": lambda mode: mode,
            "cuModuleLoadData": lambda image: self._in_context(cu.CUmodule(1)),
            "cuModuleGetFunction": lambda module, name: cu.CUfunction(1),
            "cuOccupancyMaxPotentialClusterSize": lambda function, config: self._in_context(max_cluster),
            "cuTensorMapEncodeTiled": lambda *_: self._in_context(_map_of_ones()),
            **dict.fromkeys(["cuInit", "cuFuncSetAttribute"], lambda *_: None),
        } | self.answers()
        for name in filter(lambda name: name.startswith("cu") and name[2].isupper(), dir(cu)):
            monkeypatch.setattr(cu, name, partial(self._call, name, getattr(cu, name), answers.get(name)))
        monkeypatch.setattr(select, "_gpu_present", lambda: True)
        forget_the_driver()

    def answers(self):
        """Returns more functions. Each gives its value, or else a whole result with its status."""
        return {}

    def _call(self, name, real, answer, *arguments):
        assert answer, f"the mock has no {name}"
        _signature(real).bind(*arguments)
        self.calls.append((name, arguments))
        value = answer(*arguments)
        if isinstance(value, tuple):
            return value
        return (cu.CUresult.CUDA_SUCCESS,) + (() if value is None else (value,))

    def _enter(self, step):
        self.contexts += step

    def _in_context(self, value):
        assert self.contexts
        return value

    def arguments_of(self, name):
        return [arguments for called, arguments in self.calls if called == name]


def _map_of_ones():
    tensor_map = cu.CUtensorMap()
    ctypes.memset(tensor_map.getPtr(), 0xFF, 128)
    return tensor_map
