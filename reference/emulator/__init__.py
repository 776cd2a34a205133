"""Runs a kernel's own PTX on the CPU, and reports the faults that hardware would leave silent.

It shares no addressing code with the kernels, or their mistakes would cancel.
"""

from nvfp4.reference.emulator.arguments import TiledArray
from nvfp4.reference.emulator.errors import EmulationError, EmulationWarning
from nvfp4.reference.emulator.launcher import launch

__all__ = ["EmulationError", "EmulationWarning", "TiledArray", "launch"]
