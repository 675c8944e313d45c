"""Encode and decode frames: the groups of objects that a pack compresses together."""

import threading
from typing import Annotated

import msgspec
import zstandard

from forgestore.base.digest import Digest, sha256
from forgestore.storage.content.recipe import Recipe

MAX_FRAME_OBJECTS = 0xFFFF
MAX_FRAME_BYTES = 128 << 20

# Small frames have little redundancy: level 3 saves 4% more and takes a third longer.
_SMALL_FRAME_BYTES = 512 << 10
_FAST_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, hash_log=15, min_match=6)
_STRONG_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(3, window_log=23, hash_log=19)


StoredObject = memoryview | Recipe
"""An object in a frame: raw bytes, or the recipe of a split file."""

ObjectKey = bytes
"""The key of an object in an index."""

_decoder = msgspec.msgpack.Decoder(
    Annotated[list[StoredObject], msgspec.Meta(max_length=MAX_FRAME_OBJECTS)]
)


class _ZstdContexts(threading.local):
    def __init__(self) -> None:
        self.fast_compressor = zstandard.ZstdCompressor(compression_params=_FAST_PARAMETERS)
        self.strong_compressor = zstandard.ZstdCompressor(compression_params=_STRONG_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _ZstdContexts()


def get_recipe_key(digest: Digest) -> ObjectKey:
    """Return the key of the recipe for the file with `digest`.

    The key differs from the digest because the same bytes may also be stored unsplit, as a tar
    member. A collision with a raw object's key would require a SHA-256 preimage.
    """
    return digest[::-1]


def compute_key(stored_object: StoredObject) -> ObjectKey:
    if isinstance(stored_object, Recipe):
        return get_recipe_key(stored_object.digest)
    return sha256(stored_object)


def compress_frame(objects: list[bytes | StoredObject]) -> bytes:
    payload = msgspec.msgpack.encode(objects)
    if len(payload) < _SMALL_FRAME_BYTES:
        return _contexts.fast_compressor.compress(payload)
    return _contexts.strong_compressor.compress(payload)


def decompress_frame(frame: bytes | memoryview) -> tuple[list[StoredObject], int]:
    """Return a frame's objects and their estimated memory size, or raise ValueError."""
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= MAX_FRAME_BYTES:
            raise ValueError(f"frame size is undeclared or exceeds {MAX_FRAME_BYTES >> 20} MiB")
        payload = _contexts.decompressor.decompress(frame)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    objects = _decoder.decode(payload)
    return objects, len(payload) + 200 * len(objects)
