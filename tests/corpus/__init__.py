"""Models that the tests and the benchmark compile."""
