class EmulationError(RuntimeError):
    """The kernel did something illegal or unordered, or something that is not modelled."""
