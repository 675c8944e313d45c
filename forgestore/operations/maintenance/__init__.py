"""The `verify` and `gc` commands."""
