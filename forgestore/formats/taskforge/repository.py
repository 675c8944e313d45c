"""Read a downloaded repository or pack, validating its paths, links and checksums."""

import hashlib
import os
import posixpath
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from forgestore.base import checksums
from forgestore.base.digest import Digest
from forgestore.base.encoding import to_bytes, to_text
from forgestore.errors import DamageError, ForgestoreError, NotFoundError, Problem
from forgestore.image.byte_range import ByteRange

SUMS_FILENAME = to_text(checksums.CHECKSUMS_FILENAME)
LFS_POINTER_REASON = "is a Git LFS pointer, and not the file; run `git lfs pull` in the clone"
_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/v1"
_MAX_LFS_POINTER_BYTES = 1024
_MAX_LIST_BYTES = 4 << 30
_MAX_REPORTED_LINES = 10


class DownloadedRepository:
    """An untrusted directory. Each `name` is a path relative to `root`.

    `checksums` has the digests from the SHA256SUMS files that have been loaded.
    """

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            hint = "pass a repository's directory; unpack a pack that is an archive"
            raise NotFoundError(f"{directory} is not a directory", hint)
        self.root = Path(os.path.realpath(directory))
        # In the Hub client's cache, each file of a snapshot is a link into blobs/.
        candidates = (
            parent.parent / "blobs" for parent in self.root.parents if parent.name == "snapshots"
        )
        self._blobs_directory = next(filter(Path.is_dir, candidates), None)
        self.checksums: dict[str, Digest] = {}
        self._has_checksums_by_directory: dict[str, bool] = {}

    @property
    def is_snapshot(self) -> bool:
        return self._blobs_directory is not None

    def has_path(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def resolve_path(self, name: str) -> Path:
        """Return the absolute path of `name`. Raise an error if it resolves outside `root`."""
        path = self.root / name
        if not is_safe_relative_path(name):
            raise self.make_error(".", f"cannot contain a file named {name!r}")
        checked_path = path.parent if self._is_cache_link(path) else path
        if not Path(os.path.realpath(checked_path)).is_relative_to(self.root):
            reason = "resolves outside the repository; replace the link with a file"
            raise self.make_error(name, reason)
        return path

    def require_file(self, name: str) -> Path:
        path = self.resolve_path(name)
        if not os.path.isfile(path):
            raise self.make_error(name, "is not a file" if os.path.exists(path) else "is missing")
        if is_lfs_pointer(path):
            raise self.make_error(name, LFS_POINTER_REASON)
        return path

    def read_file(self, name: str, max_bytes: int = _MAX_LIST_BYTES) -> bytes:
        if (path := self.require_file(name)).stat().st_size > max_bytes:
            raise self.make_error(name, f"exceeds the limit of {max_bytes >> 20} MiB")
        return path.read_bytes()

    def list_directory(self, directory: str) -> list[str]:
        path = self.resolve_path(directory) if directory else self.root
        return sorted(os.listdir(path)) if os.path.isdir(path) else []

    def load_checksums(self, directory: str) -> bool:
        """Load the SHA256SUMS of `directory`, and return whether that file exists."""
        name = posixpath.join(directory, SUMS_FILENAME)
        if directory not in self._has_checksums_by_directory and self.has_path(name):
            lines, malformed_lines = checksums.parse_checksums(self.read_file(name))
            if malformed_lines:
                line_numbers = ", ".join(map(str, malformed_lines[:_MAX_REPORTED_LINES]))
                reason = f"has no checksum and name, in UTF-8, on line {line_numbers}"
                raise self.make_error(name, reason)
            for raw_name, digest in lines:
                listed_name = to_text(raw_name)
                path = posixpath.normpath(posixpath.join(directory, listed_name.rstrip(" \t")))
                if not is_safe_relative_path(path):
                    reason = f"names {listed_name}, which is outside the repository"
                    raise self.make_error(name, reason)
                if path != name and self.checksums.setdefault(path, digest) != digest:
                    raise self.make_error(path, "has two different checksums", DamageError)
        return self._has_checksums_by_directory.setdefault(directory, self.has_path(name))

    def verify_checksum(self, name: str, part_names: Sequence[str] = ()) -> None:
        """Verify the file `name`, or the concatenation of `part_names`, against its checksum."""
        if self.compute_digest(part_names or [name]) != self.checksums[name]:
            raise self.make_error(name, f"does not match its {SUMS_FILENAME}", DamageError)

    def compute_digest(self, names: Sequence[str]) -> Digest:
        paths = [str(self.require_file(name)) for name in names]
        with ByteRange.from_paths(names[0], paths).open() as file:
            return hashlib.file_digest(file, "sha256").digest()

    def copy_directory(self, name: str, destination: Path) -> None:
        """Copy a directory, replacing a snapshot's links with the files that they point to."""
        shutil.copytree(self.resolve_path(name), destination, symlinks=True, dirs_exist_ok=True)
        for path in filter(self._is_cache_link, walk_files(self.root / name)):
            copied_path = destination / path.relative_to(self.root / name)
            copied_path.unlink()
            if os.path.isfile(path):
                shutil.copyfile(path, copied_path)
            else:
                raise self.make_error(str(path), "is a dangling link; download it again")

    def make_error(
        self, name: str, reason: str, error_type: type[ForgestoreError] = ForgestoreError
    ) -> ForgestoreError:
        hint = "fix it, or download it again"
        return error_type("nothing was added", hint, [Problem(str(self.root / name), reason)])

    def _is_cache_link(self, path: Path) -> bool:
        if self._blobs_directory is None or not os.path.islink(path):
            return False
        target = Path(os.path.normpath(path.parent / os.readlink(path)))
        return target.parent == self._blobs_directory


def is_safe_relative_path(name: str) -> bool:
    """Return whether the untrusted `name` is a normalized path below its directory."""
    try:
        return 0 not in to_bytes(name) and not {"", ".", ".."}.intersection(name.split("/"))
    except UnicodeEncodeError:
        return False


def is_lfs_pointer(path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    is_small = path.stat().st_size < _MAX_LFS_POINTER_BYTES
    return is_small and path.read_bytes().startswith(_LFS_POINTER_PREFIX)


def walk_files(directory: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(directory) for name in sorted(names))
