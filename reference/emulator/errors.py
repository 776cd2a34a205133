"""What the emulator raises, or warns of, when a kernel is at fault."""


class EmulationError(RuntimeError):
    """The kernel did something illegal or unordered, or something that is not modelled."""


class EmulationWarning(UserWarning):
    """The kernel broke the letter of the ISA, in a way that kernels known to work on cards also do."""
