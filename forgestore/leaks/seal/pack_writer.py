"""Write the retained objects as one pack, copying entries verbatim where possible."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from pathlib import Path
from zlib import compress

from isal.isal_zlib import crc32

from forgestore.base.concurrency import fork_map
from forgestore.git import delta, pack_format
from forgestore.git.object_database import OFFSET_BITS, GitPack, ObjectDatabase, ObjectLocation
from forgestore.git.pack_format import (
    OFFSET_DELTA,
    REF_DELTA,
    encode_entry_header,
    encode_offset_varint,
)

_BATCH_BYTES = 2 << 20
_CRC_BITS = 32
_CRC_MASK = (1 << _CRC_BITS) - 1
_DELTA_SIZE_RANGE = range(1 << 10, 64 << 20)
_MIN_ORPHANS_PER_WORKER = 32
_MAX_LOOKAHEAD_OBJECTS = 20_000
_MAX_DELTA_CHAIN_STEPS = 1000

type _EntryBytes = bytes | memoryview
type _EncodedEntry = tuple[bytes, ObjectLocation | None, bytes]
"""The header, the delta base and the compressed data of a re-encoded entry."""


def write_pack(
    database: ObjectDatabase, retained: set[ObjectLocation], directory: Path
) -> tuple[Path, list[bytes]]:
    """Write a pack and its index to `directory`, and return the pack's path and object ids.

    Entries are copied without being decompressed. This is safe because the checksum of each source
    pack is verified.
    """
    object_format = database.object_format
    temp_path = directory / "tmp_pack"
    header = pack_format.encode_pack_header(len(retained))
    with ThreadPoolExecutor() as executor:
        integrity_checks = executor.map(GitPack.verify_integrity, database.packs)
        # The database lists its ids in sorted runs, so this sort is nearly free.
        locations = database.locations
        object_ids = [
            object_id for object_id, location in locations.items() if location in retained
        ]
        object_ids.sort()
        encoder = _PackEntryEncoder(database, map(locations.__getitem__, object_ids))
        list(integrity_checks)
    hasher = object_format.hash()
    with temp_path.open("xb") as file:
        for batch in chain([header], map(b"".join, encoder.encode_batches())):
            hasher.update(batch)
            file.write(batch)
        file.write(checksum := hasher.digest())
    offsets = [offset_and_crc >> _CRC_BITS for offset_and_crc in encoder.offsets_and_crcs.values()]
    crcs = [offset_and_crc & _CRC_MASK for offset_and_crc in encoder.offsets_and_crcs.values()]
    index = pack_format.GitPackIndex(object_ids, offsets, checksum)
    path = directory / f"pack-{checksum.hex()}.pack"
    path.with_suffix(".idx").write_bytes(pack_format.encode_pack_index(index, crcs, object_format))
    return temp_path.rename(path), object_ids


class _PackEntryEncoder:
    """Encodes the entries of the new pack, in the order of the source packs.

    `offsets_and_crcs` maps each retained location, in the given order, to `offset << 32 | crc`, or
    to 0 if it is not written yet. Lookups in a table this large dominate the cost of an entry, so
    both values share one table.
    """

    def __init__(self, database: ObjectDatabase, retained: Iterable[ObjectLocation]) -> None:
        self._database = database
        self._substitute_bases: dict[ObjectLocation, ObjectLocation] = {}
        self._encoded_entries: dict[ObjectLocation, _EncodedEntry] = {}
        self._cache_miss_count = 0
        self.offsets_and_crcs = dict.fromkeys(retained, 0)

    def encode_batches(self) -> Iterator[list[_EntryBytes]]:
        offsets_and_crcs = self.offsets_and_crcs
        parse_entry = self._database.read_entry_header
        batch = list[_EntryBytes]()
        offset = pack_format.HEADER_SIZE
        flush_offset = _BATCH_BYTES
        for data, location, start, end in self._iter_source_entries():
            object_type, base, size_end, body_start = (
                parse_entry(location) if data else (0, location, 0, 0)
            )
            entry: _EntryBytes
            if base is None or (object_type == REF_DELTA and base in offsets_and_crcs):
                entry = data[start:end]
            elif not (offset_and_crc := offsets_and_crcs.get(base)):
                entry = self._reencode_entry(location, offset)
            elif (distance := offset - (offset_and_crc >> _CRC_BITS)) == location - base < start:
                entry = data[start:end]
            else:
                encoded_distance = encode_offset_varint(distance)
                entry = b"".join((data[start:size_end], encoded_distance, data[body_start:end]))
            offsets_and_crcs[location] = offset << _CRC_BITS | crc32(entry)
            offset += len(entry)
            batch.append(entry)
            if offset >= flush_offset:
                yield batch
                batch = []
                flush_offset = offset + _BATCH_BYTES
        yield batch

    def _iter_source_entries(self) -> Iterator[tuple[_EntryBytes, ObjectLocation, int, int]]:
        """Yield each object's pack data, location, start and end. Loose objects have no data."""
        database = self._database
        retained = self.offsets_and_crcs
        for pack_index, pack in enumerate(database.packs):
            data = pack.data
            first_location = pack_index << OFFSET_BITS
            for start, end in pack.iter_entry_ranges():
                if (location := first_location + start) in retained:
                    yield data, location, start, end
        yield from (
            (b"", location, 0, 0)
            for location in database.get_loose_locations()
            if location in retained
        )

    def _reencode_entry(self, location: ObjectLocation, offset: int) -> bytes:
        """Encode a loose object, or an orphan: a delta whose base is not retained."""
        if location not in self._encoded_entries:
            self._cache_miss_count += 1
            orphan_locations = [location]
            if self._cache_miss_count > _MIN_ORPHANS_PER_WORKER:
                orphan_locations += islice(self._find_orphans(location), _MAX_LOOKAHEAD_OBJECTS)
            delta_jobs = [
                (orphan_location, self._find_delta_base(orphan_location))
                for orphan_location in orphan_locations
            ]
            encode_entries = partial(_encode_entries, self._database)
            for entries in fork_map.map_in_forks(
                encode_entries, delta_jobs, _MIN_ORPHANS_PER_WORKER
            ):
                self._encoded_entries |= entries
        header, base, body = self._encoded_entries.pop(location)
        if base is not None:
            header += encode_offset_varint(offset - (self.offsets_and_crcs[base] >> _CRC_BITS))
        return header + body

    def _find_orphans(self, start_location: ObjectLocation) -> Iterator[ObjectLocation]:
        """Yield the deltas after `start_location` whose base is not retained (orphans).

        This scan saves time only if there are many orphans, as after an aggressive repack.
        """
        database = self._database
        retained = self.offsets_and_crcs
        if start_location >= database.first_loose_location:
            return
        for location in sorted(retained):
            if start_location < location < database.first_loose_location:
                base = database.read_entry_header(location)[1]
                if base is not None and base not in retained:
                    yield location

    def _find_delta_base(self, location: ObjectLocation) -> ObjectLocation | None:
        """Return the nearest preceding object on the delta chain of `location`, or a sibling."""
        chain_location: ObjectLocation | None = location
        for _ in range(_MAX_DELTA_CHAIN_STEPS):
            if chain_location is None or chain_location >= self._database.first_loose_location:
                break
            chain_location = self._database.read_entry_header(chain_location)[1]
            if chain_location is not None:
                candidate = chain_location
                if candidate not in self.offsets_and_crcs:
                    candidate = self._substitute_bases.setdefault(chain_location, location)
                if candidate != location:
                    return candidate if candidate < location else None
        return None


def _encode_entries(
    database: ObjectDatabase,
    delta_jobs: Sequence[tuple[ObjectLocation, ObjectLocation | None]],
) -> dict[ObjectLocation, _EncodedEntry]:
    """Encode each object, as a delta against its new base where possible.

    Storing all orphans without deltas would make a pack a third larger.
    """
    entries: dict[ObjectLocation, _EncodedEntry] = {}
    for location, base_location in delta_jobs:
        object_type, data = database.read_at_location(location)
        if database.locations.get(database.object_format.compute_id(object_type, data)) != location:
            raise ValueError("the content of an object does not match its id")
        if base_location is not None and len(data) in _DELTA_SIZE_RANGE:
            base = database.read_at_location(base_location)[1]
            if delta_data := delta.compute_verified_delta(base, data, object_type):
                header = encode_entry_header(OFFSET_DELTA, len(delta_data))
                entries[location] = header, base_location, compress(delta_data)
                continue
        entries[location] = encode_entry_header(object_type, len(data)), None, compress(data)
    return entries
