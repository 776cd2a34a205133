"""Device functions that find where a thread's work and data lie."""
