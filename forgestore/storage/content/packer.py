"""Group objects into frames, and frames into packs."""

import hashlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from isal.isal_zlib import crc32

from forgestore.base.concurrency import process_pool
from forgestore.storage.backend import DEFAULT_PACK_BYTES, StorageBackend
from forgestore.storage.content import frame
from forgestore.storage.content.frame import ObjectKey, StoredObject
from forgestore.storage.content.index import get_index_path, get_pack_path
from forgestore.storage.content.index_format import FrameInfo, encode_index
from forgestore.storage.content.recipe import Recipe

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

TARGET_FRAME_BYTES = 6 << 20  # compresses layers 9% better than 1 MiB frames
MIN_FRAME_BYTES = 64 << 10  # costs 5% more space, but lets one task be fetched almost alone
_MAX_THREADS = 4  # beyond this, the thread that reads and hashes is the bottleneck


class EncodedPack(NamedTuple):
    """A complete pack and its index, named by the pack's SHA-256."""

    name: str
    frames: list[bytes]
    index_data: bytes

    @property
    def size(self) -> int:
        return sum(map(len, self.frames)) + len(self.index_data)

    def write_to(self, backend: StorageBackend) -> None:
        """Write the pack, and then the index that references it."""
        backend.put_file(get_pack_path(self.name), self.frames)
        backend.put_file(get_index_path(self.name), [self.index_data])


class _FrameBuffer:
    """The objects of a frame that is not yet compressed."""

    def __init__(self, is_metadata: bool) -> None:
        self.is_metadata = is_metadata
        self.objects: dict[ObjectKey, bytes | StoredObject] = {}
        self.size = 0


class _CompressedFrame(NamedTuple):
    """A compressed frame whose pack is not yet complete."""

    is_metadata: bool
    data: bytes
    keys: list[ObjectKey]


class Packer:
    """Builds packs and passes each full pack to `write_pack`. `close` flushes the last pack."""

    def __init__(
        self, write_pack: Callable[[EncodedPack], None], pack_size: int = DEFAULT_PACK_BYTES
    ) -> None:
        self._write_pack = write_pack
        self._pack_size = pack_size
        self._data_buffer = _FrameBuffer(is_metadata=False)
        self._metadata_buffer = _FrameBuffer(is_metadata=True)
        self._frames: list[_CompressedFrame] = []
        self._pending_bytes = 0
        self._executor: ThreadPoolExecutor | None = None
        self._pending_compressions: deque[tuple[Future[bytes], list[ObjectKey], bool]] = deque()

    def add_object(
        self, key: ObjectKey, stored_object: bytes | StoredObject, *, is_metadata: bool
    ) -> None:
        buffer = self._metadata_buffer if is_metadata else self._data_buffer
        buffer.objects[key] = stored_object
        if isinstance(stored_object, Recipe):
            buffer.size += 32 * len(stored_object.segments) + 64
        else:
            buffer.size += len(stored_object)
        if buffer.size >= TARGET_FRAME_BYTES or len(buffer.objects) == frame.MAX_FRAME_OBJECTS:
            self._close_frame(buffer)

    def mark_boundary(self) -> None:
        """Close frames of at least `MIN_FRAME_BYTES`, so later objects start a new frame."""
        for buffer in (self._data_buffer, self._metadata_buffer):
            if buffer.size >= MIN_FRAME_BYTES:
                self._close_frame(buffer)

    def add_frame(
        self, compressed_data: bytes, keys: list[ObjectKey], *, is_metadata: bool
    ) -> None:
        self._frames.append(_CompressedFrame(is_metadata, compressed_data, keys))
        self._pending_bytes += len(compressed_data)
        if self._pending_bytes >= self._pack_size:
            self._close_pack()

    def close(self) -> None:
        self._close_frame(self._data_buffer)
        self._close_frame(self._metadata_buffer)
        self._collect_frames(max_pending=0)
        self._close_pack()
        if self._executor:
            self._executor.shutdown()

    def _close_frame(self, buffer: _FrameBuffer) -> None:
        keys = list(buffer.objects)
        objects = list(buffer.objects.values())
        size = buffer.size
        buffer.objects = {}
        buffer.size = 0
        if size >= TARGET_FRAME_BYTES:  # compress in a thread: zstd releases the GIL
            thread_count = min(process_pool.get_core_count(), _MAX_THREADS)
            if self._executor is None:
                from concurrent.futures import ThreadPoolExecutor

                self._executor = ThreadPoolExecutor(thread_count)
            future = self._executor.submit(frame.compress_frame, objects)
            self._pending_compressions.append((future, keys, buffer.is_metadata))
            self._collect_frames(max_pending=thread_count)
        elif keys:
            self.add_frame(frame.compress_frame(objects), keys, is_metadata=buffer.is_metadata)

    def _collect_frames(self, max_pending: int) -> None:
        while len(self._pending_compressions) > max_pending:
            future, keys, is_metadata = self._pending_compressions.popleft()
            self.add_frame(future.result(), keys, is_metadata=is_metadata)

    def _close_pack(self) -> None:
        if not self._frames:
            return
        # Metadata frames are contiguous, since they are read in bulk and without the file data.
        frames = sorted(self._frames, key=lambda compressed_frame: compressed_frame.is_metadata)
        self._frames = []
        self._pending_bytes = 0
        data = [compressed_frame.data for compressed_frame in frames]
        hasher = hashlib.sha256()
        for compressed_data in data:
            hasher.update(compressed_data)
        name = hasher.hexdigest()
        rows = []
        offset = 0
        for is_metadata, compressed_data, keys in frames:
            crc = crc32(compressed_data)
            rows.append(FrameInfo(name, offset, len(compressed_data), crc, len(keys), is_metadata))
            offset += len(compressed_data)
        index = encode_index(offset, rows, [compressed_frame.keys for compressed_frame in frames])
        self._write_pack(EncodedPack(name, data, index))
