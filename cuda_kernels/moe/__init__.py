"""The kernels that route tokens to experts and combine their results."""
