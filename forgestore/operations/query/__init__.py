"""Queries on a store. None of them modifies its history."""
