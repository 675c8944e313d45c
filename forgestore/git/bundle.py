"""List the commits of a git bundle (gitformat-bundle) or of a pack outside any repository.

dulwich reads a whole bundle into memory, and parses its pack as SHA-1 even if it is SHA-256.
"""

import io
from collections.abc import Iterator

from forgestore.fs.protocol import FileSystem
from forgestore.git import objects, pack_format
from forgestore.git.objects import BLOB, COMMIT, TREE, ObjectFormat

BUNDLE_SUFFIXES = ("bundle", ".bdl", ".pack")

_PACK_MAGIC = b"PACK\0\0\0"
_SIGNATURES = (b"# v2 git bundle\n", b"# v3 git bundle\n", _PACK_MAGIC)


def is_bundle_or_pack(header: bytes) -> bool:
    return header.startswith(_SIGNATURES)


def iter_commit_ids(
    file_system: FileSystem, path: str, object_format: ObjectFormat
) -> Iterator[bytes]:
    """Yield the ids of the tips, the prerequisites, and each non-delta commit and its parents.

    Other file types yield nothing. Git writes commits first, so reading stops at a tree or a blob.
    """
    with file_system.open(path) or io.BytesIO() as file:
        if not is_bundle_or_pack(file.read(16)):
            return
    mapped_file = file_system.map_file(path)
    data = memoryview(mapped_file)
    pack_offset = 0 if data[: len(_PACK_MAGIC)] == _PACK_MAGIC else mapped_file.find(b"\n\n") + 2
    for line in bytes(data[:pack_offset]).splitlines()[1:]:
        if line and not line.startswith(b"@"):
            yield bytes.fromhex(line.removeprefix(b"-").partition(b" ")[0].decode())
    pack = data[pack_offset:]
    entries = pack_format.iter_pack_entries(pack, object_format.id_size, objects.MAX_OBJECT_BYTES)
    for object_type, content in entries:
        if object_type in (TREE, BLOB):
            return
        if object_type == COMMIT:
            _, parent_ids = objects.parse_commit_links(content)
            yield object_format.compute_id(object_type, content)
            yield from parent_ids
