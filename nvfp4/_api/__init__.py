"""The public functions, which check their arguments and hand the call to a backend."""
