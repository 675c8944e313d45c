"""The `build` command."""
