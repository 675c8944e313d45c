"""Cache fingerprints of packages' file stats, so that an unchanged package is not read again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from forgestore.base.digest import sha256
from forgestore.base.encoding import to_bytes
from forgestore.catalog.catalog import Catalog
from forgestore.errors import DamageError
from forgestore.fs import atomic
from forgestore.operations.ingest.package_reader import PackageReader, PackageSource
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.reader import ContentReader


class _StatCacheFile(msgspec.Struct, array_like=True):
    """The fingerprints of a revision's packages by task id, and the packs that stored them."""

    revision: str | None
    packs: set[str]
    fingerprints: dict[bytes, bytes]


class StatCache:
    """A cache of package fingerprints, with one file for each parent directory of packages.

    A small `add` therefore reads only a small part of the cache.
    """

    def __init__(self, directory: Path, catalog: Catalog, content: ContentReader) -> None:
        self._directory = directory
        self._catalog = catalog
        self._content = content
        self._files: dict[bytes, _StatCacheFile] = {}
        self._dirty_parents: set[bytes] = set()
        self._changed_ids: dict[tuple[str | None, str | None], list[bytes]] = {}

    def load_fingerprints(
        self, revision: str | None, directories: Mapping[str, bytes]
    ) -> dict[str, bytes]:
        """Return the cached fingerprints that are valid at `revision`, by task id."""
        return {
            task_id: fingerprint
            for task_id, directory in directories.items()
            if (fingerprint := self._get_fingerprints(directory, revision).get(to_bytes(task_id)))
        }

    def save_fingerprints(
        self,
        revision: str | None,
        directories: Mapping[str, bytes],
        fingerprints: Mapping[str, bytes],
    ) -> None:
        for task_id, fingerprint in fingerprints.items():
            self._get_fingerprints(directories[task_id], revision)[to_bytes(task_id)] = fingerprint
            self._dirty_parents.add(directories[task_id].rpartition(b"/")[0])
        with suppress(OSError):
            for parent_directory in self._dirty_parents:
                atomic.make_directory(self._directory)
                cache_file = self._files[parent_directory]
                cache_file.packs.update(self._content.index.packs)
                atomic.write_file(
                    self._get_path(parent_directory),
                    [msgspec.msgpack.encode(cache_file)],
                    durable=False,
                )

    def _get_fingerprints(
        self, package_directory: bytes, revision: str | None
    ) -> dict[bytes, bytes]:
        parent_directory = package_directory.rpartition(b"/")[0]
        if parent_directory not in self._files:
            self._files[parent_directory] = self._load_file(parent_directory)
        cache_file = self._files[parent_directory]
        if cache_file.revision != revision and cache_file.fingerprints:
            try:
                for task_id in self._get_changed_ids(cache_file.revision, revision):
                    cache_file.fingerprints.pop(task_id, None)
            except DamageError:  # the cached revision is not in this store
                cache_file.fingerprints = {}
            self._dirty_parents.add(parent_directory)
        cache_file.revision = revision
        return cache_file.fingerprints

    def _get_changed_ids(self, old_revision: str | None, new_revision: str | None) -> list[bytes]:
        if (old_revision, new_revision) not in self._changed_ids:
            old_head = self._catalog.read_revision(old_revision)
            new_head = self._catalog.read_revision(new_revision)
            task_ids = self._catalog.find_differing_ids(old_head, new_head)
            self._changed_ids[old_revision, new_revision] = list(map(to_bytes, task_ids))
        return self._changed_ids[old_revision, new_revision]

    def _load_file(self, parent_directory: bytes) -> _StatCacheFile:
        """Load the cache file for `parent_directory`.

        Return an empty cache file if it is unreadable, or if it references a missing pack.
        """
        with suppress(OSError, ValueError):
            cache_file = msgspec.msgpack.decode(
                self._get_path(parent_directory).read_bytes(), type=_StatCacheFile
            )
            if cache_file.packs <= self._content.index.packs.keys():
                return cache_file
        return _StatCacheFile(None, set(), {})

    def _get_path(self, parent_directory: bytes) -> Path:
        return self._directory / sha256(parent_directory).hex()[:32]


def find_modified_packages(
    workspace: Workspace,
    reader: PackageReader,
    stat_cache: StatCache,
    directories: Mapping[str, bytes],
) -> list[PackageSource]:
    """Return the packages whose fingerprint is not in `stat_cache`, or differs from it."""
    cached_fingerprints = stat_cache.load_fingerprints(
        workspace.history.read_refs().main, directories
    )
    cached_sources = [(task_id, directories[task_id]) for task_id in cached_fingerprints]
    current_fingerprints = reader.compute_fingerprints(cached_sources, workspace.progress)
    unchanged_ids = {
        task_id for task_id, _ in current_fingerprints.items() & cached_fingerprints.items()
    }
    return [
        (task_id, directory)
        for task_id, directory in directories.items()
        if task_id not in unchanged_ids
    ]
