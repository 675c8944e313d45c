"""The properties of a task that sealing and auditing need."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from forgestore.base.encoding import to_text
from forgestore.base.seal_mode import Mode
from forgestore.errors import ForgestoreError
from forgestore.fs.protocol import join_path
from forgestore.leaks.seal import git_usage
from forgestore.leaks.seal.git_usage import GitReference

if TYPE_CHECKING:
    from forgestore.task.listing import EntryStreamer, ListingEntry
    from forgestore.task.solution.fragments import AuditInput
    from forgestore.task.tree import TaskTree

_MAX_SCRIPT_BYTES = 4 << 20


class BuildContext(NamedTuple):
    """A package's `environment/`. If it has no Dockerfile, Harbor uploads it to the workdir."""

    entries: Sequence[ListingEntry]
    read_entry: EntryStreamer
    is_uploaded: bool


class TaskSpec(NamedTuple):
    """The inputs for sealing and auditing one task.

    `mode` and `workdir` are None unless the task sets them. `audit_input` is None if no task was
    specified.
    """

    task_id: str = ""
    mode: Mode | None = None
    workdir: str | None = None
    git_references: tuple[GitReference, ...] = ()
    audit_input: AuditInput | None = None
    environment: tuple[str, ...] = ()
    context: BuildContext | None = None
    variables: tuple[str, ...] = ()
    """The variables in `environment`, plus the solution's and the verifier's variables."""

    def resolve_workdir(self, root: str, default_workdir: str | None) -> str:
        """Return the task's workdir, or `root` if `default_workdir` is None (directory targets)."""
        return root if default_workdir is None else join_path(default_workdir, self.workdir or "")


def build_spec(
    task_id: str,
    tree: TaskTree,
    settings: Mapping[str, Any],
    read_entry: EntryStreamer,
    *,
    for_sealing: bool = True,
) -> TaskSpec:
    """Build the spec of the package `tree`. Raise ValueError for invalid `[metadata.forgestore]`.

    Scripts are parsed for git usage only if `for_sealing` is true: an audit does not need the
    result, and parsing would take a third of its time.
    """
    from forgestore.task import config, visibility
    from forgestore.task.solution.fragments import AuditInput, extract_fragments

    scripts = (
        (to_text(path), tree.read_file(path) or b"")
        for path, entry in visibility.iter_files_run_in_agent_image(tree, settings)
        if for_sealing and entry.size <= _MAX_SCRIPT_BYTES
    )
    forgestore_settings = config.parse_forgestore_settings(settings)
    context = None
    if entries := visibility.list_context_files(tree):
        context = BuildContext(entries, read_entry, visibility.is_environment_uploaded(tree))
    return TaskSpec(
        task_id=task_id,
        mode=forgestore_settings.seal,
        workdir=config.get_workdir(settings),
        git_references=tuple(git_usage.find_references(scripts)),
        audit_input=AuditInput(
            extract_fragments(tree),
            forgestore_settings.waive,
            is_about_git=forgestore_settings.seal == "off",
        ),
        environment=config.get_env_assignments(settings, "environment"),
        context=context,
        variables=config.get_env_assignments(settings, "environment", "solution", "verifier"),
    )


def read_spec(path: str | os.PathLike[str]) -> TaskSpec:
    """Build the spec of the package in the directory `path`."""
    from forgestore.storage.content.writer import HashingSink
    from forgestore.task import config
    from forgestore.task.scanner import DirectoryScan
    from forgestore.task.tree import TaskTree

    directory = os.fsencode(os.path.realpath(path))
    scan = DirectoryScan(directory, [b".git"])
    tree = TaskTree(scan.read_files(HashingSink()), scan.reread_file)
    try:
        if not scan.problems:
            task_id = to_text(os.path.basename(directory))
            settings = config.read_config(tree)
            return build_spec(task_id, tree, settings, create_entry_reader(directory))
    except ValueError as error:
        scan.add_problem(config.CONFIG_FILENAME, str(error))
    hint = "--task takes the directory of one package, which contains task.toml"
    raise ForgestoreError(f"{os.fspath(path)} cannot be read as a task", hint, scan.problems)


def create_entry_reader(directory: bytes) -> EntryStreamer:
    return partial(_read_verified_entry, directory)


def _read_verified_entry(directory: bytes, entry: ListingEntry) -> Iterator[bytes]:
    import hashlib

    path = os.path.join(directory, entry.path)
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
            yield chunk
    if hasher.digest() != entry.digest:
        raise ForgestoreError(f"{to_text(path)} changed while it was read", "run the command again")
