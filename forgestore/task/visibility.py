"""Classify a task's files as hidden from its agent or possibly visible to it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from forgestore.task import compose, listing
from forgestore.task.image_slots import has_separate_verifier
from forgestore.task.listing import ListingEntry
from forgestore.task.tree import TaskTree

_POSSIBLE_REPOSITORY_PATH = re.compile(
    rb"\.(?i:tar|t?gz|t?xz|t?bz2?|t?zst|lzma|zip|bundle|pack)(?:\.part\d+)?\0|/objects/"
)
_STEP_DIRECTORY = re.compile(rb"steps/[^/]+")


def iter_hidden_files(
    tree: TaskTree, directory_name: bytes
) -> Iterator[tuple[bytes, ListingEntry]]:
    """Yield the files in each `solution` or `tests` directory, with their paths in Harbor."""
    steps = [
        entry.path + b"/"
        for entry in tree.list_descendants(b"steps")
        if _STEP_DIRECTORY.fullmatch(entry.path)
    ]
    for directory in (prefix + directory_name for prefix in (b"", *steps)):
        resolved_path = tree.resolve_path(directory) if tree.is_directory(directory) else None
        for entry in tree.list_descendants(resolved_path) if resolved_path else ():
            if file := tree.find_file(entry.path):
                yield directory + entry.path.removeprefix(resolved_path or b""), file


def iter_files_run_in_agent_image(
    tree: TaskTree, settings: Mapping[str, Any]
) -> Iterator[tuple[bytes, ListingEntry]]:
    """Yield the solution files, and the test files unless the verifier has a separate image."""
    yield from iter_hidden_files(tree, b"solution")
    if not has_separate_verifier(tree, settings):
        yield from iter_hidden_files(tree, b"tests")


def list_context_files(tree: TaskTree) -> list[ListingEntry]:
    return listing.get_file_entries(tree.list_descendants(b"environment"))


def is_environment_uploaded(tree: TaskTree) -> bool:
    """Return whether Harbor uploads `environment/` to the workdir instead of building it."""
    build_files = b"Dockerfile", compose.COMPOSE_FILENAME
    return not any(tree.find_file(b"environment/" + name) for name in build_files)


def may_leak(tree: TaskTree) -> bool:
    """Return whether `environment/` is uploaded, or may contain a git repository."""
    paths = b"".join([entry.path + b"\0" for entry in tree.list_descendants(b"environment")])
    if not paths:
        return False
    return bool(_POSSIBLE_REPOSITORY_PATH.search(paths)) or is_environment_uploaded(tree)
