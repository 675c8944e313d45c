"""The `audit` command for stored tasks."""
