"""Parse a task's solution: patches, scripts and shell commands."""
