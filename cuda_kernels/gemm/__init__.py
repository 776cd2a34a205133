"""The GEMM kernels, one file for each family. Start reading here."""
