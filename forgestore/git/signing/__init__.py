"""SSH Ed25519 signatures on git objects, in the format that git uses."""
