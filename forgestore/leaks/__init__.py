"""Prevent solution leaks: seal git history and audit what a task's agent can read."""
