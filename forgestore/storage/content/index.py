"""Look up objects across all packs of a store or a remote.

Each pack's index file is authoritative. Merged tables are a cache that keeps the cost of a lookup
constant with thousands of packs.
"""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from forgestore.base.concurrency.thread_map import map_in_threads
from forgestore.errors import Problem
from forgestore.fs import atomic
from forgestore.storage.backend import LocalBackend, StorageBackend
from forgestore.storage.content import index_format
from forgestore.storage.content.frame import ObjectKey
from forgestore.storage.content.index_format import FrameInfo, IndexTable, PackSizes, SlotLocation

PACKS_DIRECTORY = "packs"
MAX_PACK_FILE_BYTES = 1 << 30
"""The maximum size of a pack or index file, regardless of the size that a remote reports."""

_INDEX_FILE = re.compile(r"([0-9a-f]{64})\.idx")


def get_pack_path(pack: str) -> str:
    return f"{PACKS_DIRECTORY}/{pack}.pack"


def get_index_path(pack: str) -> str:
    return f"{PACKS_DIRECTORY}/{pack}.idx"


class ContentIndex:
    """The index of a backend's packs. `corrupt_packs` maps each unusable pack to its problem."""

    def __init__(
        self, backend: StorageBackend, cache_directory: Path | None, *, lazy: bool = False
    ) -> None:
        """Load the index. If `lazy`, load only cached tables, until `load_packs` is called."""
        self._backend = backend
        self._cache_directory = cache_directory
        self._tables: list[IndexTable] = []
        while True:
            with suppress(FileNotFoundError):  # gc deleted a listed file: retry
                self._refresh_listing()
                self.load_packs(() if lazy else self.list_unloaded_packs())
                break

    def find_location(self, key: ObjectKey) -> SlotLocation | None:
        for table in self._tables:
            if location := table.find_location(key):
                return location
        return None

    def __iter__(self) -> Iterator[tuple[ObjectKey, FrameInfo]]:
        for table in self._tables:
            yield from table

    def list_unloaded_packs(self) -> set[str]:
        indexed_packs = {match[1] for match in map(_INDEX_FILE.fullmatch, self.file_sizes) if match}
        return indexed_packs - self.packs.keys() - self.corrupt_packs.keys()

    def load_packs(self, packs: Iterable[str]) -> None:
        """Load the index files of `packs`, which must not be loaded yet."""
        index_sizes = {
            pack: min(self.file_sizes[f"{pack}.idx"], MAX_PACK_FILE_BYTES) for pack in sorted(packs)
        }
        index_files = map_in_threads(
            lambda pack: self._backend.read_range(get_index_path(pack), 0, index_sizes[pack]),
            index_sizes.items(),
            self._backend.concurrency,
        )
        new_tables = [
            table for pack, data in index_files if (table := self._parse_pack_index(pack, data))
        ]
        self._tables = _sort_largest_first([*self._tables, *new_tables])
        if new_tables:
            self._merge_tables(new_tables)

    def _refresh_listing(self) -> None:
        self.file_sizes = self._backend.list_sizes(PACKS_DIRECTORY)
        self.corrupt_packs: dict[str, Problem] = {}
        self.packs: dict[str, PackSizes] = {}
        self._cached_table_paths = dict(self._load_cached_tables())
        self._tables = list(self._cached_table_paths)

    def _load_cached_tables(self) -> Iterator[tuple[IndexTable, Path]]:
        """Yield the cached merged tables whose packs all exist, and delete the stale tables."""
        if self._cache_directory is None:
            return
        table_sizes: dict[str, int] = {}
        with suppress(OSError):  # the cache may belong to another user
            table_sizes = LocalBackend(self._cache_directory).list_sizes("")
        for name in sorted(table_sizes, key=lambda name: -table_sizes[name]):
            if name.endswith(".idx"):
                path = self._cache_directory / name
                with suppress(OSError, ValueError):
                    table = _map_table(path)
                    if all(self._is_complete_and_unloaded(*pack) for pack in table.packs.items()):
                        self.packs |= table.packs
                        yield table, path
                        continue
                with suppress(OSError):
                    path.unlink()

    def _is_complete_and_unloaded(self, pack: str, expected_sizes: PackSizes) -> bool:
        actual_sizes = self.file_sizes.get(f"{pack}.pack"), self.file_sizes.get(f"{pack}.idx")
        return expected_sizes == actual_sizes and pack not in self.packs

    def _parse_pack_index(self, pack: str, data: bytes) -> IndexTable | None:
        """Parse one pack's index file.

        If the pack is unusable, record the problem and return None.
        """
        name = get_index_path(pack)
        actual_size = self.file_sizes.get(f"{pack}.pack")
        try:
            table = IndexTable(data)
            if list(table.packs) != [pack] or table.packs[pack].pack_bytes > MAX_PACK_FILE_BYTES:
                raise ValueError("is not this pack's index")
            table.validate_records()
            name = get_pack_path(pack)
            if actual_size is None:
                # Listings are not atomic: one may include an index but miss its pack.
                if self._backend.list_sizes(PACKS_DIRECTORY) != self.file_sizes:
                    raise FileNotFoundError(self._backend.get_location(name))
                raise ValueError("is missing")
            expected_size = table.packs[pack].pack_bytes
            if actual_size != expected_size:
                raise ValueError(f"has {actual_size} bytes instead of {expected_size}")
        except ValueError as error:
            self.corrupt_packs[pack] = Problem(self._backend.get_location(name), str(error))
            return None
        self.packs |= table.packs
        return table

    def _merge_tables(self, new_tables: list[IndexTable]) -> None:
        """Merge `new_tables` with cached tables of similar size.

        Each record is thus rewritten O(log n) times.
        """
        tables_to_merge = list(new_tables)
        record_count = sum(table.record_count for table in new_tables)
        for table in sorted(self._cached_table_paths, key=lambda table: table.record_count):
            if table.record_count <= 4 * record_count:
                tables_to_merge.append(table)
                record_count += table.record_count
        merged_table = self._save_merged_table(tables_to_merge)
        if merged_table is None and len(new_tables) > 1:
            tables_to_merge = new_tables
            merged_table = IndexTable(b"".join(index_format.merge_tables(new_tables)))
        if merged_table is not None:
            retained_tables = [table for table in self._tables if table not in tables_to_merge]
            self._tables = _sort_largest_first([*retained_tables, merged_table])
            for table in tables_to_merge:
                if table in self._cached_table_paths:
                    with suppress(OSError):
                        self._cached_table_paths.pop(table).unlink()

    def _save_merged_table(self, tables: list[IndexTable]) -> IndexTable | None:
        """Merge `tables` into a cache file, and return the merged table.

        Return None if the cache is disabled, read-only or full.
        """
        if self._cache_directory is not None:
            with suppress(OSError, ValueError):
                atomic.make_directory(self._cache_directory)
                path = self._cache_directory / f"{os.urandom(8).hex()}.idx"
                atomic.write_file(path, index_format.merge_tables(tables), durable=False)
                return _map_table(path)
        return None


def _sort_largest_first(tables: list[IndexTable]) -> list[IndexTable]:
    return sorted(tables, key=lambda table: -table.record_count)


def _map_table(path: Path) -> IndexTable:
    with path.open("rb") as file:
        return IndexTable(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
