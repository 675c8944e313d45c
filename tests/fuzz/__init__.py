"""Fuzz forgestore's parsers: `python -m tests.fuzz NAME`. This requires atheris."""
