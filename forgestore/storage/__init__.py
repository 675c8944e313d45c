"""The on-disk store: content packs, git history, directory layout and configuration."""
