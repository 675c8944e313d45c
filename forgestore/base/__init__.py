"""Helpers that do not depend on forgestore's data model."""
