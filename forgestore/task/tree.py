"""A file system view of a listing, which resolves links without disk access."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter

from forgestore.task.listing import MAX_PATH_BYTES, Listing, ListingEntry

_MAX_LINK_HOPS = 40  # as in Linux
_MAX_DOCUMENT_BYTES = 64 << 20


class TaskTree:
    """The entries of a task by path, and a callback that reads their contents."""

    def __init__(self, listing: Listing, read_entry: Callable[[ListingEntry], bytes]) -> None:
        self.listing = listing
        self.entries = {entry.path: entry for entry in listing}
        self.links = [entry for entry in listing if entry.target]
        self._read_entry = read_entry

    def resolve_path(self, path: bytes, *, strict: bool = False) -> bytes | None:
        """Resolve the links in `path`, which need not exist. Return None if it leaves the task.

        With `strict`, also return None if an intermediate component is not a directory, where the
        kernel would fail.
        """
        components: list[bytes] = []
        stack = path.split(b"/")[::-1]
        hop_count = 0
        if path.startswith(b"/") or len(path) > MAX_PATH_BYTES:
            return None
        while stack:
            name = stack.pop()
            if strict and components and b"/".join(components) not in self._directories:
                return None
            if name == b"..":
                if not components:
                    return None
                components.pop()
            elif name not in (b"", b"."):
                entry = self.entries.get(b"/".join([*components, name]))
                if entry and entry.target and hop_count < _MAX_LINK_HOPS:
                    if entry.target.startswith(b"/"):
                        return None
                    stack += entry.target.split(b"/")[::-1]
                    hop_count += 1
                else:
                    components.append(name)
        return b"/".join(components)

    @cached_property
    def _directories(self) -> set[bytes]:
        return {entry.path for entry in self.listing if entry.kind == "folder"}

    def resolve_entry(self, path: bytes) -> ListingEntry | None:
        """Return the entry at `path`, following links."""
        entry = self.entries.get(path)
        if self.links and (entry is None or entry.target):
            return self.entries.get(self.resolve_path(path, strict=True) or b"")
        return entry

    def find_file(self, path: bytes) -> ListingEntry | None:
        """Return the file entry at `path`, following links, or None."""
        entry = self.resolve_entry(path)
        return entry if entry and entry.digest else None

    def is_directory(self, path: bytes) -> bool:
        entry = self.resolve_entry(path)
        return entry is not None and entry.kind == "folder"

    def list_descendants(self, directory: bytes) -> Listing:
        """Return the entries below `directory`, at any depth."""
        if not directory:
            return self.listing
        get_path = attrgetter("path")
        start = bisect_left(self.listing, directory + b"/", key=get_path)
        end = bisect_left(self.listing, directory + b"0", key=get_path)  # "0" is the byte after "/"
        return self.listing[start:end]

    def read_file(self, path: bytes) -> bytes | None:
        """Return a file's contents for parsing. Raise `ValueError` if it exceeds the size limit."""
        entry = self.find_file(path)
        if entry and entry.size > _MAX_DOCUMENT_BYTES:
            raise ValueError(f"is larger than the limit of {_MAX_DOCUMENT_BYTES >> 20} MiB")
        return self._read_entry(entry) if entry else None
