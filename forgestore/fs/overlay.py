"""Merge image layers with the semantics of Docker's overlay2 storage driver."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from forgestore.fs.protocol import DirectoryListing
from forgestore.fs.random_access import RandomAccessFile
from forgestore.fs.tar import members
from forgestore.fs.tar.members import TarMember

_WHITEOUT_PREFIX = ".wh."
_OPAQUE_MARKER = ".wh..wh..opq"
_MAX_SYMLINKS = 40
_MAX_PATH_LENGTH = 4096  # Linux's PATH_MAX
_BASE_PATH_BUDGET_BYTES = 64 << 20
_MAX_PATH_EXPANSION_RATIO = 16
"""The limit on the total path length of implicit directories, per byte of the tar.

It applies in addition to `_BASE_PATH_BUDGET_BYTES`. One name can imply thousands of directories.
"""


@dataclass
class DirectoryNode:
    """A directory in a layer's tree.

    `member` is None for an implicit directory. `whiteouts` and `opaque` hide entries of lower
    layers.
    """

    file: RandomAccessFile | None
    path: str
    member: TarMember | None = None
    children: dict[str, DirectoryNode | TarMember] = field(default_factory=dict)
    whiteouts: set[str] = field(default_factory=set)
    opaque: bool = False


class LayerTree:
    """The directory tree of one tar. The constructor raises ValueError if the tar is malformed.

    A standalone tar, unlike a layer, has no whiteouts and must have an end-of-archive marker.
    Members are placed under `base_directory`, which defaults to the root.
    """

    def __init__(
        self, file: RandomAccessFile, *, is_standalone: bool = False, base_directory: str = ""
    ) -> None:
        self.file = file
        self.base_directory = base_directory
        self.root = DirectoryNode(file, "")
        self.members = list(members.iter_members(file, require_end_marker=is_standalone))
        self._is_standalone = is_standalone
        self._parent_cache: dict[str, DirectoryNode] = {}
        self._path_budget = _BASE_PATH_BUDGET_BYTES + _MAX_PATH_EXPANSION_RATIO * file.size
        for member in self.members:
            self._add_member(member)
        self._parent_cache.clear()

    def _add_member(self, member: TarMember) -> None:
        if len(member.name) > _MAX_PATH_LENGTH or len(member.link_target) > _MAX_PATH_LENGTH:
            raise ValueError(
                f"{member.name[:80]} has a path past the limit of {_MAX_PATH_LENGTH:,} characters"
            )
        directory, _, name = member.name.rstrip("/").rpartition("/")
        if name in ("", ".", ".."):
            directory, _, name = members.normalize_path(member.name).rpartition("/")
        if not name:
            if member.type == members.DIRECTORY and not self.base_directory:
                self.root.member = member
            return
        parent = self._parent_cache.get(directory) or self._create_parent(directory)
        member.path = f"{parent.path}/{name}"
        existing_node = parent.children.get(name)
        if isinstance(existing_node, DirectoryNode) and member.type == members.DIRECTORY:
            existing_node.member = member
            return
        if existing_node:
            self._parent_cache.clear()
        parent.whiteouts.discard(name)  # a later member replaces an earlier whiteout too
        if name == _OPAQUE_MARKER and not self._is_standalone:
            parent.opaque = parent is not self.root  # overlayfs ignores an opaque root
        elif name.startswith(_WHITEOUT_PREFIX) and not self._is_standalone:
            parent.whiteouts.add(name.removeprefix(_WHITEOUT_PREFIX))
        elif member.type == members.DIRECTORY:
            parent.children[name] = DirectoryNode(self.file, member.path, member)
        elif members.is_null_device(member):  # overlayfs's native whiteout
            parent.whiteouts.add(name)
        else:
            if member.type == members.HARD_LINK:
                self._resolve_hard_link(member)
            parent.children[name] = member

    def _create_parent(self, directory: str) -> DirectoryNode:
        path = self.base_directory + members.normalize_path(directory)
        parent = resolve_node(self.root, path, create=True)
        if not isinstance(parent, DirectoryNode):
            raise ValueError(f"{directory} has members under it but is not a directory")
        if parent.member is None:
            self._path_budget -= parent.path.count("/") * len(parent.path)
            if self._path_budget < 0:
                raise ValueError(
                    "member names imply more directories than the limit for the tar size"
                )
        self._parent_cache[directory] = parent
        return parent

    def _resolve_hard_link(self, member: TarMember) -> None:
        target_path = self.base_directory + members.normalize_path(member.link_target)
        target = resolve_node(self.root, target_path, follow=False)
        if not isinstance(target, TarMember):
            raise ValueError(
                f"{member.name} is a hard link to {member.link_target}, which is not in its layer"
            )
        inode = member.origin = target.origin or target
        inode.raw_fields = member.raw_fields  # the link's header is applied to the inode
        for key in ("uid", "gid", "mtime"):
            inode.pax_records[key] = member.pax_records.get(key, "")


def apply_layer(lower: DirectoryNode, upper: DirectoryNode) -> DirectoryNode:
    """Return the tree that results from applying `upper` to `lower`, without modifying either."""
    merged_root = replace(lower)
    stack = [(merged_root, upper)]
    while stack:
        target, source = stack.pop()
        target.file = source.file
        target.member = source.member
        target.children = {} if source.opaque else dict(target.children)
        for name in source.whiteouts:
            target.children.pop(name, None)
        for name, node in source.children.items():
            existing_node = target.children.get(name)
            if isinstance(node, DirectoryNode) and isinstance(existing_node, DirectoryNode):
                target.children[name] = merged_child = replace(existing_node)
                stack.append((merged_child, node))
            else:
                target.children[name] = node
    return merged_root


def hides_directory(root: DirectoryNode, path: str) -> bool:
    """Return whether the layer `root` deletes or replaces a lower directory at `path`."""
    directory = root
    for name in filter(None, path.split("/")):
        node = directory.children.get(name)
        if name in directory.whiteouts or isinstance(node, TarMember) or (node and node.opaque):
            return True
        if node is None:
            break
        directory = node
    return False


def resolve_node(
    root: DirectoryNode, path: str, *, follow: bool = True, create: bool = False
) -> DirectoryNode | TarMember | None:
    """Resolve `path` as the kernel would in a chroot. `create` adds missing directories."""
    ancestors = [root]
    components = path.split("/")[::-1]
    link_count = 0
    while components:
        name = components.pop()
        directory = ancestors[-1]
        if name in ("", ".", ".."):
            if name == ".." and len(ancestors) > 1:
                ancestors.pop()
            continue
        node = directory.children.get(name)
        if node is None and create and len(directory.path) < _MAX_PATH_LENGTH:
            node = directory.children[name] = DirectoryNode(root.file, f"{directory.path}/{name}")
        if isinstance(node, DirectoryNode):
            ancestors.append(node)
            continue
        inode = node and (node.origin or node)
        may_follow = (follow or components) and link_count < _MAX_SYMLINKS
        if inode and inode.type == members.SYMLINK and may_follow:
            link_count += 1
            components += inode.link_target.split("/")[::-1]
            if inode.link_target.startswith("/"):
                del ancestors[1:]
        else:
            return None if components or link_count == _MAX_SYMLINKS else node
    return ancestors[-1]


def walk_nodes(root: DirectoryNode) -> Iterator[DirectoryNode]:
    """Yield `root` and every directory below it, parents first."""
    stack = [root]
    while stack:
        directory = stack.pop()
        yield directory
        children = directory.children.values()
        subdirectories = [node for node in children if type(node) is DirectoryNode]
        stack += sorted(subdirectories, key=lambda node: node.path, reverse=True)


def iter_listings(root: DirectoryNode) -> Iterator[DirectoryListing]:
    return ((directory.path or "/", sorted(directory.children)) for directory in walk_nodes(root))
