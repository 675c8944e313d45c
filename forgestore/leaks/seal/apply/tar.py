"""Apply a seal plan to tars: remove members, and encode the members of each new `.git`."""

import posixpath
import re
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO

from forgestore.fs import overlay
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import DirectoryNode, LayerTree
from forgestore.fs.protocol import Stat
from forgestore.fs.random_access import FileSlice
from forgestore.fs.tar.members import DIRECTORY, TarMember
from forgestore.fs.tar.splitter import BLOCK_SIZE
from forgestore.git import bundle, discovery
from forgestore.leaks.seal.git_dir_writer import StagedGitDir
from forgestore.leaks.seal.plan import SealPlan

END_OF_ARCHIVE = bytes(2 * BLOCK_SIZE)
_CHUNK_BYTES = 1 << 20
_XATTR_PREFIX = "SCHILY.xattr."
# These attributes hide the contents of lower layers.
_IS_OVERLAY_XATTR = re.compile(r".*\.xattr\.(trusted|user)\.overlay\.").match


def find_members_to_delete(files: LayeredFileSystem, plan: SealPlan) -> list[set[TarMember]]:
    """Return the members to delete from each layer.

    These include every repository that a later layer deleted.
    """
    replaced_paths = [git_dir.path for git_dir in plan.staged_git_dirs]
    deleted_prefixes = _to_prefixes([*plan.paths_to_delete, *replaced_paths])
    listings = (overlay.iter_listings(layer.root) for layer in files.layers)
    git_dirs = [path for listing in listings for path in discovery.find_git_directories(listing)]
    git_prefixes = _to_prefixes(git_dirs)

    def should_delete(member: TarMember, preserved_prefixes: tuple[str, ...]) -> bool:
        path = member.path + "/"
        if path.startswith(deleted_prefixes):
            return True
        if member.path.endswith(bundle.BUNDLE_SUFFIXES):
            if path.startswith(preserved_prefixes):
                return False
            if not files.is_visible(member):
                header = member.file.pread(member.data_offset, min(member.size, 16))
                return bundle.is_bundle_or_pack(header) or path.startswith(git_prefixes)
        if not path.startswith(git_prefixes) or path.startswith(preserved_prefixes):
            return False
        if member.type == DIRECTORY:
            node = files.find_node(member.path)
            return not (isinstance(node, DirectoryNode) and node.path == member.path)
        return not files.is_visible(member)

    # Files in a lower layer are not part of a preserved repository that later replaced them.
    members_by_layer = list[set[TarMember]]()
    preserved_paths = plan.preserved_paths
    for layer in reversed(files.layers):
        preserved_prefixes = _to_prefixes(preserved_paths)
        candidates = layer.members
        if not (deleted_prefixes or git_prefixes):
            candidates = [
                member for member in candidates if member.path.endswith(bundle.BUNDLE_SUFFIXES)
            ]
        members_by_layer.append(
            {member for member in candidates if should_delete(member, preserved_prefixes)}
        )
        preserved_paths = [
            path for path in preserved_paths if not overlay.hides_directory(layer.root, path)
        ]
    return members_by_layer[::-1]


def remove_members(layer: LayerTree, members_to_delete: set[TarMember]) -> Iterator[bytes]:
    """Yield the tar of `layer` without `members_to_delete` and the end-of-archive blocks.

    The other members are copied verbatim, except hard links that share data with a deleted member.
    """
    affected_inodes = {member.origin or member for member in members_to_delete}
    link_targets = {inode: inode for inode in affected_inodes - members_to_delete}
    offset = 0
    for member in layer.members:
        if member in members_to_delete or member.origin in affected_inodes:
            yield from _read_chunks(FileSlice(layer.file, offset, member.start - offset))
            offset = member.end
            if member.origin and member not in members_to_delete:
                link_target = link_targets.setdefault(member.origin, member)
                yield from _rewrite_hard_link(member, link_target)
    end = layer.members[-1].end if layer.members else 0
    yield from _read_chunks(FileSlice(layer.file, offset, end - offset))
    yield bytes(max(end - max(layer.file.size, offset), 0))  # the final padding may be missing


def encode_top_layer(files: LayeredFileSystem, git_dirs: Sequence[StagedGitDir]) -> Iterator[bytes]:
    """Yield a layer that contains `git_dirs` and their parent directories.

    The parents are explicit members, because implicit directories would reset their owners and
    modes.
    """
    parents = set()
    for path in (git_dir.path for git_dir in git_dirs):
        while (path := posixpath.dirname(path)) != "/":
            parents.add(path)
    for node in map(files.find_node, sorted(parents)):
        if isinstance(node, DirectoryNode) and node.member:
            info = node.member.to_tar_info()
            yield _encode_header(info, node.path[1:], *filter(_IS_OVERLAY_XATTR, info.pax_headers))
    for git_dir in sorted(git_dirs, key=lambda git_dir: git_dir.path):
        yield from encode_git_dir(files, git_dir, git_dir.path[1:])
    yield END_OF_ARCHIVE


def encode_git_dir(
    files: LayeredFileSystem, git_dir: StagedGitDir, member_name: str
) -> Iterator[bytes]:
    """Yield the contents of `git_dir` as tar members below `member_name`."""
    old_member = _get_member(files, git_dir.path)
    owner_info = old_member.to_tar_info() if old_member else tarfile.TarInfo()
    for relative_path, file_stat in git_dir.file_stats.items():
        info = _apply_file_stat(tarfile.TarInfo(), file_stat)
        if (info.uid, info.gid) == (owner_info.uid, owner_info.gid):
            info.uname = owner_info.uname
            info.gname = owner_info.gname
        old_counterpart = _get_member(files, posixpath.join(git_dir.path, relative_path))
        records = old_counterpart.pax_records.items() if old_counterpart else ()
        info.pax_headers = {
            key: value
            for key, value in records
            if key.startswith(_XATTR_PREFIX) and not _IS_OVERLAY_XATTR(key)
        }
        yield _encode_header(info, posixpath.join(member_name, relative_path))
        if file_stat.kind == "file":
            staged_path = git_dir.staging_directory / relative_path
            yield from _read_padded(staged_path.open("rb"), file_stat.size)


def _get_member(files: LayeredFileSystem, path: str) -> TarMember | None:
    node = files.find_node(path)
    return node.member if isinstance(node, DirectoryNode) else node


def _rewrite_hard_link(link: TarMember, link_target: TarMember) -> Iterator[bytes]:
    """Yield `link` as a hard link to `link_target`, or as a regular file if it is that member.

    The first remaining link to a deleted member becomes a regular file with that member's data.
    """
    assert link.origin
    if link_target is not link:
        info = link.to_tar_info()
        info.linkname = link_target.name
        yield _encode_header(info, link.name, "linkpath")
        return
    info = link.origin.to_tar_info()
    data = link.open()
    sparse_keys = [key for key in info.pax_headers if key.startswith("GNU.sparse.")]
    info = _apply_file_stat(info, link.stat()) if data else info
    yield _encode_header(info, link.name, "size", "uid", "gid", *sparse_keys)
    if data:
        yield from _read_padded(data, info.size)


def _apply_file_stat(info: tarfile.TarInfo, file_stat: Stat) -> tarfile.TarInfo:
    info.type = tarfile.DIRTYPE if file_stat.kind == "folder" else tarfile.REGTYPE
    info.mode = file_stat.mode
    info.uid = file_stat.uid
    info.gid = file_stat.gid
    info.mtime = file_stat.mtime
    info.size = file_stat.size
    return info


def _encode_header(info: tarfile.TarInfo, name: str, *stale_keys: str) -> bytes:
    info.name = name
    info.pax_headers = {
        key: value for key, value in info.pax_headers.items() if key not in ("path", *stale_keys)
    }
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


def _read_padded(file: IO[bytes], file_size: int) -> Iterator[bytes]:
    yield from _read_chunks(file)
    yield bytes(-file_size % BLOCK_SIZE)


def _read_chunks(file: IO[bytes] | FileSlice) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def _to_prefixes(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple({path.rstrip("/") + "/" for path in paths})
