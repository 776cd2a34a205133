"""The parts of a GEMM that lead from the accumulators to the results."""
