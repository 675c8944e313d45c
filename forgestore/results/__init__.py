"""Parse other tools' results into one record type, and compute solve rate statistics."""
