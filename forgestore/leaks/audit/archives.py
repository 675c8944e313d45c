"""Detect archives and compressed streams by their magic bytes, and extract their contents."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from isal import isal_zlib

from forgestore.fs.random_access import FileSlice, RandomAccessFile
from forgestore.fs.tar import members
from forgestore.git import pack_format

GIT_OBJECT_PREFIX = "git object"
"""The prefix of the name of every member that is a git object."""

type ExtractedMember = tuple[str, RandomAccessFile | Iterator[bytes] | bytes | Exception]
"""A member's name, and its content (a file, chunks or bytes) or the extraction error."""

_ZLIB_ERROR: Any = isal_zlib.error
_CHUNK_BYTES = 1 << 20
# The largest inputs that cannot decompress to more than 16 MiB.
_ZLIB_INPUT_BYTES = 1 << 14
_ZSTD_INPUT_BYTES = 1 << 9
_MAX_PACK_BYTES = 256 << 20
_MAX_OBJECT_BYTES = 64 << 20
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<lzma>\x5d\0\0[\0\x80\x40\x20\x10].(?:\xff{8}|.{4}\0{4})\0)|(?P<bzip2>BZh[1-9]1AY&SY)"
    rb"|(?P<zlib>\x78[\x01\x5e\x9c\xda])|(?P<zip>PK\x03\x04|JM\x01\0PK\x03\x04|#![^\n]{0,200}\nPK\x03\x04)"
    rb"|(?P<deb>!<arch>\ndebian-binary)|(?P<pack>PACK\0\0\0[\2\3]|# v[23] git bundle\n)"
    rb"|(?P<unsupported>7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|\x04\x22\x4d\x18|hsqs|\xed\xab\xee\xdb"
    rb"|LZIP\x01|\x1f\x9d\x90|\x89LZO\0|MSCF\0\0\0\0|Salted__|age-encryption\.org/"
    rb"|-----BEGIN PGP MESSAGE)"
    rb"|(?P<tar>.{257}ustar)",
    re.DOTALL,
)


def detect_format(header: bytes) -> str | None:
    match = _MAGIC.match(header)
    return match.lastgroup if match else None


def extract_members(format_name: str, file: RandomAccessFile) -> Iterator[ExtractedMember]:
    """Yield the members of `file`, whose format is `format_name`.

    Each decoder has its own exception types. They can be raised by this generator or by a
    member's chunk iterator.
    """
    if format_name == "unsupported":
        raise ValueError("the file is encrypted or has an unsupported archive format")
    if extractor := _EXTRACTORS.get(format_name):
        yield from extractor(file)
    elif format_name == "zlib":
        yield from _extract_zlib(file)
    else:
        yield "", _decompress_stream(format_name, file)


def _decompress_stream(format_name: str, file: RandomAccessFile) -> Iterator[bytes]:
    if format_name == "gzip":
        return _decompress_frames(partial(isal_zlib.decompressobj, 31), file, _ZLIB_INPUT_BYTES)
    if format_name == "zstd":
        import zstandard

        create_decompressor = zstandard.ZstdDecompressor().decompressobj
        return _decompress_frames(create_decompressor, file, _ZSTD_INPUT_BYTES)
    import bz2
    import lzma

    source: Any = FileSlice(file, 0, file.size)
    return _read_chunks(bz2.open(source) if format_name == "bzip2" else lzma.open(source))


def _decompress_frames(
    create_decompressor: Callable[[], Any], file: RandomAccessFile, input_size: int
) -> Iterator[bytes]:
    """Decompress concatenated frames, and raise ValueError if the last one is truncated.

    The libraries' own readers either discard the data before a truncation or do not report it.
    """
    decompressor = None
    for chunk_offset in range(0, file.size, _CHUNK_BYTES):
        chunk = file.pread(chunk_offset, _CHUNK_BYTES)
        for offset in range(0, len(chunk), input_size):
            data = chunk[offset : offset + input_size]
            # Frames may be padded with zeros.
            while data := data if decompressor else data.lstrip(b"\0"):
                decompressor = decompressor or create_decompressor()
                yield decompressor.decompress(data)
                if not decompressor.eof:
                    break
                data = decompressor.unused_data
                decompressor = None
    if decompressor:
        raise ValueError("the compressed stream is truncated")


def _read_chunks(stream: Any) -> Iterator[bytes]:
    return iter(partial(stream.read1, _CHUNK_BYTES), b"")


def _extract_zlib(file: RandomAccessFile) -> Iterator[ExtractedMember]:
    """Yield the content of a zlib stream, or nothing if its first bytes fail to decompress.

    The zlib signature is only two bytes long, so other files can match it by chance.
    """
    try:
        prefix = isal_zlib.decompressobj().decompress(file.pread(0, 1 << 16), 64)
    except _ZLIB_ERROR:
        return
    object_header = re.match(rb"(?:blob|commit|tree|tag) [0-9]+\0", prefix)

    def decompress_chunks() -> Iterator[bytes]:
        decompressor = isal_zlib.decompressobj()
        header_size = object_header.end() if object_header else 0
        for offset in range(0, file.size, _ZLIB_INPUT_BYTES):
            data = decompressor.decompress(file.pread(offset, _ZLIB_INPUT_BYTES))
            yield data if offset else data[header_size:]
            if decompressor.eof:
                return

    yield GIT_OBJECT_PREFIX if object_header else "", decompress_chunks()


def _extract_tar(file: RandomAccessFile) -> Iterator[ExtractedMember]:
    end = 0
    for member in members.iter_members(file, require_end_marker=False):
        end = member.end
        if member.size:
            yield member.name, FileSlice(file, member.data_offset, member.size)
    padding = file.pread(end, _CHUNK_BYTES)
    end += len(padding) - len(padding.lstrip(b"\0"))
    if end < file.size:
        yield "trailing data", FileSlice(file, end, file.size - end)


def _extract_zip(file: RandomAccessFile) -> Iterator[ExtractedMember]:
    import zipfile

    with zipfile.ZipFile(io.BufferedReader(FileSlice(file, 0, file.size))) as archive:
        for member in archive.infolist():
            try:
                yield member.filename, _read_chunks(archive.open(member))
            except (RuntimeError, zipfile.BadZipFile) as error:  # encrypted, or unsupported method
                yield member.filename, ValueError(str(error).rpartition("> ")[2])


def _extract_deb(file: RandomAccessFile) -> Iterator[ExtractedMember]:
    offset = len(b"!<arch>\n")
    while header := file.pread(offset, 60):
        member_size = abs(int(header[48:58]))
        yield header[:16].decode().strip(), FileSlice(file, offset + 60, member_size)
        offset += 60 + member_size + member_size % 2


def _extract_pack(file: RandomAccessFile) -> Iterator[ExtractedMember]:
    """Yield the objects of a git pack that has no index, such as the pack in a bundle.

    A thin pack's deltas cannot be resolved, but the bytes that they insert are still yielded.
    """
    from dulwich.object_format import SHA1, SHA256
    from dulwich.pack import PackData, UnpackedObjectIterator

    header = file.pread(0, _CHUNK_BYTES)
    pack_offset = header.index(b"PACK\0\0\0")
    object_format = SHA256 if b"@object-format=sha256" in header[:pack_offset] else SHA1
    data = file.pread(pack_offset, min(file.size, _MAX_PACK_BYTES))
    entries = pack_format.iter_pack_entries(data, object_format.oid_length, _MAX_OBJECT_BYTES)
    yield from ((GIT_OBJECT_PREFIX, content) for _, content in entries)
    source: Any = io.BytesIO(data)
    with PackData.from_file(source, object_format, len(data)) as pack:
        for unpacked in UnpackedObjectIterator.for_pack_data(pack):
            if unpacked.delta_base is not None:
                yield GIT_OBJECT_PREFIX, b"".join(unpacked.obj_chunks or ())


_EXTRACTORS: dict[str, Callable[[RandomAccessFile], Iterator[ExtractedMember]]] = {
    "tar": _extract_tar,
    "zip": _extract_zip,
    "deb": _extract_deb,
    "pack": _extract_pack,
}
