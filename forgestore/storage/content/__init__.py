"""Deduplicated storage addressed by SHA-256, in immutable packs of zstd frames."""
