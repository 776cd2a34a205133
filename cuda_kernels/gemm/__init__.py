"""The GEMM kernels, one file for each family. Each file starts with its kernel, and then has its parts."""
