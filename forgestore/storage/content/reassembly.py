"""Concatenate the parts of a recipe, reading each frame about once.

Hashes are not verified here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby, starmap

from forgestore.base.digest import Digest
from forgestore.storage.content.frame import ObjectKey
from forgestore.storage.content.index_format import SlotLocation
from forgestore.storage.content.recipe import Recipe, Segment, decode_segment

_CHUNK_BYTES = 256 << 10  # fits in the CPU cache while it is joined, hashed and written
_LOOKAHEAD_BYTES = 32 << 20
_PART_OVERHEAD_BYTES = 200  # memory used by a part, regardless of its size
_MAX_CACHED_FRAMES = 12  # the number that fit in the reader's cache

type _SegmentBatch = list[tuple[Segment, bytes]]
"""Consecutive segments, each with its volatile bytes."""


@dataclass(frozen=True)
class FileAssembler:
    """Rebuilds split files. `load_part` reads any part; `cached_parts` are the parts in memory."""

    find_location: Callable[[ObjectKey], SlotLocation | None]
    load_part: Callable[[Digest], memoryview]
    cached_parts: Mapping[Digest, memoryview]

    def iter_chunks(self, recipe: Recipe, volatile_bytes: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the file that `recipe` describes, or raise ValueError if it is inconsistent."""
        buffers: list[bytes | memoryview] = []
        buffered_bytes = 0
        for batch in self._iter_batches(recipe, volatile_bytes):
            segments = [segment for segment, _ in batch]
            get_part = (self._prefetch_parts(segments) or self.cached_parts).get
            ranges = chain.from_iterable(starmap(Segment.iter_ranges, batch))
            for inline_bytes, volatile_prefix, part, padding in ranges:
                data = (get_part(part.digest) or self.load_part(part.digest)) if part else b""
                if part and len(data) != part.size:
                    raise ValueError(f"a part has {len(data)} bytes, expected {part.size}")
                buffers += inline_bytes, volatile_prefix, data, padding
                buffered_bytes += len(inline_bytes) + len(data)
                if buffered_bytes >= _CHUNK_BYTES:
                    yield b"".join(buffers)
                    buffers = []
                    buffered_bytes = 0
            del get_part, segments  # free this batch's parts before prefetching the next
        yield b"".join(buffers)

    def _iter_batches(
        self, recipe: Recipe, volatile_bytes: Iterable[bytes]
    ) -> Iterator[_SegmentBatch]:
        """Yield the segments in batches of about `_LOOKAHEAD_BYTES`."""
        batch = []
        batch_bytes = 0
        for digest, segment_bytes in zip(recipe.segments, volatile_bytes, strict=True):
            segment = decode_segment(digest, self.load_part(digest))
            batch.append((segment, segment_bytes))
            batch_bytes += segment.size + _PART_OVERHEAD_BYTES * len(segment.parts)
            if batch_bytes >= _LOOKAHEAD_BYTES:
                yield batch
                batch = []
                batch_bytes = 0
        yield batch

    def _prefetch_parts(self, segments: list[Segment]) -> dict[Digest, memoryview]:
        """Return copies of the parts of `segments`, or `{}` if the frame cache is sufficient.

        A tar's members may be ordered differently from the stored objects. Reading them in tar
        order could then decompress an entire frame for each member.
        """
        find_location = self.find_location
        cached_parts = self.cached_parts
        parts = [part for segment in segments for part in segment.parts]
        keys = [part.digest for part in parts if part.digest not in cached_parts]
        frames = (location[0] for location in map(find_location, keys) if location)
        frame_reads = [frame for frame, _ in groupby(frames)]
        frame_count = len(set(frame_reads))
        if frame_count <= _MAX_CACHED_FRAMES or len(frame_reads) <= 2 * frame_count:
            return {}
        part_sizes = {part.digest: part.size for part in parts}
        sorted_keys = sorted(
            filter(find_location, part_sizes), key=lambda key: find_location(key) or ()
        )
        # Copying one extra byte detects a wrong declared size, and bounds the memory used.
        return {
            key: memoryview(bytes(self.load_part(key)[: part_sizes[key] + 1]))
            for key in sorted_keys
        }
