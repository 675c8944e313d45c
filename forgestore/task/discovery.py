"""Find the packages at or below the given paths."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from forgestore.base.encoding import to_text
from forgestore.errors import Problem
from forgestore.task import config
from forgestore.task.listing import is_task_id

_MAX_SAMEFILE_CHECKS = 8  # bounds deduplication; an id with more directories is rejected anyway
_SKIPPED_DIRECTORIES = (b".git", b".forgestore")


@dataclass
class DiscoveredPackages:
    """The absolute path of each package by task id, with the problems and notes of the search.

    Each of `problems` concerns one candidate package. `bad_paths` concern the caller's arguments.
    """

    packages: dict[str, bytes] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    bad_paths: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)


def discover_packages(
    paths: Iterable[str | os.PathLike[str]], prefix: str = ""
) -> DiscoveredPackages:
    """Find the packages at or below `paths`. A task id is `prefix` plus the directory name."""
    result = DiscoveredPackages()
    directories_by_id = dict[str, list[bytes]]()
    for path in paths:
        root = _resolve_parent(os.fsencode(path))
        problem_count = len(result.problems)
        directories = _find_package_directories(root, result) if os.path.isdir(root) else []
        if not directories and len(result.problems) == problem_count:
            result.bad_paths.append(Problem(os.fspath(path), _describe_missing_package(root)))
        for directory in directories:
            task_id = prefix + to_text(directory.rpartition(b"/")[2])
            id_directories = directories_by_id.setdefault(task_id, [])
            candidates = id_directories[:_MAX_SAMEFILE_CHECKS]
            if not any(os.path.samefile(directory, candidate) for candidate in candidates):
                id_directories.append(directory)
    for task_id, (first_directory, *duplicates) in sorted(directories_by_id.items()):
        if duplicates:
            duplicate_paths = ", ".join(map(to_text, duplicates))
            reason = (
                f"has the same id {task_id} as {duplicate_paths}; "
                "add them separately, with a prefix"
            )
            result.problems.append(Problem(to_text(first_directory), reason))
        elif is_task_id(task_id):
            result.packages[task_id] = first_directory
        else:
            reason = f"cannot have the id {task_id!r}"
            result.problems.append(Problem(to_text(first_directory), reason))
    return result


def _resolve_parent(path: bytes) -> bytes:
    """Make `path` absolute without resolving its last component, which is the task id."""
    parent, name = os.path.split(path.rstrip(b"/") or path)
    if name in (b"", b".", b".."):
        return os.path.realpath(path) if path else path
    return os.path.join(os.path.realpath(parent), name)


def _find_package_directories(root: bytes, result: DiscoveredPackages) -> list[bytes]:
    packages = []
    stack = [root]
    while stack:
        directory = stack.pop()
        if _is_package(directory):
            packages.append(directory)
            continue
        try:
            with os.scandir(directory) as entries:
                children = {
                    entry.name: entry for entry in entries if entry.name not in _SKIPPED_DIRECTORIES
                }
        except OSError as error:
            result.problems.append(Problem(to_text(directory), f"cannot be read: {error.strerror}"))
            continue
        if b"instruction.md" in children and b"tests" in children:
            reason = "has instruction.md and tests/, but no task.toml"
            result.problems.append(Problem(to_text(directory), reason))
            continue
        for child in children.values():
            if child.is_dir(follow_symlinks=False):
                stack.append(child.path)
            elif child.is_symlink() and os.path.isdir(child.path):
                reason = "is a link, and was not followed; pass its path to add its target"
                result.notes.append(Problem(to_text(child.path), reason))
    return sorted(packages)


def _is_package(directory: bytes) -> bool:
    return os.path.lexists(directory + b"/" + config.CONFIG_FILENAME)


def _describe_missing_package(path: bytes) -> str:
    if os.path.isdir(path):
        return "contains no package: no task.toml was found at or below it"
    return "is not a directory" if os.path.exists(path) else "does not exist"
