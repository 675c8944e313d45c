"""Read content by digest, verifying the hash of all data that is returned."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from isal.isal_zlib import crc32

from forgestore.base.digest import Digest, format_digest
from forgestore.errors import (
    AbsentError,
    DamageError,
    make_absent_problem,
    make_corruption_error,
)
from forgestore.storage.backend import StorageBackend
from forgestore.storage.content import frame
from forgestore.storage.content.frame import ObjectKey, StoredObject, get_recipe_key
from forgestore.storage.content.index import ContentIndex, get_pack_path
from forgestore.storage.content.index_format import FrameInfo
from forgestore.storage.content.reassembly import FileAssembler
from forgestore.storage.content.recipe import Recipe, Segment, decode_segment

_MAX_CACHE_BYTES = 80 << 20

_volatile_block_decoder = msgspec.msgpack.Decoder(list[bytes])


class ContentReader:
    """Reads objects and files from the packs of a store or a remote."""

    def __init__(self, backend: StorageBackend, cache_directory: Path | None) -> None:
        self.backend = backend
        self._cache_directory = cache_directory
        self._index: ContentIndex | None = None
        self._frame_cache: OrderedDict[FrameInfo, tuple[list[StoredObject], int]] = OrderedDict()
        self._frame_cache_bytes = 0
        self._part_cache: dict[Digest, memoryview] = {}  # avoids index lookups

    def __reduce__(self) -> tuple[Any, ...]:
        return ContentReader, (self.backend, self._cache_directory)

    @property
    def index(self) -> ContentIndex:
        return self._index or self.reload_index()

    def reload_index(self, *, lazy: bool = False) -> ContentIndex:
        """Reload and return the index, so that it reflects added and deleted packs."""
        self._index = ContentIndex(self.backend, self._cache_directory, lazy=lazy)
        return self._index

    def has_file(self, digest: Digest) -> bool:
        """Return whether the file with `digest` is stored, as a raw object or as a recipe."""
        find_location = self.index.find_location
        return bool(find_location(digest) or find_location(get_recipe_key(digest)))

    def read_file(self, digest: Digest, size: int) -> bytes:
        return b"".join(self.stream_file(digest, size))

    def stream_file(self, digest: Digest, size: int) -> Iterator[bytes | memoryview]:
        """Yield a file's bytes. They are verified only once the iterator ends without an error."""
        stored_object = self.check_size(digest, size)
        if isinstance(stored_object, Recipe):
            yield from self.rebuild_file(stored_object)
        else:
            yield self._verify_digest(digest, stored_object)

    def check_size(self, digest: Digest, size: int) -> StoredObject:
        """Return a file's unverified object or recipe.

        Raise `DamageError` if its size is not `size`.
        """
        stored_object = self._load_object(digest)
        if stored_object is None:
            stored_object = self._load_object(get_recipe_key(digest))
        if stored_object is None:
            raise self.make_missing_error(digest)
        if isinstance(stored_object, Recipe):
            is_match = stored_object.digest == digest and stored_object.size == size
        else:
            is_match = len(stored_object) == size
        if not is_match:
            raise make_corruption_error(
                format_digest(digest), f"does not have the size in its listing ({size} bytes)"
            )
        return stored_object

    def read_raw_object(self, digest: Digest) -> memoryview:
        """Return a verified object that is never split, such as a listing or a segment."""
        return self._verify_digest(digest, self._load_part(digest))

    def read_recipe(self, digest: Digest) -> Recipe | None:
        """Return a file's recipe, or None if the file is missing or stored unsplit."""
        if self.index.find_location(digest):
            return None
        stored_object = self._load_object(get_recipe_key(digest))
        if stored_object is None:
            return None
        if isinstance(stored_object, Recipe) and stored_object.digest == digest:
            return stored_object
        raise self.make_mismatch_error(get_recipe_key(digest))

    def read_segment(self, digest: Digest) -> Segment:
        return decode_segment(digest, self.read_raw_object(digest))

    def rebuild_file(self, recipe: Recipe) -> Iterator[bytes]:
        """Yield the file that `recipe` describes.

        The file's hash is verified instead of each part's.
        """
        hasher = hashlib.sha256()
        remaining_bytes = recipe.size
        assembler = FileAssembler(self.index.find_location, self._load_part, self._part_cache)
        try:
            for chunk in assembler.iter_chunks(recipe, self.iter_volatile_bytes(recipe)):
                remaining_bytes -= len(chunk)
                if remaining_bytes < 0:
                    break
                hasher.update(chunk)
                yield chunk
        except ValueError as error:
            raise make_corruption_error(
                format_digest(recipe.digest), f"has an invalid recipe: {error}"
            ) from None
        if remaining_bytes or hasher.digest() != recipe.digest:
            raise make_corruption_error(
                format_digest(recipe.digest), "does not match its recipe's output"
            )

    def verify_recipe(self, recipe: Recipe) -> None:
        """Raise `AbsentError` or `DamageError` unless `recipe` rebuilds its file."""
        for _ in self.rebuild_file(recipe):
            pass

    def decode_frame(
        self, frame_info: FrameInfo, compressed_data: bytes | memoryview
    ) -> tuple[list[StoredObject], int]:
        """Return a frame's objects, with unverified hashes, and their estimated memory size."""
        try:
            if (
                len(compressed_data) != frame_info.length
                or crc32(compressed_data) != frame_info.crc
            ):
                raise ValueError("does not match its checksum")
            objects, size = frame.decompress_frame(compressed_data)
            if len(objects) != frame_info.object_count:
                raise ValueError("does not match its index")
        except ValueError as error:
            path = self.backend.get_location(get_pack_path(frame_info.pack))
            raise make_corruption_error(
                path, f"the frame at byte {frame_info.offset} is corrupt: {error}"
            ) from None
        return objects, size

    def make_missing_error(self, digest: Digest) -> AbsentError:
        return AbsentError("content is missing", "", [make_absent_problem(format_digest(digest))])

    def iter_volatile_bytes(self, recipe: Recipe) -> Iterator[bytes]:
        """Yield the volatile bytes of each segment of `recipe`."""
        for block_digest in recipe.volatile_blocks:
            yield from _volatile_block_decoder.decode(self.read_raw_object(block_digest))

    def _load_part(self, digest: Digest) -> memoryview:
        part = self._part_cache.get(digest)
        if part is None:
            stored_object = self._load_object(digest)
            if stored_object is None:
                raise self.make_missing_error(digest)
            if isinstance(stored_object, Recipe):
                raise self.make_mismatch_error(digest)
            part = self._part_cache[digest] = stored_object
        return part

    def _verify_digest(self, digest: Digest, data: memoryview) -> memoryview:
        if hashlib.sha256(data).digest() != digest:
            raise self.make_mismatch_error(digest)
        return data

    def make_mismatch_error(self, key: ObjectKey) -> DamageError:
        location = self.index.find_location(key)
        path = format_digest(key)
        if location:
            path = self.backend.get_location(get_pack_path(location[0].pack))
        return make_corruption_error(path, "contains an object that does not match its digest")

    def _load_object(self, key: ObjectKey) -> StoredObject | None:
        """Return an object without verifying its hash, or None if it is missing."""
        while location := self.index.find_location(key):
            frame_info, slot = location
            if cache_entry := self._frame_cache.get(frame_info):
                self._frame_cache.move_to_end(frame_info)
            else:
                try:
                    cache_entry = self._load_frame(frame_info)
                except FileNotFoundError:  # gc moved the object to another pack
                    self.reload_index()
                    continue
            return cache_entry[0][slot]
        return None

    def _load_frame(self, frame_info: FrameInfo) -> tuple[list[StoredObject], int]:
        compressed_data = self.backend.read_range(
            get_pack_path(frame_info.pack), frame_info.offset, frame_info.length
        )
        cache_entry = self._frame_cache[frame_info] = self.decode_frame(frame_info, compressed_data)
        self._frame_cache_bytes += cache_entry[1]
        while self._frame_cache_bytes > _MAX_CACHE_BYTES:
            _, (_, evicted_bytes) = self._frame_cache.popitem(last=False)
            self._frame_cache_bytes -= evicted_bytes
            self._part_cache.clear()
        return cache_entry
