"""Run a function on many items in worker processes or threads."""
