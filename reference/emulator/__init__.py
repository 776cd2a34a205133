"""Runs a kernel's own PTX on the CPU, and reports the faults that hardware would leave silent.

It shares no addressing code with the kernels, or their mistakes would cancel.
"""

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.global_memory import GlobalMemory
from nvfp4.reference.emulator.kernel import Kernel
from nvfp4.reference.emulator.tensor_maps import TensorMap

__all__ = ["EmulationError", "GlobalMemory", "Kernel", "TensorMap"]
