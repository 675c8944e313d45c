"""The index file format: a sorted table of the location of each object in one or more packs."""

import hashlib
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from mmap import mmap
from typing import NamedTuple

from forgestore.errors import check_format_version
from forgestore.storage.content.frame import ObjectKey

FORMAT_VERSION = 1
_MAGIC = b"FSINDEX\n"
_HEADER = struct.Struct(">8sIIII")  # magic, format version, and pack, frame and record counts
_PACK_ROW = struct.Struct(">32sII")  # SHA-256, pack size, index size
_FRAME_ROW = struct.Struct(">IIIIH?")  # pack, offset, length, CRC-32, object count, is_metadata
_RECORD = struct.Struct(">32sIH")  # key, frame, slot
_RECORD_LOCATION = struct.Struct(">32xIH")
_RAW_RECORD = struct.Struct(f"{_RECORD.size}s")
_BUCKET_BOUNDS = struct.Struct(">II")
_CHECKSUM_BYTES = 32
_MAX_IN_MEMORY_RECORDS = 200_000


class FrameInfo(NamedTuple):
    """The location of a frame. A metadata frame contains listings and recipes, but no file data."""

    pack: str
    offset: int
    length: int
    crc: int
    object_count: int
    is_metadata: bool


class PackSizes(NamedTuple):
    """The expected sizes of a pack file and its index file."""

    pack_bytes: int
    index_bytes: int


type SlotLocation = tuple[FrameInfo, int]
"""A frame, and the slot of an object in it."""


class IndexTable:
    """One index file, queried without decoding it fully."""

    def __init__(self, data: bytes | mmap) -> None:
        """Parse the header. Raise ValueError if the checksum or the size is invalid."""
        with memoryview(data) as view:
            body = view[:-_CHECKSUM_BYTES]
            checksum = view[-_CHECKSUM_BYTES:]
            if len(body) < _HEADER.size or hashlib.sha256(body).digest() != checksum:
                raise ValueError("does not match its checksum")
        magic, version, pack_count, self._frame_count, self.record_count = _HEADER.unpack_from(data)
        check_format_version("an index", version, FORMAT_VERSION)
        self._data = data
        self._bucket_shift = _compute_bucket_shift(self.record_count)
        self._frames_offset = _HEADER.size + pack_count * _PACK_ROW.size
        self._records_offset = self._frames_offset + self._frame_count * _FRAME_ROW.size
        self._fanout_offset = self._records_offset + self.record_count * _RECORD.size
        expected_size = _compute_table_size(pack_count, self._frame_count, self.record_count)
        if magic != _MAGIC or len(data) != expected_size:
            raise ValueError("is not an index")
        rows = list(_PACK_ROW.iter_unpack(data[_HEADER.size : self._frames_offset]))
        self._pack_names = [name.hex() for name, _, _ in rows]
        self.packs = {name.hex(): PackSizes(*sizes) for name, *sizes in rows}
        self._frame_cache: dict[int, FrameInfo] = {}

    def find_location(self, key: ObjectKey) -> SlotLocation | None:
        data = self._data
        start = self._records_offset
        bucket = int.from_bytes(key[:4]) >> self._bucket_shift
        first_record, end_record = _BUCKET_BOUNDS.unpack_from(
            data, self._fanout_offset + 4 * bucket
        )
        offset = data.find(
            key, start + first_record * _RECORD.size, start + end_record * _RECORD.size
        )
        if offset < 0 or (offset - start) % _RECORD.size:
            return None
        frame_index, slot = _RECORD_LOCATION.unpack_from(data, offset)
        return self._frame_cache.get(frame_index) or self._decode_frame(frame_index), slot

    def __iter__(self) -> Iterator[tuple[ObjectKey, FrameInfo]]:
        for key, frame_index, _ in self._iter_records(0, self.record_count):
            yield key, self._frame_cache.get(frame_index) or self._decode_frame(frame_index)

    def list_frames(self) -> list[FrameInfo]:
        return [self._decode_frame(frame_index) for frame_index in range(self._frame_count)]

    def validate_records(self) -> None:
        """Raise ValueError unless offsets are in bounds and records sorted, as lookups assume."""
        rows = list(_FRAME_ROW.iter_unpack(self._data[self._frames_offset : self._records_offset]))
        pack_sizes = [self.packs[name].pack_bytes for name in self._pack_names]
        for pack_index, offset, length, *_ in rows:
            if pack_index >= len(pack_sizes) or offset + length > pack_sizes[pack_index]:
                raise ValueError("references a frame outside its pack")
        object_counts = [row[4] for row in rows]
        body = self._data[self._records_offset : self._fanout_offset]
        for frame_index, slot in _RECORD_LOCATION.iter_unpack(body):
            if frame_index >= len(rows) or slot >= object_counts[frame_index]:
                raise ValueError("references an object outside its frames")
        records = [record for (record,) in _RAW_RECORD.iter_unpack(body)]
        bucket_starts = _find_bucket_starts(records, self._bucket_shift, 0, 1 << 32)
        expected_fanout = _encode_fanout(bucket_starts, self.record_count)
        stored_fanout = self._data[self._fanout_offset : -_CHECKSUM_BYTES]
        if records != sorted(records) or stored_fanout != expected_fanout:
            raise ValueError("has unsorted records or an invalid fan-out table")

    def _decode_frame(self, frame_index: int) -> FrameInfo:
        offset = self._frames_offset + frame_index * _FRAME_ROW.size
        pack_index, *fields = _FRAME_ROW.unpack_from(self._data, offset)
        frame = self._frame_cache[frame_index] = FrameInfo(self._pack_names[pack_index], *fields)
        return frame

    def _iter_records(
        self, first_record: int, end_record: int
    ) -> Iterator[tuple[ObjectKey, int, int]]:
        start = self._records_offset + first_record * _RECORD.size
        end = self._records_offset + end_record * _RECORD.size
        return _RECORD.iter_unpack(self._data[start:end])

    def _find_first_record(self, prefix: int) -> int:
        """Return the index of the first record whose key's first byte is at least `prefix`."""
        record_offsets = range(self._records_offset, self._fanout_offset, _RECORD.size)
        return bisect_left(record_offsets, prefix, key=lambda offset: self._data[offset])


def encode_index(
    pack_size: int, frames: Sequence[FrameInfo], keys: Sequence[Sequence[ObjectKey]]
) -> bytes:
    """Encode the index of one pack of `pack_size` bytes. `keys` lists the keys of each frame."""
    records = [
        _RECORD.pack(key, frame_index, slot)
        for frame_index, frame_keys in enumerate(keys)
        for slot, key in enumerate(frame_keys)
    ]
    index_size = _compute_table_size(1, len(frames), len(records))
    packs = {frames[0].pack: PackSizes(pack_size, index_size)}
    return b"".join(_encode_table(packs, frames, len(records), 256, lambda _: records))


def merge_tables(tables: Sequence[IndexTable]) -> Iterator[bytes]:
    """Yield the chunks of a table that merges `tables`, keeping only one key range in memory."""
    packs = {name: size for table in tables for name, size in table.packs.items()}
    frames = [frame for table in tables for frame in table.list_frames()]
    frame_bases = accumulate((table._frame_count for table in tables), initial=0)
    sources = list(zip(tables, frame_bases, strict=False))
    record_count = sum(table.record_count for table in tables)
    step = 256 if record_count < _MAX_IN_MEMORY_RECORDS else 4

    def collect_records(prefix: int) -> list[bytes]:
        return [
            _RECORD.pack(key, frame_base + frame_index, slot)
            for table, frame_base in sources
            for key, frame_index, slot in table._iter_records(
                table._find_first_record(prefix), table._find_first_record(prefix + step)
            )
        ]

    return _encode_table(packs, frames, record_count, step, collect_records)


def _encode_table(
    packs: dict[str, PackSizes],
    frames: Sequence[FrameInfo],
    record_count: int,
    step: int,
    collect_records: Callable[[int], list[bytes]],
) -> Iterator[bytes]:
    """Yield a table's sections and its checksum.

    `collect_records(prefix)` returns the records whose first byte is in
    `range(prefix, prefix + step)`.
    """

    def iter_sections() -> Iterator[bytes]:
        pack_indexes = {name: pack_index for pack_index, name in enumerate(packs)}
        yield _HEADER.pack(_MAGIC, FORMAT_VERSION, len(packs), len(frames), record_count)
        yield b"".join(_PACK_ROW.pack(bytes.fromhex(name), *sizes) for name, sizes in packs.items())
        yield b"".join(_FRAME_ROW.pack(pack_indexes[frame.pack], *frame[1:]) for frame in frames)
        bucket_starts = list[int]()
        records_written = 0
        shift = _compute_bucket_shift(record_count)
        for prefix in range(0, 256, step):
            records = sorted(collect_records(prefix))
            range_starts = _find_bucket_starts(records, shift, prefix << 24, (prefix + step) << 24)
            bucket_starts += [records_written + start for start in range_starts]
            records_written += len(records)
            yield b"".join(records)
        yield _encode_fanout(bucket_starts, record_count)

    hasher = hashlib.sha256()
    for section in iter_sections():
        hasher.update(section)
        yield section
    yield hasher.digest()


def _compute_table_size(pack_count: int, frame_count: int, record_count: int) -> int:
    row_bytes = pack_count * _PACK_ROW.size + frame_count * _FRAME_ROW.size
    record_bytes = record_count * _RECORD.size
    fanout_bytes = 4 * ((1 << (32 - _compute_bucket_shift(record_count))) + 1)
    return _HEADER.size + row_bytes + record_bytes + fanout_bytes + _CHECKSUM_BYTES


def _compute_bucket_shift(record_count: int) -> int:
    """Return the shift that maps a key's first 32 bits to a bucket of about 8 to 16 records."""
    return 32 - (record_count // 16).bit_length()


def _find_bucket_starts(
    records: list[bytes], shift: int, start_prefix: int, end_prefix: int
) -> list[int]:
    """Return the first record index of each bucket from `start_prefix` up to `end_prefix`."""
    return [
        bisect_left(records, prefix.to_bytes(4))
        for prefix in range(start_prefix, end_prefix, 1 << shift)
    ]


def _encode_fanout(bucket_starts: list[int], record_count: int) -> bytes:
    return struct.pack(f">{len(bucket_starts) + 1}I", *bucket_starts, record_count)
