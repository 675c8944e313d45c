"""The files and environment that an agent can read, and its task's starting sources."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from operator import eq

from forgestore.base.encoding import to_text
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.protocol import FileSystem, is_within, join_path, read_file
from forgestore.git import discovery
from forgestore.git.repository import GitRepository, translate_git_errors

_MAX_SOURCE_BYTES = 16 << 20
_ARTIFACT_SUFFIX = re.compile(r"(?:\.(?:patch|diff|orig|rej|bak|old|save|swp|pyc|map)|~)$")
_NON_SOURCE_DIRECTORY = re.compile(
    r"/(?:\.[^/]+|(?:site|dist)-packages|node_modules|__pycache__|build|dist|target|venv|solution"
    r"|[^/]+\.egg-info)/"
)


@dataclass(eq=False)
class AgentView:
    """The file system and environment that a task's agent can read.

    `environment` contains the variables that the agent's processes inherit, and `build_history` the
    commands that built the image. `source_roots` contain starting sources, like `workdir`. For an
    unbuilt task, only the layer at `upload_layer_index` is certain to reach the agent.
    """

    files: FileSystem
    root: str
    workdir: str
    environment: Sequence[str] = ()
    build_history: Sequence[str] = ()
    is_built: bool = True
    upload_layer_index: int | None = None
    source_roots: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.workdir = self.files.resolve_path(self.workdir) or self.workdir

    @cached_property
    def repositories(self) -> list[GitRepository]:
        repository_paths = discovery.find_repositories(self.files, self.root)
        return [GitRepository(self.files, paths) for paths in repository_paths]

    @cached_property
    def checkouts(self) -> list[GitRepository]:
        """The checkouts in or enclosing `workdir`, or else all non-hidden checkouts."""
        candidates = [repository for repository in self.repositories if repository.paths.work_tree]
        # A `.git` with no files next to it was moved there. Ignore it unless it is the only `.git`.
        populated_checkouts = [
            checkout
            for checkout in candidates
            if len(self.files.list_directory(checkout.paths.path)) > 1
        ]
        candidates = populated_checkouts or candidates
        in_scope = [
            checkout
            for checkout in candidates
            if is_within(checkout.paths.path, self.workdir) and self.workdir != "/"
        ]
        if all("/." in checkout.paths.path[len(self.workdir) :] for checkout in in_scope):
            in_scope = []
        enclosing_checkouts = [
            checkout
            for checkout in candidates
            if is_within(self.workdir, checkout.paths.path) and checkout not in in_scope
        ]
        in_scope += enclosing_checkouts[-1:]
        return in_scope or [
            repository
            for repository in candidates
            if "/." not in repository.paths.path[len(self.root) - 1 :]
        ]

    @cached_property
    def tracked_paths(self) -> set[str]:
        return {
            join_path(checkout.paths.path, path)
            for checkout in self.checkouts
            for path in list_tracked_paths(checkout)
        }

    @property
    def has_sources(self) -> bool:
        return bool(self.checkouts or self.source_roots) or self.workdir != "/"

    def is_source(self, path: str, extra_roots: Sequence[str] = ()) -> bool:
        """Return whether `path` is one of the task's starting sources.

        In a checkout, these are the tracked files. Elsewhere, they are the files below `workdir`,
        `source_roots` or `extra_roots` whose paths do not indicate an artifact or a dependency.
        """
        if _ARTIFACT_SUFFIX.search(path):
            return False
        if path in self.tracked_paths:
            return True
        if any(is_within(path, checkout.paths.path) for checkout in self.checkouts):
            return False
        containing_roots = (
            root
            for root in (self.workdir, *self.source_roots, *extra_roots)
            if root != "/" and is_within(path, root)
        )
        return any(not _NON_SOURCE_DIRECTORY.search(path, len(root)) for root in containing_roots)

    def find_candidate_paths(self, target: str) -> list[str]:
        """Return the files that the solution path `target` may refer to, most likely first."""
        reversed_components = target.split("/")[::-1]

        def compute_rank(path: str) -> tuple[bool, bool, bool, int, int]:
            matches = map(eq, path.split("/")[::-1], reversed_components, strict=False)
            common_suffix_length = sum(takewhile(bool, matches))
            is_source = self.is_source(path)
            may_be_source = self.is_source(path, ["", self.root])
            return (
                path != target,
                not is_source,
                not may_be_source,
                -common_suffix_length,
                path.count("/"),
            )

        directories = self._directories_by_name.get(reversed_components[0], ())
        paths = (join_path(directory, reversed_components[0]) for directory in directories)
        return sorted(paths, key=compute_rank)

    def get_layer_index(self, path: str) -> int | None:
        if isinstance(self.files, LayeredFileSystem) and (node := self.files.find_node(path)):
            return self.files.get_layer_index(node)
        return None

    def read_file(self, path: str) -> bytes | None:
        with suppress(ValueError, PermissionError):
            return read_file(self.files, path, _MAX_SOURCE_BYTES)
        return None

    @cached_property
    def _directories_by_name(self) -> dict[str, list[str]]:
        directories = defaultdict(list)
        for directory, names in self.files.walk_directories(self.root):
            for name in names:
                directories[name].append(directory)
        return directories


def list_tracked_paths(repository: GitRepository) -> list[str]:
    """Return the paths in the index, or in HEAD if there is no index, or [] on corruption."""
    with suppress(ValueError), translate_git_errors():
        if repository.index is None and (tree := repository.read_head_tree_id()):
            return [to_text(entry.name) for entry in repository.database.list_tree_files(tree)]
        return [posixpath.normpath(to_text(entry.path)) for entry in repository.index or ()]
    return []
