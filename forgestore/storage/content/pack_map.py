"""Map each task and layer to its packs, so that a fetch reads only the indexes of those packs.

Each push adds a numbered map file. As in a Fenwick tree, map N repeats the rows of the maps after
M, where M is N with its lowest set bit cleared: maps 13, 12 and 8 contain all rows of maps 1 to 13.
Maps are only hints: a missing or incorrect map only causes extra requests.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec

from forgestore.base.concurrency.thread_map import map_in_threads
from forgestore.base.digest import Digest, sha256
from forgestore.storage.content.index import MAX_PACK_FILE_BYTES, PACKS_DIRECTORY
from forgestore.storage.content.reader import ContentReader

PackMapRows = dict[bytes, bytes]
"""Maps the prefix of a root's digest to the concatenated prefixes of its packs' names."""

_PREFIX_BYTES = 6
_MAP_FILENAME = re.compile(r"([1-9][0-9]{0,17})-([0-9a-f]{64})\.map")
_MAX_MAPS_PER_NUMBER = 16  # concurrent pushes write maps with the same number
_decoder = msgspec.msgpack.Decoder(PackMapRows)


class PackMap:
    """Reads and extends the map files of a remote."""

    def __init__(self, content: ContentReader) -> None:
        self._content = content
        self._names_by_number = dict[int, list[str]]()
        for name in sorted(content.index.file_sizes):
            if match := _MAP_FILENAME.fullmatch(name):
                self._names_by_number.setdefault(int(match[1]), []).append(name)
        self._last_number = max(self._names_by_number, default=0)
        self._rows: PackMapRows | None = None

    def find_packs(self, roots: set[Digest], candidates: set[str]) -> set[str]:
        if self._rows is None:
            self._rows = self._read_rows(after_number=0)
        rows = [self._rows.get(root[:_PREFIX_BYTES], b"") for root in roots]
        prefixes = {
            row[offset : offset + _PREFIX_BYTES].hex()
            for row in rows
            for offset in range(0, len(row), _PREFIX_BYTES)
        }
        return {pack for pack in candidates if pack[: 2 * _PREFIX_BYTES] in prefixes}

    def write_next_map(self, packs_by_root: Mapping[Digest, set[str]]) -> None:
        map_number = self._last_number + 1
        rows = self._read_rows(after_number=map_number & (map_number - 1))
        for root, names in packs_by_root.items():
            pack_prefixes = (bytes.fromhex(pack)[:_PREFIX_BYTES] for pack in sorted(names))
            rows[root[:_PREFIX_BYTES]] = b"".join(pack_prefixes)
        data = msgspec.msgpack.encode(rows)
        path = f"{PACKS_DIRECTORY}/{map_number}-{sha256(data).hex()}.map"
        self._content.backend.put_file(path, [data])

    def _read_rows(self, after_number: int) -> PackMapRows:
        backend = self._content.backend
        file_sizes = self._content.index.file_sizes
        rows = PackMapRows()
        map_sizes = {
            name: min(file_sizes[name], MAX_PACK_FILE_BYTES)
            for name in self._iter_map_names(after_number)
        }

        def read_map(name: str) -> bytes:
            return backend.read_range(f"{PACKS_DIRECTORY}/{name}", 0, map_sizes[name])

        for name, data in map_in_threads(read_map, map_sizes.items(), backend.concurrency):
            with suppress(ValueError):
                if name.endswith(f"{sha256(data).hex()}.map"):
                    rows = _decoder.decode(data) | rows
        return rows

    def _iter_map_names(self, after_number: int) -> Iterator[str]:
        map_number = self._last_number
        while map_number > after_number:
            yield from self._names_by_number.get(map_number, [])[:_MAX_MAPS_PER_NUMBER]
            map_number &= map_number - 1
