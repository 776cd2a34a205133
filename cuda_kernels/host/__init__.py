"""The code that describes, plans and launches kernels. It never imports Numba."""
