"""The one exception that the emulator raises for a fault in a kernel."""


class EmulationError(RuntimeError):
    """The kernel did something illegal or unordered, or something that is not modelled."""
