"""Find the objects that are needed to read a file."""

from collections.abc import Iterable, Sequence

from forgestore.base.digest import Digest
from forgestore.storage.content.frame import ObjectKey, get_recipe_key
from forgestore.storage.content.reader import ContentReader


class ObjectWalker:
    """Resolves files to object keys.

    Each metadata object is read from the first source that contains it.
    """

    def __init__(self, sources: Sequence[ContentReader]) -> None:
        self._sources = sources

    def find_source(self, key: ObjectKey) -> ContentReader | None:
        for content in self._sources:
            if content.index.find_location(key):
                return content
        return None

    def has_all_objects(self, file_digests: Iterable[Digest]) -> bool:
        return all(map(self.find_source, self.collect_keys(file_digests)))

    def collect_keys(self, file_digests: Iterable[Digest]) -> list[ObjectKey]:
        """Return the keys of the objects that are needed to read the files with `file_digests`.

        A missing object is included, but is not traversed.
        """
        keys = []
        visited_segments = set()
        for digest in file_digests:
            source = None if self.find_source(digest) else self.find_source(get_recipe_key(digest))
            recipe = source.read_recipe(digest) if source else None
            if recipe is None:
                keys.append(digest)
                continue
            keys += [get_recipe_key(digest), *recipe.segments, *recipe.volatile_blocks]
            for segment in recipe.segments:
                if segment not in visited_segments and (source := self.find_source(segment)):
                    visited_segments.add(segment)
                    keys += [part.digest for part in source.read_segment(segment).parts]
        return keys
