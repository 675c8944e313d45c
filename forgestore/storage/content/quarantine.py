"""Corrupt packs that a repair has quarantined, and the objects still readable in them.

The packs are retained until the store is fully repaired. A transient read error therefore deletes
no data, and their indexes distinguish corrupt content from content that was never fetched.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zstandard
from isal.isal_zlib import crc32

from forgestore.base.digest import sha256
from forgestore.fs import atomic
from forgestore.storage.content import frame
from forgestore.storage.content.frame import ObjectKey, StoredObject, compute_key, get_recipe_key
from forgestore.storage.content.index_format import IndexTable

_QUARANTINE_DIRECTORY = "damaged"
_FRAME_MAGIC = re.compile(re.escape(zstandard.FRAME_HEADER))
_ARRAY_TYPE_BYTES = {*range(0x90, 0xA0), 0xDC, 0xDD}  # MessagePack


class RecoveredFrame(NamedTuple):
    """The objects recovered from one frame. `is_intact` is true if its CRC matches an index."""

    objects: dict[ObjectKey, StoredObject]
    is_metadata: bool
    is_intact: bool


class QuarantinedPack:
    """A quarantined pack and its index, either of which may be corrupt or missing."""

    def __init__(self, directory: Path, pack: str) -> None:
        self._name = pack
        self._path = directory / f"{pack}.pack"
        self._table: IndexTable | None = None
        with suppress(FileNotFoundError, ValueError):
            table = IndexTable((directory / f"{pack}.idx").read_bytes())
            table.validate_records()
            self._table = table if list(table.packs) == [pack] else None

    def recover_keys(self) -> set[ObjectKey] | None:
        """Return the keys of all objects that the pack contained, or None if they are unknown."""
        if self._table:
            return {key for key, _ in self._table}
        if sha256(self._read_data()).hex() == self._name:
            return {
                key for recovered_frame in self.recover_frames() for key in recovered_frame.objects
            }
        return None

    def recover_frames(self) -> Iterator[RecoveredFrame]:
        """Yield the readable frames of the pack.

        Raw objects are keyed by their hash, but recipes are unverified.
        """
        data = self._read_data()
        if self._table is None:
            for match in _FRAME_MAGIC.finditer(data):
                objects = _decode_objects(data[match.start() :])
                is_metadata = all(map(_is_probable_metadata, objects.values()))
                yield RecoveredFrame(objects, is_metadata, is_intact=False)
            return
        for frame_info in self._table.list_frames():
            compressed_data = data[frame_info.offset : frame_info.offset + frame_info.length]
            objects = _decode_objects(compressed_data)
            indexed_objects = {
                key: objects[key] for key in objects if self._table.find_location(key)
            }
            is_intact = crc32(compressed_data) == frame_info.crc
            yield RecoveredFrame(indexed_objects, frame_info.is_metadata, is_intact)

    def _read_data(self) -> memoryview:
        try:
            return memoryview(self._path.read_bytes())
        except FileNotFoundError:
            return memoryview(b"")


class Quarantine:
    """A snapshot of a store's quarantined packs, with one directory for each repair."""

    def __init__(self, store_path: Path) -> None:
        self.directory = store_path / _QUARANTINE_DIRECTORY
        self._repair_directories = sorted(filter(Path.is_dir, self.directory.glob("*")))

    def __iter__(self) -> Iterator[QuarantinedPack]:
        for directory in self._repair_directories:
            for pack in sorted({file.stem for file in directory.glob("*.*")}):
                yield QuarantinedPack(directory, pack)

    def add_files(self, files: Iterable[Path], temp_root: Path) -> None:
        """Hard-link `files` into the quarantine atomically.

        The caller must hold the exclusive lock.
        """
        with atomic.create_temp_directory(temp_root) as temp_directory:
            for file in files:
                try:
                    os.link(file, temp_directory / file.name)
                except PermissionError:  # Linux forbids hard links to another user's file
                    atomic.write_file(temp_directory / file.name, [file.read_bytes()])
            atomic.fsync_path(temp_directory)
            atomic.make_directory(self.directory)
            repair_directory = temp_directory.rename(self.directory / os.urandom(8).hex())
            self._repair_directories.append(repair_directory)
        atomic.fsync_path(self.directory)

    def remove_packs(self, temp_root: Path) -> None:
        """Delete the quarantined packs. The caller must hold the exclusive lock.

        Each directory is first moved to `temp_root`, because a partly deleted directory would be
        reported as corrupt content.
        """
        if repair_directories := list(filter(Path.exists, self._repair_directories)):
            with atomic.create_temp_directory(temp_root) as temp_directory:
                atomic.move_files(repair_directories, temp_directory)
        if self.directory.is_dir() and not os.listdir(self.directory):
            self.directory.rmdir()


class QuarantinedKeys:
    """The keys of quarantined packs. If any pack's keys are unknown, every key is a member."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._keys: set[ObjectKey] = set()
        self._has_unknown_keys = False
        for keys in map(QuarantinedPack.recover_keys, quarantine):
            self._keys |= keys or set()
            self._has_unknown_keys |= keys is None

    def __bool__(self) -> bool:
        return self._has_unknown_keys or bool(self._keys)

    def __contains__(self, key: ObjectKey) -> bool:
        """Return whether `key`, or the recipe of the file with that digest, may be quarantined."""
        return self._has_unknown_keys or key in self._keys or get_recipe_key(key) in self._keys


def _decode_objects(data: memoryview) -> dict[ObjectKey, StoredObject]:
    try:
        objects, _ = frame.decompress_frame(data)
    except ValueError:
        return {}
    return {compute_key(stored_object): stored_object for stored_object in objects}


def _is_probable_metadata(stored_object: StoredObject) -> bool:
    """Return whether `stored_object` is a recipe or starts like a MessagePack array.

    A false positive only affects the object's position in a pack.
    """
    if not isinstance(stored_object, memoryview):
        return True
    return len(stored_object) > 0 and stored_object[0] in _ARRAY_TYPE_BYTES
