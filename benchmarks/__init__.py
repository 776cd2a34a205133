"""Run a benchmark from the checkout as `python -m benchmarks.NAME`. docs/performance.md has the results."""
