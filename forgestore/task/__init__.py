"""Discover, read and validate Harbor packages, and describe their contents as listings."""
