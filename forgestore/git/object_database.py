"""Read a repository's objects from packs, loose files and alternates.

An object is addressed by its location: an integer that combines its pack's index and its offset in
that pack. Locations sort in file order, and an offset delta's base is found by subtraction.
"""

import re
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import pairwise

from dulwich.pack import apply_delta

from forgestore.fs.protocol import FileSystem, read_file
from forgestore.git import objects, pack_format
from forgestore.git.object_files import (
    inflate_object,
    iter_pack_paths,
    list_loose_objects,
    read_loose_object,
)
from forgestore.git.objects import (
    COMMIT,
    OBJECT_TYPE_NAMES,
    TAG,
    TREE,
    NameBudget,
    ObjectFormat,
    TreeEntry,
)
from forgestore.git.pack_format import HEADER_SIZE, OFFSET_DELTA, REF_DELTA, decode_offset_varint

type ObjectLocation = int
type TypedObject = tuple[int, bytes]

OFFSET_BITS = 40
OFFSET_MASK = (1 << OFFSET_BITS) - 1
_MAX_CACHE_BYTES = 16 << 20
_MAX_CHAIN_DEPTH = 100_000
_MAX_TAG_DEPTH = 100
# A delta starts with the sizes of its base and its result. This matches a result of 2 GiB or more.
_has_oversized_result = re.compile(rb"[\x80-\xff]*+.[\x80-\xff]{4}[^\0-\7]", re.DOTALL).match


class GitPack:
    def __init__(self, file_system: FileSystem, path: str, object_format: ObjectFormat) -> None:
        self.path = path
        self._file_system = file_system
        self._object_format = object_format
        index_path = path.removesuffix(".pack") + ".idx"
        try:
            index_data = read_file(file_system, index_path) or b""
            self.index = pack_format.decode_pack_index(index_data, object_format)
        except ValueError as error:
            raise ValueError(f"{index_path} {error}") from None

    @cached_property
    def data(self) -> memoryview:
        return memoryview(self._file_system.map_file(self.path))

    def verify_integrity(self) -> None:
        """Raise ValueError unless the pack matches its checksum and its index lists every entry."""
        data = self.data
        id_size = self._object_format.id_size
        if bytes(data[:8]) not in pack_format.SIGNATURES:
            header = bytes(data[:8])
            raise ValueError(f"{self.path} has an unsupported pack signature or version {header!r}")
        entry_count = int.from_bytes(data[HEADER_SIZE - 4 : HEADER_SIZE])
        if (entry_count, bytes(data[-id_size:])) != (len(self.index.ids), self.index.pack_checksum):
            raise ValueError(f"{self.path} does not match its index")
        if not self._object_format.is_checksum_valid(data):
            raise ValueError(f"{self.path} does not match its checksum")

    def iter_entry_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the start and end offset of each entry."""
        return pairwise([*sorted(self.index.offsets), len(self.data) - self._object_format.id_size])


class ObjectDatabase:
    """The objects of a repository. A duplicated object has the location of its first copy.

    Loose objects sort after packed objects. `stored_count` is the number of objects on disk.
    Objects from `add_lazy_object` and `add_object` have locations from `first_added_location`
    upwards.
    """

    def __init__(
        self, file_system: FileSystem, directories: Iterable[str], object_format: ObjectFormat
    ) -> None:
        self.object_format = object_format
        self.directories = list(directories)
        pack_paths = iter_pack_paths(file_system, self.directories)
        self.packs = [GitPack(file_system, path, object_format) for path in pack_paths]
        self.packs.sort(key=lambda pack: (-len(pack.index.ids), pack.index.pack_checksum))
        self.locations: dict[bytes, ObjectLocation] = {}
        self._first_copies: dict[ObjectLocation, ObjectLocation] = {}
        for pack_index, pack in enumerate(self.packs):
            self._register_pack(pack.index, pack_index << OFFSET_BITS)
        self.first_loose_location = len(self.packs) << OFFSET_BITS
        self._loose_objects: list[tuple[bytes, Callable[[], TypedObject]]] = []
        for object_id, path in list_loose_objects(file_system, self.directories, object_format):
            self.add_lazy_object(object_id, partial(read_loose_object, file_system, path))
        self.stored_count = len(self.locations)
        self.first_added_location = self.get_loose_locations().stop
        self.add_object(TREE, b"")  # git always has the empty tree
        self._cache: dict[ObjectLocation, TypedObject] = {}
        self._cached_bytes = 0

    def add_lazy_object(self, object_id: bytes, load_object: Callable[[], TypedObject]) -> bytes:
        """Register an object that `load_object` loads on demand. Nothing is written to disk."""
        if object_id not in self.locations:
            self.locations[object_id] = self.first_loose_location + len(self._loose_objects)
            self._loose_objects.append((object_id, load_object))
        return object_id

    def add_object(self, object_type: int, data: bytes) -> bytes:
        object_id = self.object_format.compute_id(object_type, data)
        return self.add_lazy_object(object_id, lambda: (object_type, data))

    def get_loose_locations(self) -> range:
        start = self.first_loose_location
        return range(start, start + len(self._loose_objects))

    def read_object(self, object_id: bytes, object_type: int) -> bytes:
        if object_id not in self.locations:
            raise ValueError(
                f"the {OBJECT_TYPE_NAMES[object_type].decode()} {object_id.hex()} is missing"
            )
        actual_type, data = self.read_at_location(self.locations[object_id])
        if actual_type != object_type:
            raise ValueError(
                f"{object_id.hex()} is not a {OBJECT_TYPE_NAMES[object_type].decode()}"
            )
        return data

    def read_entry_header(
        self, location: ObjectLocation
    ) -> tuple[int, ObjectLocation | None, int, int]:
        """Return a packed object's type, base location, size field end offset and data offset."""
        data = self.packs[location >> OFFSET_BITS].data
        offset = location & OFFSET_MASK
        object_type = data[offset] >> 4 & 7
        while data[offset] & 128:
            offset += 1
        offset += 1
        if object_type == OFFSET_DELTA:
            distance, start = decode_offset_varint(data, offset)
            base = location - distance
            return object_type, self._first_copies.get(base, base), offset, start
        if object_type == REF_DELTA:
            start = offset + self.object_format.id_size
            return object_type, self.locations[bytes(data[offset:start])], offset, start
        return object_type, None, offset, offset

    def read_at_location(self, location: ObjectLocation) -> TypedObject:
        cache = self._cache
        deltas = dict[ObjectLocation, bytes]()
        delta_bytes = 0
        if self._cached_bytes > _MAX_CACHE_BYTES:
            cache.clear()
            self._cached_bytes = 0
        while (result := cache.get(location)) is None:
            if location >= self.first_loose_location:
                return self._load_loose_object(location)
            object_type, base, _, start = self.read_entry_header(location)
            data = inflate_object(self.packs[location >> OFFSET_BITS].data, start)
            if base is None:
                result = cache[location] = object_type, data
                self._cached_bytes += len(data)
                break
            delta_bytes += len(data)
            if (
                _has_oversized_result(data)
                or len(deltas) == _MAX_CHAIN_DEPTH
                or delta_bytes > objects.MAX_OBJECT_BYTES
            ):
                raise ValueError("a delta is past the limits of size or depth")
            deltas[location] = data
            if base in deltas:
                raise ValueError("the delta chain has a cycle")
            location = base
        while deltas:
            location, delta = deltas.popitem()
            result = result[0], b"".join(apply_delta(result[1], delta))
            if self._cached_bytes <= 2 * _MAX_CACHE_BYTES:
                cache[location] = result
                self._cached_bytes += len(result[1])
        return result

    def peel_tags(self, object_id: bytes) -> tuple[list[bytes], bytes | None]:
        """Return the chain of tags from `object_id`, and the commit that it ends in, if any."""
        tags: list[bytes] = []
        while object_id in self.locations and object_id not in tags:
            if len(tags) > _MAX_TAG_DEPTH:
                raise ValueError(f"nested tags exceed the limit of {_MAX_TAG_DEPTH}")
            object_type, data = self.read_at_location(self.locations[object_id])
            if object_type != TAG:
                return tags, object_id if object_type == COMMIT else None
            tags.append(object_id)
            object_id = objects.parse_tag_target(data)
        return tags, None

    def list_tree_files(self, tree: bytes, prefix: bytes = b"") -> list[TreeEntry]:
        """Return every non-directory entry below `tree`, with its full path as its name."""
        entries = []
        stack = [(prefix, tree)]
        budget = NameBudget("a tree")
        while stack:
            directory, tree_id = stack.pop()
            data = self.read_object(tree_id, TREE)
            for name, mode, object_id in self.object_format.parse_tree(data):
                path = budget.consume_name(directory + name)
                if stat.S_ISDIR(mode):
                    stack.append((path + b"/", object_id))
                else:
                    entries.append(TreeEntry(path, mode, object_id))
        return entries

    def _register_pack(
        self, index: pack_format.GitPackIndex, first_location: ObjectLocation
    ) -> None:
        offsets = index.offsets
        if first_location:
            offsets = [first_location + offset for offset in offsets]
        locations = dict(zip(index.ids, offsets, strict=True))
        if len(locations) < len(offsets):  # a pack may contain an object twice
            locations = dict(sorted(zip(index.ids, offsets, strict=True), reverse=True))
            object_locations = zip(index.ids, offsets, strict=True)
            self._first_copies |= {
                location: self.locations.get(object_id, locations[object_id])
                for object_id, location in object_locations
            }
        for object_id in locations.keys() & self.locations.keys():
            self._first_copies[locations.pop(object_id)] = self.locations[object_id]
        if self.locations:
            self.locations |= locations
        else:
            self.locations = locations

    def _load_loose_object(self, location: ObjectLocation) -> TypedObject:
        object_id, load_object = self._loose_objects[location - self.first_loose_location]
        loaded_object = load_object()
        if self.object_format.compute_id(*loaded_object) != object_id:
            raise ValueError(f"the object {object_id.hex()} does not match its id")
        return loaded_object
