"""Parse tar archives and split them into members."""
