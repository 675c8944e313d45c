"""Recipes, which describe how to rebuild a split file from its parts.

Two tars of nearly the same tree differ in the mtime and checksum of every header. Those columns are
extracted as volatile bytes, and segment boundaries are content-defined, so the tars share most
segments, which are stored once. A member may also start with volatile bytes: its volatile prefix.
"""

from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec

from forgestore.base.digest import Digest, format_digest
from forgestore.errors import make_corruption_error
from forgestore.fs.tar.splitter import BLOCK_SIZE, VOLATILE_COLUMNS

_SEGMENTS_PER_VOLATILE_BLOCK = 64
_MIN_SEGMENT_PARTS = 8
_MAX_SEGMENT_PARTS = 1024
_MAX_INLINE_BYTES = 1 << 20
_BOUNDARY_THRESHOLD = 4  # a digest's first byte is below this 1 time in 64
_ZERO_PADDINGS = [bytes(padding_length) for padding_length in range(BLOCK_SIZE)]
_NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]


class Recipe(msgspec.Struct, frozen=True, array_like=True):
    """A file as a concatenation of `segments`, whose volatile bytes are in `volatile_blocks`."""

    digest: Digest
    size: int
    segments: list[Digest]
    volatile_blocks: list[Digest]


class SegmentPart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A reference to an object.

    Inline bytes and a volatile prefix precede it, and zero padding follows it.
    """

    inline_length: _NonNegativeInt
    prefix_length: _NonNegativeInt
    digest: Digest
    size: Annotated[int, msgspec.Meta(gt=0)]
    padding_length: Annotated[int, msgspec.Meta(ge=0, lt=BLOCK_SIZE)]


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """A range of a file: its parts, followed by the remaining inline bytes."""

    inline_bytes: bytes
    parts: Annotated[list[SegmentPart], msgspec.Meta(max_length=_MAX_SEGMENT_PARTS)]

    def __post_init__(self) -> None:
        if not (self.parts or self.inline_bytes):
            raise ValueError("the segment is empty")

    @property
    def size(self) -> int:
        part_sizes = [part.prefix_length + part.size + part.padding_length for part in self.parts]
        return len(self.inline_bytes) + sum(part_sizes)

    def iter_ranges(
        self, volatile_bytes: bytes
    ) -> Iterator[tuple[memoryview, bytes, SegmentPart | None, bytes]]:
        """Yield (inline bytes, volatile prefix, part, padding) tuples in file order.

        Raise ValueError if the length of `volatile_bytes` does not match this segment.
        """
        restored_bytes = bytearray(self.inline_bytes)
        block_count = len(self.inline_bytes) // BLOCK_SIZE
        if len(volatile_bytes) < block_count * len(VOLATILE_COLUMNS):
            raise ValueError(
                f"{len(volatile_bytes)} volatile bytes are too few for {block_count} tar blocks"
            )
        blocks_end = block_count * BLOCK_SIZE
        for index, column in enumerate(VOLATILE_COLUMNS if block_count else ()):
            column_bytes = volatile_bytes[index * block_count : (index + 1) * block_count]
            restored_bytes[column:blocks_end:BLOCK_SIZE] = column_bytes
        inline_bytes = memoryview(restored_bytes)
        inline_offset = 0
        prefix_offset = block_count * len(VOLATILE_COLUMNS)
        for part in self.parts:
            yield (
                inline_bytes[inline_offset : inline_offset + part.inline_length],
                volatile_bytes[prefix_offset : prefix_offset + part.prefix_length],
                part,
                _ZERO_PADDINGS[part.padding_length],
            )
            inline_offset += part.inline_length
            prefix_offset += part.prefix_length
        if inline_offset > len(inline_bytes) or prefix_offset != len(volatile_bytes):
            raise ValueError("the segment's inline or volatile bytes do not match its parts")
        yield inline_bytes[inline_offset:], b"", None, b""


_segment_decoder = msgspec.msgpack.Decoder(Segment)


def decode_segment(digest: Digest, data: memoryview) -> Segment:
    try:
        return _segment_decoder.decode(data)
    except ValueError as error:
        reason = f"is not a valid recipe segment: {error}"
        raise make_corruption_error(format_digest(digest), reason) from None


class RecipeBuilder:
    """Builds the recipe of one file. `put_object` stores a segment or a volatile block."""

    def __init__(self, put_object: Callable[[bytes], Digest]) -> None:
        self._put_object = put_object
        self._segments: list[Digest] = []
        self._volatile_blocks: list[Digest] = []
        self._volatile_bytes: list[bytes] = []
        self._inline_bytes = bytearray()
        self._inline_offset = 0
        self._volatile_prefixes = bytearray()
        self._parts: list[SegmentPart] = []

    def add_part(
        self,
        inline_bytes: bytes,
        volatile_prefix: bytes,
        digest: Digest | None,
        size: int,
        padding_length: int,
    ) -> None:
        """Append `inline_bytes`, followed by a part unless `digest` is None."""
        self._inline_bytes += inline_bytes
        end = len(self._inline_bytes)
        if digest:
            inline_length = end - self._inline_offset
            part = SegmentPart(inline_length, len(volatile_prefix), digest, size, padding_length)
            self._parts.append(part)
            self._inline_offset = end
            self._volatile_prefixes += volatile_prefix
            part_count = len(self._parts)
            is_boundary = digest[0] < _BOUNDARY_THRESHOLD and part_count >= _MIN_SEGMENT_PARTS
            if is_boundary or part_count == _MAX_SEGMENT_PARTS:
                self._close_segment()
                return
        if end >= _MAX_INLINE_BYTES:
            self._close_segment()

    def build_recipe(self, digest: Digest, size: int) -> Recipe:
        if self._inline_bytes or self._parts:
            self._close_segment()
        if self._volatile_bytes:
            self._close_volatile_block()
        return Recipe(digest, size, self._segments, self._volatile_blocks)

    def _close_segment(self) -> None:
        inline_bytes = self._inline_bytes
        block_count = len(self._inline_bytes) // BLOCK_SIZE
        blocks_end = block_count * BLOCK_SIZE
        columns = [
            slice(column, blocks_end, BLOCK_SIZE) for column in VOLATILE_COLUMNS if block_count
        ]
        column_bytes = [inline_bytes[column] for column in columns]
        self._volatile_bytes.append(b"".join([*column_bytes, self._volatile_prefixes]))
        zeros = bytearray(block_count)
        for column in columns:
            inline_bytes[column] = zeros
        self._segments.append(self._put_object(msgspec.msgpack.encode((inline_bytes, self._parts))))
        self._inline_bytes = bytearray()
        self._inline_offset = 0
        self._volatile_prefixes = bytearray()
        self._parts = []
        if len(self._volatile_bytes) == _SEGMENTS_PER_VOLATILE_BLOCK:
            self._close_volatile_block()

    def _close_volatile_block(self) -> None:
        self._volatile_blocks.append(self._put_object(msgspec.msgpack.encode(self._volatile_bytes)))
        self._volatile_bytes = []
