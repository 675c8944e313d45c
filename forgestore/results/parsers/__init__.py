"""One parser for each result format."""
