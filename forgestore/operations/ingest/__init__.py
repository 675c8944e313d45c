"""Ingestion: the only path by which tasks and images enter a store."""
