"""File system access: atomic writes, and read-only views of directories, tars and image layers."""
