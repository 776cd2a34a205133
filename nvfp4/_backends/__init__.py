"""The code that runs a checked call, on the CPU or on a GPU."""
