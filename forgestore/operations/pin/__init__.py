"""The `pin` and `unpin` commands. A bench is a selection of tasks, pinned as a git tag."""
