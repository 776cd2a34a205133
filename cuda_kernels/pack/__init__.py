"""The kernels that lay out weights and x as a tensor core reads them."""
