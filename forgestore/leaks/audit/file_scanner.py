"""Scan one file for patterns, including all archived and encoded data in it."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

from forgestore.errors import ForgestoreError
from forgestore.fs.random_access import InMemoryFile, RandomAccessFile
from forgestore.image.byte_range import ByteRange
from forgestore.leaks.audit import archives
from forgestore.leaks.audit.decoders import EmbeddedDataDecoder
from forgestore.leaks.audit.matcher import CHUNK_OVERLAP_BYTES, PatternMatcher

MAX_NESTING_DEPTH = 8
BASE_EXPANSION_BYTES = 256 << 20
MAX_EXPANSION_RATIO = 50
CHUNK_BYTES = 16 << 20
_MEMBER_COST_BYTES = 1024
_MAX_REPORTED_FAILURES = 8

type FileHit = tuple[str, set[int], str | None]
"""A path inside a file, the ids of the patterns found there, and the extraction error, if any."""


class _ExpansionLimitError(Exception):
    """Raised when a file exceeds its expansion limit. It aborts the scan at every nesting depth."""


class FileScanner:
    """Scans files recursively, within limits on nesting depth and expanded size."""

    def __init__(self, matcher: PatternMatcher) -> None:
        self._matcher = matcher
        self._decoder = EmbeddedDataDecoder()
        self._hits: list[FileHit] = []
        self._remaining_bytes = 0
        self._failure_count = 0

    def scan_file(self, file: RandomAccessFile | bytes) -> list[FileHit]:
        file_size = len(file) if isinstance(file, bytes) else file.size
        self._hits = []
        self._remaining_bytes = BASE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * file_size
        self._failure_count = 0
        try:
            self._scan_content(file, "", 0)
        except _ExpansionLimitError:
            reason = f"the file expands to more than {MAX_EXPANSION_RATIO} times its size"
            self._hits.append(("", set(), reason))
        return self._hits

    def _scan_content(self, file: RandomAccessFile | bytes, inner_path: str, depth: int) -> None:
        if not isinstance(file, bytes) and file.size <= CHUNK_BYTES:
            file = file.pread(0, CHUNK_BYTES)
        if isinstance(file, bytes):
            header = file
            content_size = len(file)
        else:
            header = file.pread(0, 512)
            content_size = file.size
        pattern_ids = self._matcher.match_bytecode(header)
        format_name = archives.detect_format(header)
        if ids_by_digest := self._matcher.digest_patterns_by_size.get(content_size):
            pattern_ids.update(
                pattern_id
                for digest, pattern_id in ids_by_digest.items()
                if digest == compute_digest(file)
            )
        is_extracted = format_name and self._scan_archive(format_name, file, inner_path, depth)
        if not is_extracted or format_name == "zlib":  # any file may start with zlib's two bytes
            for chunk_index, chunk in enumerate(_read_chunks(file, CHUNK_OVERLAP_BYTES)):
                pattern_ids |= self._matcher.match_lines(chunk)
                decoded_ranges = self._decoder.decode_chunk(chunk, is_first_chunk=not chunk_index)
                for encoding, data in decoded_ranges:
                    if self._check_depth(inner_path, depth):
                        self._scan_content(data, _join_inner_path(inner_path, encoding), depth + 1)
        if pattern_ids:
            self._hits.append((inner_path, pattern_ids, None))

    def _scan_archive(
        self, format_name: str, file: RandomAccessFile | bytes, inner_path: str, depth: int
    ) -> bool:
        """Scan the members of an archive, and return whether all of them could be extracted."""
        if not self._check_depth(inner_path, depth):
            return False
        archive = InMemoryFile(file) if isinstance(file, bytes) else file
        members = archives.extract_members(format_name, archive)
        previous_failure_count = self._failure_count
        while member := self._read_next(members, inner_path):
            name, content = member
            member_path = _join_inner_path(inner_path, name)
            extracted_size = len(content) if isinstance(content, bytes) else 0
            self._consume_budget(_MEMBER_COST_BYTES + extracted_size)
            if isinstance(content, Exception):
                self._record_failure(member_path, content)
            elif isinstance(content, RandomAccessFile | bytes):
                self._scan_content(content, member_path, depth + 1)
            else:
                with ExitStack() as exit_stack:
                    buffered_content = self._buffer_chunks(content, member_path, exit_stack)
                    self._scan_content(buffered_content, member_path, depth + 1)
        return self._failure_count == previous_failure_count

    def _buffer_chunks(
        self, chunks: Iterator[bytes], inner_path: str, exit_stack: ExitStack
    ) -> RandomAccessFile | bytes:
        """Return the data in `chunks` up to the first error, so that it is still scanned."""
        pending_chunks = list[bytes]()
        buffered_size = 0
        temp_file = None
        while (chunk := self._read_next(chunks, inner_path)) is not None:
            self._consume_budget(len(chunk))
            pending_chunks.append(chunk)
            buffered_size += len(chunk)
            if buffered_size > CHUNK_BYTES:
                temp_file = temp_file or exit_stack.enter_context(_create_temp_file())
                temp_file.writelines(pending_chunks)
                temp_file.flush()
                pending_chunks.clear()
        if temp_file is None:
            return b"".join(pending_chunks)
        return exit_stack.enter_context(ByteRange.from_paths(inner_path, [temp_file.name]).open())

    def _read_next[T](self, iterator: Iterator[T], inner_path: str) -> T | None:
        try:
            return next(iterator, None)
        except ForgestoreError:
            raise  # the store is corrupt
        except Exception as error:  # noqa: BLE001 (each decoder raises its own exception types)
            self._record_failure(inner_path, error)
            return None

    def _check_depth(self, inner_path: str, depth: int) -> bool:
        """Return whether `depth` is below the limit. If it is not, record a failure."""
        if depth >= MAX_NESTING_DEPTH:
            error = ValueError(f"the nesting depth exceeds {MAX_NESTING_DEPTH}")
            self._record_failure(inner_path, error)
        return depth < MAX_NESTING_DEPTH

    def _record_failure(self, inner_path: str, error: Exception) -> None:
        self._failure_count += 1
        if self._failure_count <= _MAX_REPORTED_FAILURES:
            self._hits.append((inner_path, set(), str(error) or type(error).__name__))

    def _consume_budget(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise _ExpansionLimitError


def _create_temp_file() -> IO[bytes]:
    return tempfile.NamedTemporaryFile(prefix="forgestore-")


def compute_digest(file: RandomAccessFile | bytes) -> bytes:
    hasher = hashlib.sha256()
    for chunk in _read_chunks(file, 0):
        hasher.update(chunk)
    return hasher.digest()


def _read_chunks(file: RandomAccessFile | bytes, overlap: int) -> Iterator[bytes]:
    if isinstance(file, bytes):
        return iter([file])
    offsets = range(0, file.size, CHUNK_BYTES)
    return (file.pread(offset, CHUNK_BYTES + overlap) for offset in offsets)


def _join_inner_path(inner_path: str, name: str) -> str:
    return f"{inner_path} > {name}" if inner_path and name else inner_path or name
