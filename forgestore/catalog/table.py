"""One catalog table: sorted JSON lines, in 64 x 64 shards by key hash."""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from operator import attrgetter

from forgestore.base.encoding import from_json_lines, to_bytes, to_json
from forgestore.errors import make_corruption_error
from forgestore.storage.history.merkle import MerkleNode, is_file
from forgestore.storage.history.repository import History
from forgestore.storage.history.revision import Revision


def get_shard_path(key: str) -> str:
    digest = hashlib.sha256(to_bytes(key)).digest()
    return f"{digest[0] >> 2:02}/{digest[1] >> 2:02}.jsonl"


def get_partition(key: str) -> str:
    """Return the name of one of the 64 partitions, from the hash of `key`."""
    return f"{hashlib.sha256(to_bytes(key)).digest()[0] >> 2:02}"


class CatalogTable[Row]:
    """Reads and edits one table. A revision of None has no rows."""

    def __init__(
        self,
        history: History,
        name: str,
        list_type: type[list[Row]],
        key_field: str,
        get_shard_path: Callable[[str], str] = get_shard_path,
    ) -> None:
        self.name = name
        self._get_shard_path = get_shard_path
        self._history = history
        self._trees = history.trees
        self._list_type = list_type
        self._get_key: Callable[[Row], str] = attrgetter(key_field)
        self._shard_cache: dict[MerkleNode, list[Row]] = {}

    def find_root(self, revision: Revision | None) -> MerkleNode | None:
        return self._trees.find_node(revision.root_node, self.name) if revision else None

    def list_rows(self, revision: Revision | None) -> list[Row]:
        return sorted(self.list_rows_unsorted(revision), key=self._get_key)

    def list_rows_unsorted(
        self, revision: Revision | None, partitions: Container[str] | None = None
    ) -> list[Row]:
        """Return all rows, or only those in `partitions`, in shard order."""
        children = self._trees.get_children(self.find_root(revision))
        directories = [
            children[name] for name in children if partitions is None or name in partitions
        ]
        shards = [
            shard
            for directory in directories
            for shard in self._trees.get_children(directory).values()
        ]
        return [row for shard in shards for row in self._read_shard(shard)]

    def find_rows(self, revision: Revision | None, keys: Iterable[str]) -> dict[str, Row]:
        """Return the rows of `revision` that have `keys`, reading only their shards."""
        root = self.find_root(revision)
        requested_keys = set(keys) if root else set()
        shard_paths = set(map(self._get_shard_path, requested_keys))
        shards = (self._trees.find_node(root, path) for path in shard_paths)
        rows = (row for shard in shards for row in self._read_shard(shard))
        return {key: row for row in rows if (key := self._get_key(row)) in requested_keys}

    def find_changed_rows(
        self, old_revision: Revision | None, new_revision: Revision | None
    ) -> dict[str, Row]:
        """Return the rows of `new_revision` that are absent or different in `old_revision`."""
        changed_rows: dict[str, Row] = {}
        for _, old_rows, new_rows in self._iter_changed_shards(old_revision, new_revision):
            old_rows_by_key = {self._get_key(row): row for row in old_rows}
            for row in new_rows:
                key = self._get_key(row)
                if old_rows_by_key.get(key) != row:
                    changed_rows[key] = row
        return changed_rows

    def validate_changes(self, revision: Revision, is_valid_key: Callable[[str], bool]) -> None:
        """Raise `DamageError` if a changed shard has an invalid, misplaced or unsorted key."""
        parent = self._history.read_parent(revision)
        for shard, parent_rows, rows in self._iter_changed_shards(parent, revision):
            keys = list(map(self._get_key, rows))
            location = f"{revision.revision[:12]}:{self.name}/{shard}"
            for key in set(keys).difference(map(self._get_key, parent_rows)):
                if not is_valid_key(key) or self._get_shard_path(key) != shard:
                    reason = f"has an invalid or misplaced key {key!r}"
                    raise make_corruption_error(location, reason)
            if keys != sorted(set(keys)):
                raise make_corruption_error(location, "has unsorted or duplicate keys")

    def encode_changes(
        self, revision: Revision | None, rows: Mapping[str, Row | None]
    ) -> dict[str, bytes]:
        """Return the shard files that change when `rows` are set.

        A value of None deletes its row.
        """
        root = self.find_root(revision)
        rows_by_shard = dict[str, dict[str, Row | None]]()
        files = {}
        for key, row in rows.items():
            if root or row:
                rows_by_shard.setdefault(self._get_shard_path(key), {})[key] = row
        for shard, changed_rows in rows_by_shard.items():
            old_rows = self._read_shard(self._trees.find_node(root, shard)) if root else []
            retained_rows = [row for row in old_rows if self._get_key(row) not in changed_rows]
            new_rows = sorted(
                [*retained_rows, *filter(None, changed_rows.values())], key=self._get_key
            )
            if new_rows != old_rows:
                files[f"{self.name}/{shard}"] = b"".join([to_json(row) + b"\n" for row in new_rows])
        return files

    def _iter_changed_shards(
        self, old_revision: Revision | None, new_revision: Revision | None
    ) -> Iterator[tuple[str, list[Row], list[Row]]]:
        prefix = f"{self.name}/"
        changes = self._trees.iter_changes(
            self.find_root(old_revision), self.find_root(new_revision), prefix
        )
        for path, old_shard, new_shard in changes:
            if is_file(path):
                shard_path = path.removeprefix(prefix)
                yield shard_path, self._read_shard(old_shard), self._read_shard(new_shard)

    def _read_shard(self, shard: MerkleNode | None) -> list[Row]:
        if shard is None:
            return []
        if shard not in self._shard_cache:
            if len(self._shard_cache) > 4 * 64 * 64:  # bounds memory during a history traversal
                self._shard_cache.clear()
            try:
                data = self._trees.read_file(shard)
                self._shard_cache[shard] = from_json_lines(data, self._list_type)
            except ValueError as error:
                reason = f"the shard {shard.id} is malformed: {error}"
                raise make_corruption_error(str(self._history.directory), reason) from None
        return self._shard_cache[shard]
