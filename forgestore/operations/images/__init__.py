"""The `image` commands that read stored images."""
