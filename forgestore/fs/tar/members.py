"""List a tar's members the way Go's archive/tar, and therefore every container engine, does.

tarfile trusts declared sizes, stops silently at corruption, and is five times slower.
"""

import io
import posixpath
import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from forgestore.fs.protocol import FileKind, Stat
from forgestore.fs.random_access import FileSlice, RandomAccessFile
from forgestore.fs.tar.header import (
    is_checksum_valid,
    parse_name,
    parse_number,
    parse_pax_records,
    parse_string,
)
from forgestore.fs.tar.splitter import BLOCK_SIZE

FILE, HARD_LINK, SYMLINK, CHARACTER_DEVICE, _BLOCK_DEVICE, DIRECTORY, _FIFO = b"0123456"
_PAX, _PAX_GLOBAL, _LONG_NAME, _LONG_LINK, _SPARSE = b"xgLKS"
_KIND_BY_TYPE_FLAG: dict[int, FileKind] = {
    DIRECTORY: "folder",
    SYMLINK: "link",
    CHARACTER_DEVICE: "device",
    _BLOCK_DEVICE: "device",
    _FIFO: "fifo",
}
_MAX_EXTENSION_BYTES = 1 << 20  # the same limit as Go's
_match_octal_fields = re.compile(rb"(?:[0-7]{7}\0){3}[0-7]{11}\0[0-7]{11}\0").fullmatch


class TarMember(msgspec.Struct, eq=False):
    """A tar member.

    Its headers begin at `start`, its `size` bytes of data at `data_offset`, and the next member at
    `end`.
    """

    file: RandomAccessFile
    name: str
    type: int
    link_target: str
    start: int
    data_offset: int
    size: int
    end: int
    raw_fields: bytes
    """The unparsed mode, uid, gid, size and mtime fields, followed by any device numbers."""
    pax_records: dict[str, str]
    """The PAX records, including GNU long names."""
    path: str = ""
    """The absolute path after unpacking."""
    origin: TarMember | None = None
    """The member that contains the data if this member is a hard link, and otherwise None."""

    @property
    def is_sparse(self) -> bool:
        if self.type == _SPARSE:
            return True
        return any(key.startswith("GNU.sparse.") for key in self.pax_records)

    def stat(self) -> Stat:
        inode = self.origin or self
        fields = inode.raw_fields
        records = inode.pax_records
        file_kind = _KIND_BY_TYPE_FLAG.get(inode.type, "file")
        size = inode.to_tar_info().size if inode.is_sparse else inode.size
        return Stat(
            file_kind,
            parse_number(fields[:8]) & 0o7777,
            int(records.get("uid") or parse_number(fields[8:16])),
            int(records.get("gid") or parse_number(fields[16:24])),
            int(records.get("mtime", "").partition(".")[0] or parse_number(fields[36:48])),
            size if file_kind == "file" else 0,
            inode.link_target if file_kind == "link" else None,
        )

    def open(self) -> IO[bytes] | None:
        inode = self.origin or self
        if inode.type in _KIND_BY_TYPE_FLAG:
            return None
        if inode.is_sparse:
            archive = inode._open_as_archive()
            file: IO[bytes] | None = archive.extractfile(archive.firstmember)
            return file
        return FileSlice(inode.file, inode.data_offset, inode.size)  # type: ignore[return-value]

    def validate_headers(self) -> None:
        """Raise ValueError, as Go would, if a numeric field or the sparse map is invalid."""
        try:
            member_stat = self.stat()
            numeric_fields = member_stat.uid, member_stat.gid, member_stat.mtime, member_stat.size
            if max(map(abs, numeric_fields)) >> 63:
                raise ValueError("uid, gid, mtime or size does not fit in 64 bits")
            if self.is_sparse:
                tar_info = self.to_tar_info()
                data_ranges = tar_info.sparse or [(0, tar_info.size)]
                end = self.start + tar_info.offset_data + sum(size for _, size in data_ranges)
                has_negative_value = min(tar_info.size, *map(min, data_ranges)) < 0
                if has_negative_value or end > self.data_offset + self.size:
                    raise ValueError("its sparse map does not match its data")
        except ValueError as error:
            raise ValueError(f"the member at byte {self.start} is malformed: {error}") from None

    def to_tar_info(self) -> Any:
        """Return the member's `tarfile.TarInfo`, which contains all of its header fields."""
        return self._open_as_archive().firstmember

    def _open_as_archive(self) -> Any:
        """Return a `TarFile` that contains only this member."""
        import tarfile

        source = io.BufferedReader(FileSlice(self.file, self.start, self.end - self.start))
        try:
            return tarfile.TarFile(fileobj=source, encoding="utf-8")
        except (tarfile.TarError, RecursionError, IndexError, OverflowError) as error:
            raise ValueError(f"the headers of {self.name} cannot be read: {error}") from None


def normalize_path(name: str) -> str:
    """Return a member name as an absolute path. `..` cannot escape the root."""
    return posixpath.normpath("/" + name.lstrip("/"))


def iter_members(file: RandomAccessFile, *, require_end_marker: bool) -> Iterator[TarMember]:
    """Yield every member of the tar `file`, or raise ValueError if it is malformed.

    Engines accept layers with no end-of-archive marker.
    """
    read = file.pread
    start = 0
    offset = 0
    records: dict[str, str] = {}
    while (header := read(offset, BLOCK_SIZE)).strip(b"\0"):
        if len(header) < BLOCK_SIZE or not is_checksum_valid(header):
            raise ValueError(f"expected a tar header or an end-of-archive marker at byte {offset}")
        type_flag = header[156]
        data_offset = offset + BLOCK_SIZE
        is_extension = type_flag in (_PAX, _PAX_GLOBAL, _LONG_NAME, _LONG_LINK)
        size = parse_number(header[124:136])
        if records and not is_extension:
            size = int(records.get("size") or size)
        if size < 0:
            raise ValueError(f"header at byte {offset} declares the negative size {size}")
        if is_extension and size > _MAX_EXTENSION_BYTES:
            limit = f"the limit of {_MAX_EXTENSION_BYTES >> 20} MiB"
            raise ValueError(
                f"extended header at byte {offset} declares {size} bytes, past {limit}"
            )
        if HARD_LINK <= type_flag <= _FIFO:
            size = 0
        elif type_flag == _SPARSE:
            is_extended = header[482]
            while is_extended:
                is_extended = any(read(data_offset + 504, 1))
                data_offset += BLOCK_SIZE
        if data_offset + size > file.size:
            raise ValueError(f"the tar is truncated inside the member at byte {offset}")
        offset = data_offset + size + -size % BLOCK_SIZE
        if type_flag == _PAX_GLOBAL:  # Go ignores global PAX records
            start = offset
            records = {}
        elif type_flag == _PAX:
            records |= parse_pax_records(read(data_offset, size))
        elif is_extension:
            key = "path" if type_flag == _LONG_NAME else "linkpath"
            records[key] = parse_string(read(data_offset, size))
        else:
            name = records.get("GNU.sparse.name") or records.get("path") or parse_name(header)
            link = records.get("linkpath") or (parse_string(header[157:257]) if header[157] else "")
            if "\0" in name or "\0" in link:
                raise ValueError(f"the member at byte {start} has a NUL in a name")
            type_flag = type_flag or (DIRECTORY if name.endswith("/") else FILE)
            fields = header[100:148] + (header[329:345] if type_flag == CHARACTER_DEVICE else b"")
            member = TarMember(
                file, name, type_flag, link, start, data_offset, size, offset, fields, records
            )
            if records or type_flag == _SPARSE or not _match_octal_fields(fields, 0, 48):
                member.validate_headers()
            yield member
            start = offset
            records = {}
    if require_end_marker and len(header) < BLOCK_SIZE:
        raise ValueError(f"expected a tar header or an end-of-archive marker at byte {offset}")


def is_null_device(member: TarMember) -> bool:
    major = member.raw_fields[48:56]
    minor = member.raw_fields[56:]
    return member.type == CHARACTER_DEVICE and not (parse_number(major) or parse_number(minor))
