"""Create, detect and lock a store's directory, and define its layout."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

from forgestore.errors import (
    ForgestoreError,
    NotFoundError,
    check_format_version,
    make_corruption_error,
)
from forgestore.fs import atomic
from forgestore.storage.content.index import PACKS_DIRECTORY
from forgestore.storage.history.repository import History

FORMAT_VERSION = 1
_FORMAT_FILE = "FORMAT"
CONFIG_FILE = "config.toml"
GIT_DIRECTORY = "git"
CACHE_DIRECTORY = "cache"
TEMP_DIRECTORY = "tmp"
LOCK_FILE = "lock"
SIGNERS_FILE = "allowed_signers"
_EXPECTED_NAMES = {
    CONFIG_FILE,
    GIT_DIRECTORY,
    CACHE_DIRECTORY,
    TEMP_DIRECTORY,
    LOCK_FILE,
    PACKS_DIRECTORY,
    ".gitignore",
    "lost+found",
}


def is_store(path: Path) -> bool:
    return (path / _FORMAT_FILE).is_file()


def get_cache_store_path(name: str) -> Path:
    """Return the path of an implicitly created, disposable store in the user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forgestore", name)


def is_cache_store(path: Path) -> bool:
    """Return whether `path` is a store that `checkout --from` created in the user's cache."""
    has_cache_name = bool(re.fullmatch("[0-9a-f]{16}", path.name))
    return has_cache_name and path == get_cache_store_path(path.name).absolute()


def create_store(path: Path) -> None:
    """Create a store at `path` unless it exists. FORMAT is written last, so a retry is safe."""
    atomic.make_directory(path)
    names = {name for name in os.listdir(path) if not name.startswith(atomic.TEMP_PREFIX)}
    if names - _EXPECTED_NAMES and not is_store(path):
        hint = "specify a new or empty directory"
        raise ForgestoreError(f"{path} is not empty, and is not a store", hint)
    with atomic.acquire_lock(path / LOCK_FILE, shared=is_store(path)):
        if not is_store(path):
            History.create_repository(path / GIT_DIRECTORY)
            atomic.make_directory(path / PACKS_DIRECTORY)
            atomic.create_file(path / ".gitignore", b"*\n")
            atomic.create_file(path / CONFIG_FILE, b"# Set keys with `forgestore config`.\n")
            atomic.create_file(path / _FORMAT_FILE, b"forgestore store %d\n" % FORMAT_VERSION)


def check_store_format(path: Path) -> None:
    if not is_store(path):
        hint = "create one with `forgestore init` or `forgestore clone`, or pass --store"
        raise NotFoundError(f"there is no store at {path}", hint)
    format_line = (path / _FORMAT_FILE).read_bytes()
    match = re.fullmatch(rb"forgestore store ([1-9][0-9]{0,8})\n", format_line)
    if match is None:
        raise make_corruption_error(str(path / _FORMAT_FILE), "does not contain a format version")
    check_format_version(f"the store at {path}", int(match[1]), FORMAT_VERSION)


def acquire_write_lock(store_path: Path) -> AbstractContextManager[object]:
    """Lock a store for a write. This blocks `gc`, but not other writers."""
    return atomic.acquire_lock(store_path / LOCK_FILE, shared=True)
