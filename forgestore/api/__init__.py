"""The public `Store` class and functions, which delegate to `operations`."""
