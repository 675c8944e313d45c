"""Benchmarks of forgestore against its peers. Run them with `python -m tests.benchmarks`."""
