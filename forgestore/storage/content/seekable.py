"""Read any byte range of a split file without rebuilding the entire file."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import accumulate

from forgestore.base.digest import format_digest
from forgestore.errors import make_corruption_error
from forgestore.fs.random_access import RandomAccessFile
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.recipe import Recipe, SegmentPart

type _Chunk = bytes | memoryview | SegmentPart


class SplitFile(RandomAccessFile):
    """A random-access view of a split file, which verifies each object when it is read."""

    def __init__(self, content: ContentReader, recipe: Recipe) -> None:
        super().__init__(recipe.size)
        self._content = content
        self._recipe = recipe
        self._volatile_bytes = list(content.iter_volatile_bytes(recipe))
        sizes = (content.read_segment(digest).size for digest in recipe.segments)
        self._segment_offsets = list(accumulate(sizes, initial=0))
        if self._segment_offsets[-1] != recipe.size:
            reason = "does not match its recipe's output"
            raise make_corruption_error(format_digest(recipe.digest), reason)
        self._get_layout = lru_cache(maxsize=4)(self._compute_layout)
        self._read_part = lru_cache(maxsize=1)(content.read_raw_object)

    def read_at(self, offset: int, buffer: memoryview) -> int:
        data = self._read_chunk(*next(self._iter_chunk_ranges(offset, len(buffer))))
        buffer[: len(data)] = data
        return len(data)

    def pread(self, offset: int, size: int) -> bytes:
        chunk_ranges = self._iter_chunk_ranges(offset, size)
        return b"".join([self._read_chunk(*chunk_range) for chunk_range in chunk_ranges])

    def get_range_key(self, offset: int, size: int) -> Hashable:
        return tuple(
            (chunk.digest, start, end)
            if isinstance(chunk, SegmentPart)
            else bytes(chunk[start:end])
            for chunk, start, end in self._iter_chunk_ranges(offset, size)
        )

    def _read_chunk(self, chunk: _Chunk, start: int, end: int) -> bytes | memoryview:
        data = self._read_part(chunk.digest) if isinstance(chunk, SegmentPart) else chunk
        return data[start:end]

    def _iter_chunk_ranges(self, offset: int, size: int) -> Iterator[tuple[_Chunk, int, int]]:
        """Yield each chunk that overlaps a byte range, with the start and end of the overlap."""
        end_offset = min(offset + size, self.size)
        while offset < end_offset:
            segment_index = bisect_right(self._segment_offsets, offset) - 1
            chunk_offsets, chunks = self._get_layout(segment_index)
            index = bisect_right(chunk_offsets, offset) - 1
            end = min(chunk_offsets[index + 1], end_offset)
            yield chunks[index], offset - chunk_offsets[index], end - chunk_offsets[index]
            offset = end

    def _compute_layout(self, segment_index: int) -> tuple[list[int], list[_Chunk]]:
        segment = self._content.read_segment(self._recipe.segments[segment_index])
        chunks: list[_Chunk] = []
        volatile_bytes = self._volatile_bytes[segment_index]
        for inline_bytes, volatile_prefix, part, padding in segment.iter_ranges(volatile_bytes):
            chunks += (inline_bytes, volatile_prefix, part, padding) if part else (inline_bytes,)
        sizes = (chunk.size if isinstance(chunk, SegmentPart) else len(chunk) for chunk in chunks)
        return list(accumulate(sizes, initial=self._segment_offsets[segment_index])), chunks
