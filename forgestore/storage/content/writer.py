"""Store files: split them, and pack only the objects that are not already stored."""

import hashlib
import io
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from isal.isal_zlib import crc32

from forgestore.base.digest import Digest, sha256
from forgestore.storage.content.chunker import is_stored_unsplit, split_stream
from forgestore.storage.content.frame import ObjectKey, get_recipe_key
from forgestore.storage.content.packer import MIN_FRAME_BYTES, Packer
from forgestore.storage.content.recipe import Recipe, RecipeBuilder

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

InputStream = io.RawIOBase | io.BufferedIOBase

_READ_BUFFER_BYTES = 256 << 10
_MAX_PENDING_BYTES = 1 << 20
_MAX_CACHE_BYTES = 48 << 20


class ContentSink(Protocol):
    """The interface of a content writer, which accepts data and returns its digest."""

    def put(self, data: bytes) -> Digest: ...

    def put_stream(self, stream: InputStream, max_bytes: int = sys.maxsize) -> tuple[Digest, int]:
        """Consume `stream` up to EOF or `max_bytes`, and return the digest and the byte count."""

    def put_metadata(self, data: bytes) -> Digest:
        """Store `data`, the metadata of the files written since the last `put_metadata` call."""


class HashingSink:
    """A sink that computes digests and stores nothing."""

    put = put_metadata = staticmethod(sha256)

    def put_stream(self, stream: InputStream, max_bytes: int = sys.maxsize) -> tuple[Digest, int]:
        source = _HashingReader(stream, max_bytes)
        block = bytearray(_READ_BUFFER_BYTES)
        while source.readinto(block):
            pass
        return source.hasher.digest(), source.size


class RecentPartCache:
    """A cache of recently stored parts by CRC. Comparing bytes is ten times faster than hashing."""

    def __init__(self) -> None:
        self.parts: dict[int, tuple[bytes, Digest]] = {}
        self._size = 0

    def add_part(self, crc: int, part: bytes, digest: Digest) -> None:
        self._size += len(part) + 200
        if self._size > _MAX_CACHE_BYTES:
            self.parts.clear()
            self._size = 0
        self.parts[crc] = part, digest


class ContentWriter:
    """A sink that writes to a packer. `claim_keys` selects the keys that this writer must store."""

    def __init__(
        self,
        packer: Packer,
        claim_keys: Callable[[list[ObjectKey]], list[ObjectKey]],
        part_cache: RecentPartCache,
    ) -> None:
        self._packer = packer
        self._claim_keys = claim_keys
        self._part_cache = part_cache
        self._pending_objects: dict[ObjectKey, bytes | Recipe] = {}
        self._metadata_keys: set[ObjectKey] = set()
        self._pending_bytes = 0

    def put(self, data: bytes) -> Digest:
        if is_stored_unsplit(data):
            return self._put_object(data)
        return self.put_stream(io.BytesIO(data))[0]

    def put_stream(self, stream: InputStream, max_bytes: int = sys.maxsize) -> tuple[Digest, int]:
        source = _HashingReader(stream, max_bytes)
        builder = RecipeBuilder(partial(self._put_object, is_metadata=True))
        part_cache = self._part_cache
        reader = io.BufferedReader(source, _READ_BUFFER_BYTES)
        for inline_bytes, volatile_prefix, part, padding_length in split_stream(reader):
            crc = crc32(part)
            cached_part, key = part_cache.parts.get(crc, (b"", None))
            if not part:
                key = None
            elif part != cached_part:
                key = self._put_object(part)
                part_cache.add_part(crc, part, key)
            builder.add_part(inline_bytes, volatile_prefix, key, len(part), padding_length)
        digest = source.hasher.digest()
        self._pending_objects[get_recipe_key(digest)] = builder.build_recipe(digest, source.size)
        self._metadata_keys.add(get_recipe_key(digest))
        return digest, source.size

    def put_metadata(self, data: bytes) -> Digest:
        digest = self._put_object(data, is_metadata=True)
        if self._pending_bytes >= MIN_FRAME_BYTES:
            self._flush_pending()
            self._packer.mark_boundary()
        return digest

    def close(self) -> None:
        self._flush_pending()
        self._packer.close()

    def _put_object(self, data: bytes, is_metadata: bool = False) -> Digest:
        digest = hashlib.sha256(data).digest()
        self._pending_objects[digest] = data
        self._pending_bytes += len(data)
        if is_metadata:
            self._metadata_keys.add(digest)
        if self._pending_bytes >= _MAX_PENDING_BYTES:
            self._flush_pending()
        return digest

    def _flush_pending(self) -> None:
        for key in self._claim_keys(list(self._pending_objects)):
            is_metadata = key in self._metadata_keys
            self._packer.add_object(key, self._pending_objects[key], is_metadata=is_metadata)
        self._pending_objects = {}
        self._metadata_keys = set()
        self._pending_bytes = 0


class _HashingReader(io.RawIOBase):
    """A stream wrapper that hashes in large blocks while a parser reads in small ones."""

    def __init__(self, stream: InputStream, max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self.hasher = hashlib.sha256()
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)[: self._max_bytes - self.size]
        bytes_read = self._stream.readinto(view) or 0
        self.hasher.update(view[:bytes_read])
        self.size += bytes_read
        return bytes_read
