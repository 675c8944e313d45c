"""The remotes that a store's config names, and their content."""

from pathlib import Path

from forgestore.remote.remote import Remote
from forgestore.storage import layout
from forgestore.storage.config import StoreConfig
from forgestore.storage.content.reader import ContentReader

DEFAULT_REMOTE = "origin"


def list_remotes(config: StoreConfig) -> list[Remote]:
    """Return the configured remotes, with the default first."""
    names = sorted(config.remotes, key=lambda name: name != DEFAULT_REMOTE)
    return [Remote(config.remotes[name]) for name in names]


def open_remote_content(store_path: Path, remote: Remote) -> ContentReader:
    """Open a remote's packs. Their index is cached in the store at `store_path`."""
    return ContentReader(remote.files, store_path / layout.CACHE_DIRECTORY / "remotes" / remote.key)
