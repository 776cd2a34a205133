"""The kernels that convert between floats and the narrow formats."""
