"""Device functions that repeat the oracle's arithmetic, rounding for rounding."""
