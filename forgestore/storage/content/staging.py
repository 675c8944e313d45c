"""Stage new content written by several processes, and publish it to a store when all succeed."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from forgestore.fs import atomic
from forgestore.storage.content.frame import ObjectKey
from forgestore.storage.content.index import PACKS_DIRECTORY
from forgestore.storage.content.packer import EncodedPack, Packer
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.writer import (
    ContentSink,
    ContentWriter,
    HashingSink,
    RecentPartCache,
)

_MAX_SEEN_KEYS = 500_000


def open_sink(staging: StagingArea | None) -> AbstractContextManager[ContentSink]:
    """Return a writer for `staging`, or a sink that only hashes if it is None, as in a dry run."""
    return staging.open_writer() if staging else nullcontext(HashingSink())


class StagingArea:
    """Unpublished packs in a temporary directory. Each worker process has a copy of this object."""

    def __init__(self, content: ContentReader, directory: Path) -> None:
        self._content = content
        self._directory = directory
        self._claims_path = directory / "claims"
        self._claims_offset = 0
        self._part_cache = RecentPartCache()
        self._seen_keys: set[ObjectKey] = set()
        self._synced_files: set[Path] = set()

    @contextmanager
    def open_writer(self) -> Iterator[ContentWriter]:
        writer = ContentWriter(Packer(self._stage_pack), self._claim_keys, self._part_cache)
        yield writer
        writer.close()

    def sync_files(self) -> None:
        """Fsync the completed pack and index files in the staging directory.

        Calling this early overlaps the I/O with the workers' computation.
        """
        for file in self._directory.iterdir():
            if file.suffix in (".pack", ".idx") and file not in self._synced_files:
                atomic.fsync_path(file)
                self._synced_files.add(file)

    def publish_packs(self) -> None:
        """Move the packs into the store, and then their indexes."""
        self.sync_files()
        # Even with no files to move, this syncs other writers' packs, which may be referenced.
        for suffix in (".pack", ".idx"):
            files = [file for file in self._synced_files if file.suffix == suffix]
            atomic.move_files(files, Path(self._content.backend.get_location(PACKS_DIRECTORY)))
        self._content.reload_index()

    def _stage_pack(self, pack: EncodedPack) -> None:
        atomic.write_file(self._directory / f"{pack.name}.pack", pack.frames, durable=False)
        atomic.write_file(self._directory / f"{pack.name}.idx", [pack.index_data], durable=False)

    def _claim_keys(self, keys: list[ObjectKey]) -> list[ObjectKey]:
        """Claim and return the `keys` that neither the store nor another worker has.

        Otherwise each worker would store its own copy of the objects that all tasks share.
        """
        seen_keys = self._seen_keys
        find_location = self._content.index.find_location
        if len(seen_keys) > _MAX_SEEN_KEYS:  # clearing may cause duplicates, which gc removes
            seen_keys.clear()
        unseen_keys = [key for key in keys if key not in seen_keys]
        new_keys = [key for key in unseen_keys if not find_location(key)]
        if new_keys:
            with atomic.acquire_lock(self._claims_path) as descriptor:
                end = os.lseek(descriptor, 0, os.SEEK_END)
                claims = os.pread(descriptor, end - self._claims_offset, self._claims_offset)
                seen_keys.update(
                    [claims[start : start + 32] for start in range(0, len(claims), 32)]
                )
                new_keys = [key for key in new_keys if key not in seen_keys]
                atomic.write_all(descriptor, b"".join(new_keys))
                self._claims_offset = end + 32 * len(new_keys)
        seen_keys.update(unseen_keys)
        return new_keys
