"""The GPU kernels. Nothing here is public.

`specs`, `tiles`, `planner` and the two `launch` modules run on the host and never import Numba.
The other modules are device code, imported only when a kernel is not in the cache.
"""
