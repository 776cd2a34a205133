"""Runs a kernel's own PTX on the CPU, and reports the faults that hardware would leave silent.

It shares no addressing code with the kernels, or their mistakes would cancel.
"""

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory  # noqa: F401
from nvfp4.reference.emulator.kernel import Kernel  # noqa: F401
from nvfp4.reference.emulator.launcher import TiledArray, launch
from nvfp4.reference.emulator.tensor_maps import TensorMap  # noqa: F401

__all__ = ["EmulationError", "TiledArray", "launch"]
