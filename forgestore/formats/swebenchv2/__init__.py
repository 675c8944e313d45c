"""Import SWEBenchV2's pull requests as tasks, with this package's solve and score scripts."""
