"""Find git repositories by directory layout, regardless of name (gitrepository-layout)."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from forgestore.base.encoding import to_text
from forgestore.fs.protocol import DirectoryListing, FileSystem, is_directory, join_path, read_file

DOT_GIT = ".git"
SEAL_TEMP_PREFIX = ".forgestore-seal-"
"""The name prefix of a seal's temporary directory, which remains only if the seal is killed."""
SEAL_POINTER_BACKUP = f"{SEAL_TEMP_PREFIX}pointer"
"""The temporary name of a `.git` file or symlink that cannot be swapped atomically."""

_is_fanout_name = re.compile("[0-9a-f]{2}").fullmatch
_is_loose_object_name = re.compile("[0-9a-f]{38}(?:[0-9a-f]{24})?").fullmatch
_is_pack_name = re.compile(r".+-[0-9a-f]{40,64}\.pack").fullmatch
_REF_STORAGE_NAMES = {"HEAD", "refs", "packed-refs", "reftable"}
_GIT_DIRECTORY_NAMES = {"objects", "packed-refs", "logs", "index", "refs", "modules", "commondir"}


class RepositoryPaths(NamedTuple):
    """The directories of a repository or a checkout.

    `git_directory` contains HEAD and the index, `common_directory` contains the data shared between
    work trees, and `work_tree` contains the checked-out files.
    """

    git_directory: str
    common_directory: str
    objects_directory: str
    work_tree: str | None = None

    @property
    def path(self) -> str:
        """The path shown to users: the work tree, or else the git directory."""
        return self.work_tree or self.git_directory


def find_git_directories(listings: Iterable[DirectoryListing]) -> Iterator[str]:
    """Yield the directories whose entry names identify a complete or partial git directory."""
    for path, names in listings:
        parent, _, name = path.rpartition("/")
        is_dot_git = name == DOT_GIT and not _GIT_DIRECTORY_NAMES.isdisjoint(names)
        has_head_and_objects = "objects" in names and "HEAD" in names
        if is_dot_git or (has_head_and_objects and len(_REF_STORAGE_NAMES.intersection(names)) > 1):
            yield path
        elif name == "pack":
            if any(map(_is_pack_name, names)):
                yield parent or "/"
        elif len(name) == 2 and _is_fanout_name(name) and any(map(_is_loose_object_name, names)):
            yield parent or "/"


def is_object_subdirectory(name: str) -> bool:
    """Return whether `name` is one of the entries that git creates in an objects directory."""
    return name in ("info", "pack") or bool(_is_fanout_name(name))


def find_repositories(file_system: FileSystem, root: str) -> list[RepositoryPaths]:
    """Return each checkout at or below `root`, and each repository that no checkout uses."""
    return find_repositories_in_listings(file_system, list(file_system.walk_directories(root)))


def find_repositories_in_listings(
    file_system: FileSystem, listings: list[DirectoryListing]
) -> list[RepositoryPaths]:
    """Return each checkout in `listings`, and each repository that no checkout uses."""
    repositories = []
    for path, names in listings:
        if DOT_GIT in names or SEAL_POINTER_BACKUP in names:
            name = DOT_GIT if DOT_GIT in names else SEAL_POINTER_BACKUP
            if checkout := locate_checkout(file_system, path, name):
                repositories.append(checkout)
    used_directories = {
        directory
        for paths in repositories
        for directory in (paths.common_directory, file_system.resolve_path(paths.objects_directory))
    }
    for path in dict.fromkeys(find_git_directories(listings)):
        paths = _resolve_repository_paths(file_system, path, None)
        if path not in used_directories:
            used_directories |= {path, file_system.resolve_path(paths.objects_directory) or path}
            repositories.append(paths)
    return repositories


def locate_checkout(file_system: FileSystem, work_tree: str, name: str) -> RepositoryPaths | None:
    """Return the paths of the checkout whose `.git` entry is `name`, or None if it is invalid."""
    path = join_path(work_tree, name)
    if is_directory(file_system, path):
        git_directory = file_system.resolve_path(path)
    else:
        git_directory = _read_pointer_file(file_system, path, work_tree, "gitdir: ")
    if git_directory is None:
        return None
    if _GIT_DIRECTORY_NAMES.isdisjoint(file_system.list_directory(git_directory)):
        return None  # git does not treat this as a repository either
    return _resolve_repository_paths(file_system, git_directory, work_tree)


def _resolve_repository_paths(
    file_system: FileSystem, git_directory: str, work_tree: str | None
) -> RepositoryPaths:
    target = _read_pointer_file(file_system, f"{git_directory}/commondir", git_directory, "")
    common_directory = target or git_directory
    if work_tree is None and "objects" not in file_system.list_directory(common_directory):
        objects_directory = git_directory
    else:
        objects_directory = f"{common_directory}/objects"
    return RepositoryPaths(git_directory, common_directory, objects_directory, work_tree)


def _read_pointer_file(
    file_system: FileSystem, path: str, base_directory: str, prefix: str
) -> str | None:
    file_stat = file_system.stat(file_system.resolve_path(path) or path)
    if file_stat is None or file_stat.size >= 1 << 20:
        return None
    text = to_text(read_file(file_system, path) or b"").rstrip()
    if not (text and text.startswith(prefix)):
        return None
    return file_system.resolve_path(join_path(base_directory, text.removeprefix(prefix)))
