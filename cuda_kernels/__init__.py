"""The GPU kernels. Nothing here is public. docs/architecture.md has the map and a glossary.

A folder imports only from the rows below its own:

    gemm                                        one file for each GEMM kernel; start here
    mainloop, epilogue, quantize, pack, moe     the parts of a GEMM, and the small kernels
    numerics                                    device twins of the oracle's arithmetic
    common                                      where a thread's work and data lie
    ptx                                         all inline PTX
    host                                        layouts, tiles, specs, the planner and launches
    runtime                                     the compiler, its cache and the driver

`host` never imports Numba. The rows above it are device code, which is imported only when a kernel is
not in the cache.
"""
