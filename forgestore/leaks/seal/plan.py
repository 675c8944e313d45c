"""The changes that sealing makes to a file system."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from forgestore.errors import Problem
from forgestore.leaks.seal.git_dir_writer import StagedGitDir


class Handled(msgspec.Struct, frozen=True):
    """The report of the changes that sealing makes to one repository.

    `action` is `history`, `squash`, `removed`, or `kept` for a repository unrelated to the task.
    `dropped_files` lists the entries of the old `.git` that the new `.git` does not have. `deleted`
    lists the other paths that are removed with it.
    """

    path: str
    action: str
    changed: bool
    reason: str | None = None
    head: str | None = None
    branch: str | None = None
    commits: int = 0
    objects: int = 0
    tags: list[str] = []
    dropped_objects: int = 0
    dropped_refs: list[str] = []
    dropped_files: list[str] = []
    deleted: list[str] = []


type StagingPathFactory = Callable[[str], Path]
"""A function that maps a checkout's work tree to an unused staging path for its new `.git`."""


@dataclass
class SealPlan:
    """The changes that seal a file system.

    Installing `staged_git_dirs` and then removing `paths_to_delete`, each in order, keeps every
    checkout usable. `preserved_paths` are the directories of unrelated repositories. `ids_before`
    and `ids_after` are the queried object ids that exist in some repository before and after
    sealing.
    """

    repositories: list[Handled] = field(default_factory=list)
    staged_git_dirs: list[StagedGitDir] = field(default_factory=list)
    paths_to_delete: list[str] = field(default_factory=list)
    preserved_paths: list[str] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    ids_before: set[str] = field(default_factory=set)
    ids_after: set[str] = field(default_factory=set)
    remotes: set[str] = field(default_factory=set)
