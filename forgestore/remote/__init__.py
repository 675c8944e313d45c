"""Remotes: content packs in the store's format, git history, and a head that references both."""
