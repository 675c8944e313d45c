"""The store's git object database, with verified reads and durable writes of one pack at a time."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from forgestore.errors import ForgestoreError, Problem, make_corruption_error
from forgestore.fs import atomic
from forgestore.fs.local import LocalFileSystem
from forgestore.git.object_database import ObjectDatabase
from forgestore.git.objects import OBJECT_TYPE_NAMES, SHA1
from forgestore.git.pack_format import GitPackIndex, encode_pack_index
from forgestore.git.pack_stream import GitObject, decode_pack, encode_pack, translate_parse_errors

_PACK_PREFIX = "pack-fs"  # only packs with this prefix are merged
_MAX_SMALL_PACKS = 8
_MAX_AUTO_MERGE_COST = 32 << 20
_MAX_FULL_MERGE_COST = 256 << 20
"""The cost limit, in pack bytes, of the merge that `compact_packs` performs."""

_INDEX_BYTE_COST = 100  # a 28-byte index entry takes as long to merge as 2,800 pack bytes


class HistoryObjectStore:
    """The git objects of a history. `pending` objects are readable but not yet written to disk."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._pack_directory = directory / "pack"
        self.pending: dict[str, GitObject] = {}
        self._database: ObjectDatabase | None = None
        self._loaded_filenames: list[str] | None = None

    def close(self) -> None:
        self._database = self._loaded_filenames = None

    def is_written(self, object_id: str) -> bool:
        return self._read_from_disk(object_id) is not None

    def read_object(self, object_id: str, object_type: int) -> bytes:
        git_object = self.pending.get(object_id) or self._read_from_disk(object_id)
        if git_object is None:
            reason = f"the git object {object_id} is missing"
            raise make_corruption_error(str(self.directory), reason)
        if git_object.object_type != object_type:
            reason = f"{object_id} is not a git {OBJECT_TYPE_NAMES[object_type].decode()}"
            raise make_corruption_error(str(self.directory), reason)
        return git_object.data

    def add_object(self, object_type: int, data: bytes) -> str:
        git_object = GitObject(object_type, data)
        object_id = git_object.id
        self.pending[object_id] = git_object
        return object_id

    def flush_pending(self) -> None:
        """Write the pending objects as one pack. The caller must hold the history lock."""
        if self.pending:
            self._write_pack(self.pending, keep=True)
            self.pending = {}
        else:  # a killed command may have left the required objects unsynced
            atomic.fsync_path(self._pack_directory)

    def finalize_packs(self) -> None:
        """Remove `.keep` files and merge small packs after a ref update.

        The caller must hold the history lock.
        """
        with suppress(OSError):  # the next writer retries
            for keep_file in self._pack_directory.glob(f"{_PACK_PREFIX}*.keep"):
                keep_file.unlink()
        small_packs = self._list_small_packs(_MAX_AUTO_MERGE_COST // 2)
        if len(small_packs) > _MAX_SMALL_PACKS:
            self._merge_packs(_select_similar_packs(small_packs))

    def compact_packs(self) -> None:
        """Merge forgestore's git packs into a single pack, up to `_MAX_FULL_MERGE_COST`.

        The caller must hold the history lock.
        """
        packs_by_cost = self._list_small_packs(_MAX_FULL_MERGE_COST)
        cumulative_costs = list(accumulate(merge_cost for merge_cost, _ in packs_by_cost))
        pack_count = bisect_right(cumulative_costs, _MAX_FULL_MERGE_COST)
        if pack_count > 1:
            self._merge_packs([path for _, path in packs_by_cost[:pack_count]])

    def find_problems(self) -> Iterator[Problem]:
        """Yield a problem for each pack or index that does not match its trailing checksum."""
        for path in sorted(self._pack_directory.iterdir()):
            with suppress(FileNotFoundError):  # merged into another pack concurrently
                has_checksum = path.suffix in (".pack", ".idx")
                if has_checksum and not SHA1.is_checksum_valid(path.read_bytes()):
                    yield Problem(str(path), "does not match its checksum")

    def find_corrupt_packs(self) -> set[str]:
        """Return the names of packs that fail a checksum or lack their pack or index file."""
        packs = {path.stem for path in self._pack_directory.glob("*.pack")}
        indexes = {path.stem for path in self._pack_directory.glob("*.idx")}
        return (packs ^ indexes) | {Path(problem.path).stem for problem in self.find_problems()}

    def remove_packs(self, names: Set[str]) -> None:
        """Delete the redundant packs `names`. The caller must hold the history lock."""
        directory = self._pack_directory
        if names:  # git's multi-pack-index must not reference deleted packs
            multi_pack_files = [path.name for path in directory.glob("multi-pack-index*")]
            atomic.remove_files(directory, multi_pack_files)
        atomic.remove_files(directory, [f"{name}.idx" for name in sorted(names)])
        remaining_files = [file for file in self._list_pack_files() if Path(file).stem in names]
        atomic.remove_files(directory, remaining_files)

    def _write_pack(self, objects: Mapping[str, GitObject], *, keep: bool = False) -> str:
        pack, entries = encode_pack(objects)
        ids, offsets, crcs = zip(*sorted(entries), strict=True)
        checksum = pack[-SHA1.id_size :]
        index = encode_pack_index(GitPackIndex(ids, offsets, checksum), crcs, SHA1)
        name = _PACK_PREFIX + checksum.hex()
        if keep:  # otherwise `git repack -ad` would delete the still unreferenced objects
            atomic.write_file(self._pack_directory / f"{name}.keep", [], durable=False)
        atomic.write_file(self._pack_directory / f"{name}.pack", [pack])
        atomic.write_file(self._pack_directory / f"{name}.idx", [index])
        return name

    def _read_from_disk(self, object_id: str) -> GitObject | None:
        """Return the git object `object_id` from disk, or None if it is missing.

        A failure is retried if another process changed the packs meanwhile.
        """
        with translate_parse_errors(str(self.directory), f"the git object {object_id}"):
            while True:
                try:
                    if git_object := self._find_object(object_id):
                        return git_object
                    if self._loaded_filenames == self._list_pack_files():
                        return None
                except OSError, ValueError:
                    if self._loaded_filenames == self._list_pack_files():
                        raise
                self._database = None

    def _find_object(self, object_id: str) -> GitObject | None:
        if self._database is None:
            self._loaded_filenames = self._list_pack_files()
            self._database = ObjectDatabase(LocalFileSystem(), [str(self.directory)], SHA1)
        location = self._database.locations.get(bytes.fromhex(object_id))
        if location is None:
            return None
        git_object = GitObject(*self._database.read_at_location(location))
        if git_object.id != object_id:
            raise ValueError("the object does not match its id")
        return git_object

    def _list_pack_files(self) -> list[str]:
        return sorted(os.listdir(self._pack_directory))

    def _list_small_packs(self, max_cost: int) -> list[tuple[int, Path]]:
        """Return (merge cost, path) for each mergeable pack up to `max_cost`, cheapest first."""
        packs_by_cost = []
        for index in self._pack_directory.glob(f"{_PACK_PREFIX}*.idx"):
            with suppress(FileNotFoundError):  # git repacked concurrently
                pack = index.with_suffix(".pack")
                merge_cost = pack.stat().st_size + _INDEX_BYTE_COST * index.stat().st_size
                packs_by_cost.append((merge_cost, pack))
        return sorted(
            (merge_cost, pack) for merge_cost, pack in packs_by_cost if merge_cost <= max_cost
        )

    def _merge_packs(self, pack_paths: list[Path]) -> None:
        """Merge `pack_paths` into one pack, storing older shard versions as deltas."""
        try:
            objects: dict[str, GitObject] = {}
            for path in pack_paths:
                objects |= decode_pack(path.read_bytes(), str(path))
            merged_name = self._write_pack(objects)
            self.remove_packs({path.stem for path in pack_paths} - {merged_name})
        except OSError, ForgestoreError:
            pass  # git repacked concurrently, or a pack is corrupt, which `verify` reports


def _select_similar_packs(packs_by_cost: list[tuple[int, Path]]) -> list[Path]:
    """Select the packs whose merge cost is at most the total cost of all smaller packs.

    Each object is thus rewritten O(log n) times.
    """
    pack_paths = list[Path]()
    total_cost = 0
    for merge_cost, path in packs_by_cost:
        if len(pack_paths) < 2 or merge_cost <= total_cost <= _MAX_AUTO_MERGE_COST - merge_cost:
            pack_paths.append(path)
            total_cost += merge_cost
    return pack_paths
