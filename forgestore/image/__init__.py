"""Container images: read archives, store by digest, view as a file system, and write archives."""
