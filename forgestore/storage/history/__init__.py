"""Revisions and tags in a standard bare git repository, under a SHA-256 Merkle root."""
