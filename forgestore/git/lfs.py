"""Git LFS pointers and the local LFS object cache.

`dulwich.lfs` is not used, because importing it loads `ssl`, `http.client` and `email`.
"""

import hashlib
from collections.abc import Callable, Iterator

from forgestore.fs.protocol import join_path, walk_paths
from forgestore.git.objects import BLOB
from forgestore.git.repository import GitRepository


def compute_pointer(data: bytes) -> bytes:
    return format_pointer(hashlib.sha256(data).hexdigest(), len(data))


def get_cache_directory(repository: GitRepository) -> str:
    storage = repository.settings.get("lfs.storage") or "lfs"
    return f"{join_path(repository.paths.common_directory, storage)}/objects"


def find_referenced_files(
    repository: GitRepository, has_object: Callable[[bytes], bool]
) -> Iterator[tuple[str, str]]:
    """Yield the `.git`-relative name and the path of each cached file with a referenced pointer.

    `has_object` receives the blob id of the file's pointer.
    """
    file_system = repository.file_system
    for path in walk_paths(file_system, get_cache_directory(repository)):
        oid = path[-64:]
        file_stat = file_system.stat(path)
        if not (file_stat and file_stat.kind == "file" and oid.isascii() and oid.isalnum()):
            continue
        pointer = format_pointer(oid, file_stat.size)
        if has_object(repository.object_format.compute_id(BLOB, pointer)):
            yield f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}", path


def format_pointer(oid: str, size: int) -> bytes:
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {size}\n".encode()
