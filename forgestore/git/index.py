"""Read and write git's index (gitformat-index): versions 2 to 4, regular, split or sparse.

dulwich cannot read split or sparse indexes, and misreads long paths.
"""

import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from forgestore.git.objects import MODE_BITS, NameBudget, ObjectFormat
from forgestore.git.pack_format import decode_offset_varint

_STAT_DATA_SIZE = 40
_MODE_SLICE = slice(24, 28)
_EXTENDED_FLAG = 0x4000
_NAME_MASK = 0xFFF
_STAGE_MASK = 0x3000
_INTENT_TO_ADD = 0x2000


class GitIndexEntry(NamedTuple):
    """An index entry. `stat_data` is the file's cached stat fields, which include its mode."""

    path: bytes
    id: bytes
    stat_data: bytes
    flags: int = 0
    extended_flags: int = 0

    @classmethod
    def from_mode(cls, path: bytes, mode: int, object_id: bytes) -> GitIndexEntry:
        """Create an entry with zeroed stat data, which makes git compare the file's content."""
        stat_data = (bytes(_MODE_SLICE.start) + mode.to_bytes(4)).ljust(_STAT_DATA_SIZE, b"\0")
        return cls(path, object_id, stat_data)

    @property
    def mode(self) -> int:
        return int.from_bytes(self.stat_data[_MODE_SLICE]) & MODE_BITS

    @property
    def stage(self) -> int:
        return self.flags & _STAGE_MASK

    @property
    def is_intent_to_add(self) -> bool:
        return bool(self.extended_flags & _INTENT_TO_ADD)


def decode_git_index(
    data: bytes, object_format: ObjectFormat, read_shared_index: Callable[[bytes], bytes]
) -> list[GitIndexEntry]:
    """Decode a git index into its entries, or raise ValueError.

    `read_shared_index` loads the base of a split index.
    """
    entries, link_extension = _decode_index_file(data, object_format)
    shared_id = link_extension[: object_format.id_size]
    if not any(shared_id):
        return entries
    base_entries, _ = _decode_index_file(read_shared_index(shared_id), object_format)
    deleted_indexes, offset = _decode_bitmap(
        link_extension, object_format.id_size, len(base_entries)
    )
    replaced_indexes, _ = _decode_bitmap(link_extension, offset, len(base_entries))
    for entry_index, entry in zip(replaced_indexes, entries[: len(replaced_indexes)], strict=True):
        base_entries[entry_index] = entry._replace(path=base_entries[entry_index].path)
    deleted_index_set = set(deleted_indexes)
    retained_entries = [
        entry
        for entry_index, entry in enumerate(base_entries)
        if entry_index not in deleted_index_set
    ]
    added_entries = entries[len(replaced_indexes) :]
    merged_entries = {
        (entry.path, entry.stage): entry for entry in retained_entries + added_entries
    }
    return [merged_entries[key] for key in sorted(merged_entries)]


def encode_git_index(entries: Sequence[GitIndexEntry], object_format: ObjectFormat) -> bytes:
    """Encode `entries` as a git index, without the cache and undo extensions.

    Those extensions may reference deleted objects.
    """
    version = 3 if any(entry.extended_flags for entry in entries) else 2
    chunks = [b"DIRC" + struct.pack(">II", version, len(entries))]
    for path, object_id, stat_data, flags, extended_flags in entries:
        flags |= min(len(path), _NAME_MASK) | (_EXTENDED_FLAG if extended_flags else 0)
        extended_field = extended_flags.to_bytes(2) if extended_flags else b""
        row = stat_data + object_id + flags.to_bytes(2) + extended_field + path
        chunks += row, bytes(8 - len(row) % 8)
    if any(stat.S_ISDIR(entry.mode) for entry in entries):
        chunks.append(b"sdir" + bytes(4))
    body = b"".join(chunks)
    return body + object_format.hash(body).digest()


def _decode_index_file(
    data: bytes, object_format: ObjectFormat
) -> tuple[list[GitIndexEntry], bytes]:
    version = int.from_bytes(data[4:8])
    entry_count = int.from_bytes(data[8:12])
    if not data.startswith(b"DIRC") or version not in (2, 3, 4):
        raise ValueError(f"the index has unsupported signature {data[:4]!r} or version {version}")
    # index.skipHash writes zeros.
    if any(data[-object_format.id_size :]) and not object_format.is_checksum_valid(data):
        raise ValueError("the index does not match its checksum")
    row_struct = struct.Struct(f">{_STAT_DATA_SIZE}s{object_format.id_size}sH")
    entries = []
    path = b""
    offset = 12
    budget = NameBudget("the index")
    for _ in range(entry_count):
        stat_data, object_id, flags = row_struct.unpack_from(data, offset)
        start = offset + row_struct.size
        extended_flags = 0
        if flags & _EXTENDED_FLAG:
            extended_flags = int.from_bytes(data[start : start + 2])
            start += 2
        strip_length = len(path)
        if version == 4:  # paths are prefix-compressed
            strip_length, start = decode_offset_varint(data, start)
        end = data.index(0, start)
        path = budget.consume_name(path[: len(path) - strip_length] + data[start:end])
        offset = end + (1 if version == 4 else 8 - (end - offset) % 8)
        flags &= ~(_EXTENDED_FLAG | _NAME_MASK)
        entries.append(GitIndexEntry(path, object_id, stat_data, flags, extended_flags))
    extensions = dict(_iter_extensions(data[offset : -object_format.id_size]))
    for name in extensions.keys() - {b"link", b"sdir"}:
        if not name[:1].isupper():  # optional extensions start with an uppercase letter
            raise ValueError(f"the index requires the unsupported extension {name!r}")
    return entries, extensions.get(b"link", b"")


def _iter_extensions(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while offset < len(data):
        name, size = struct.unpack_from(">4sI", data, offset)
        yield name, data[offset + 8 : offset + 8 + size]
        offset += 8 + size


def _decode_bitmap(data: bytes, offset: int, max_bits: int) -> tuple[list[int], int]:
    """Return the indexes of the set bits in the EWAH bitmap at `offset`, and its end offset."""
    if offset == len(data):
        return [], offset
    _, word_count = struct.unpack_from(">II", data, offset)
    words = iter(struct.unpack_from(f">{word_count}Q", data, offset + 8))
    set_bit_indexes = list[int]()
    bit_index = 0
    for marker in words:
        run_length = 64 * (marker >> 1 & 0xFFFFFFFF)
        if marker & 1:
            set_bit_indexes += range(bit_index, min(bit_index + run_length, max_bits))
        bit_index += run_length
        for _, word in zip(range(marker >> 33), words, strict=False):
            set_bit_indexes += [bit_index + bit for bit in range(64) if word >> bit & 1]
            bit_index += 64
    return set_bit_indexes, offset + 12 + 8 * word_count
