"""Apply a seal plan to a directory, a tar, an image or a container."""
