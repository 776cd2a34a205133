"""Runs a kernel's own PTX on the CPU, and reports the faults that hardware would leave silent.

It shares no addressing code with the kernels, or their mistakes would cancel.
"""

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.launcher import TiledArray, launch

__all__ = ["EmulationError", "TiledArray", "launch"]
