"""Rebuild each `.git` from the data that is known to be safe, and replace the original."""
