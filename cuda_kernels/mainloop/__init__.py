"""The parts of a GEMM that lead from global memory to the accumulators."""
