"""Find how a task's tests and solution use git, and whether sealing would break them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from forgestore.base.encoding import to_text
from forgestore.base.seal_mode import Mode
from forgestore.errors import Problem
from forgestore.fs.protocol import FileSystem, is_within, read_file
from forgestore.leaks.seal import script_parser
from forgestore.leaks.seal.plan import SealPlan
from forgestore.leaks.seal.script_parser import GitCommand

GitReferenceKind = Literal["revision", "id", "name", "ancestors", "repository", "path"]

_IS_REVISION_COMMAND = re.compile(
    "archive|bisect|blame|branch|cat-file|checkout|cherry-pick|diff|diff-tree|fetch|format-patch"
    "|fsck|log|ls-tree|merge|merge-base|notes|pull|push|read-tree|rebase|reflog|reset|restore"
    "|rev-list|rev-parse|revert|show|show-ref|stash|switch|tag|worktree"
).fullmatch
_IS_REPOSITORY_COMMAND = re.compile(
    "add|am|clean|commit|describe|grep|ls-files|mv|remote|rm|status|submodule|update-index"
).fullmatch
_HEAD_MOVING_SUBCOMMANDS = {
    "am",
    "checkout",
    "cherry-pick",
    "commit",
    "merge",
    "rebase",
    "reset",
    "switch",
}
_STATE_FILES = {"merge": "MERGE_HEAD", "rebase": "rebase-merge", "cherry-pick": "CHERRY_PICK_HEAD"}
_HISTORY_SEARCHES = {"reflog": "logs", "-g": "logs", "fsck": "lost objects", "--all": "other refs"}
_MAX_ID_FILE_BYTES = 1024
_STASH_READING_ACTIONS = {"pop", "apply", "show", "branch"}


class GitReference(NamedTuple):
    """An object, ref, path or feature of git that a script depends on.

    The kind `revision` is an object id that is passed to git. `id` is an object id that only
    appears in a file.
    """

    kind: GitReferenceKind
    value: str
    location: str


def find_references(files: Iterable[tuple[str, bytes]]) -> list[GitReference]:
    """Return the git references in a task's withheld `files`, given as (package path, content)."""
    lines_by_path = {
        path: lines
        for path, data in files
        if (lines := script_parser.extract_code_lines(path, data))
    }
    commands = {
        path: script_parser.parse_git_commands(path, lines) for path, lines in lines_by_path.items()
    }
    solution_subcommands = {
        command.subcommand
        for path in commands
        if _is_solution_path(path)
        for command in commands[path]
    }
    resolver = script_parser.ObjectIdResolver(lines_by_path)
    references = list[GitReference]()
    for path, script in commands.items():
        # If a script creates its own repository, any of its commands may refer to that repository.
        creates_repository = any(command.subcommand in ("init", "clone") for command in script)
        created_names = set() if _is_solution_path(path) else solution_subcommands & {"commit"}
        for script_reference in _find_script_references(script, created_names, resolver):
            if not creates_repository:
                references.append(script_reference)
            elif script_reference.kind in ("revision", "id"):
                references.append(script_reference._replace(kind="id"))
    references += [
        GitReference("path", *path_use)
        for path in lines_by_path
        for path_use in script_parser.find_absolute_paths(path, lines_by_path[path])
    ]
    unique_references: dict[tuple[GitReferenceKind, str], GitReference] = {}
    for reference in references:
        unique_references.setdefault((reference.kind, reference.value), reference)
    return list(unique_references.values())


def find_external_references(
    references: Sequence[GitReference], files: FileSystem | None, variables: Sequence[str]
) -> list[GitReference]:
    """Return the object ids that a script may pass to git from `variables` or an image file."""
    used_variables = {
        name
        for reference in references
        if reference.kind == "name"
        for name in script_parser.find_variable_names(reference.value)
    }
    split_assignments = (assignment.partition("=") for assignment in variables)
    texts = [(f"${name}", value) for name, _, value in split_assignments if name in used_variables]
    for reference_kind, path, location in references:
        if reference_kind != "path" or not used_variables:
            continue
        file_stat = files and files.stat(files.resolve_path(path) or path)
        if files and file_stat and file_stat.kind == "file" and file_stat.size < _MAX_ID_FILE_BYTES:
            texts.append((location, to_text(read_file(files, path) or b"")))
    return [
        GitReference("id", object_id, location)
        for location, text in texts
        for object_id in script_parser.find_object_ids(text)
    ]


def collect_object_ids(references: Iterable[GitReference]) -> set[str]:
    return {reference.value for reference in references if reference.kind in ("revision", "id")}


def find_broken_references(
    references: Sequence[GitReference], plan: SealPlan, mode: Mode, *, previous_mode: Mode
) -> list[Problem]:
    """Return a problem for each of `references` that `plan` would break.

    `previous_mode` is the mode of an earlier seal, which did not record the data that it removed.
    """
    dropped_names = _find_dropped_names(plan)
    actions = {repository.action for repository in plan.repositories}
    removes_checkout = mode == "remove" and any(
        repository.deleted and not repository.reason for repository in plan.repositories
    )
    is_removed = removes_checkout or previous_mode == "remove"
    was_sealed = previous_mode != "off"

    def get_failure_reason(reference_kind: GitReferenceKind, value: str) -> str | None:
        if reference_kind in ("revision", "id") and value not in plan.ids_after:
            if value in plan.ids_before:
                return f"needs the object {value}, which sealing removes"
            if was_sealed and reference_kind == "revision":
                return f"needs the object {value}, which is missing from the sealed image"
        elif reference_kind == "name" and value in dropped_names:
            return f"needs {value}, which sealing removes"
        elif reference_kind == "name" and was_sealed and _is_always_dropped(value):
            return f"needs {value}, which a sealed image never contains"
        elif reference_kind == "ancestors" and "squash" in (*actions, previous_mode):
            return f"needs the commits before HEAD, for `{value}`"
        elif reference_kind == "repository" and is_removed:
            return f"needs a repository, for `{value}`"
        elif reference_kind == "path" and any(
            is_within(value, path) for path in plan.paths_to_delete
        ):
            return f"needs {value}, which sealing deletes"
        return None

    return [
        Problem(location, reason)
        for reference_kind, value, location in references
        if (reason := get_failure_reason(reference_kind, value))
    ]


def _is_solution_path(path: str) -> bool:
    return bool(re.match("(steps/[^/]+/)?solution/", path))


def _find_script_references(
    script: list[GitCommand], created_names: set[str], resolver: script_parser.ObjectIdResolver
) -> Iterator[GitReference]:
    """Yield the git references in `script`.

    Each subcommand and each new ref is added to `created_names`, because later commands do not need
    the image to provide what these produce.
    """
    for command in script:
        location, subcommand, arguments, _ = command
        accepts_revisions = _IS_REVISION_COMMAND(subcommand)
        if "--no-index" in arguments or not (
            accepts_revisions or _IS_REPOSITORY_COMMAND(subcommand)
        ):
            continue
        yield GitReference("repository", f"git {subcommand}", location)
        created_refs, operands = _split_operands(subcommand, arguments)
        requirements = list(_find_state_requirements(command, created_names))
        for operand in operands:
            requirements += _find_revision_requirements(subcommand, operand, created_names)
        yield from (
            GitReference(reference_kind, value, location) for reference_kind, value in requirements
        )
        for object_id, is_certain in resolver.resolve_ids(" ".join(operands), location):
            yield GitReference("revision" if is_certain else "id", object_id, location)
        created_names.update(f"ref {name}" for name in created_refs)
        if subcommand != "stash" or "list" not in arguments:
            created_names.add(subcommand)


def _split_operands(subcommand: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the refs that a command creates, and the arguments that may be revisions."""
    if not _IS_REVISION_COMMAND(subcommand):
        return [], []
    arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
    operands = [
        argument.partition("=")[2] if argument.startswith("-") else argument
        for argument in arguments
    ]
    operands = list(filter(None, operands))
    options = set(arguments)
    if subcommand in ("checkout", "switch") and options & {"-b", "-B", "-c", "-C", "--orphan"}:
        return operands[:1], operands[1:]
    if subcommand in ("branch", "tag") and set(arguments[:1]) <= {*operands, "-a", "-f"}:
        return operands[:1], operands[1:]
    revision_pattern = f"HEAD|{script_parser.OBJECT_ID_PATTERN}"
    starts_with_revision = operands and re.fullmatch(revision_pattern, operands[0])
    if subcommand in ("checkout", "reset") and starts_with_revision:
        return [], operands[:1]  # the rest are paths
    return [], operands if subcommand != "stash" else []


def _find_state_requirements(
    command: GitCommand, created_names: set[str]
) -> Iterator[tuple[GitReferenceKind, str]]:
    location, subcommand, arguments, may_fail = command
    if subcommand not in created_names and not may_fail:
        if subcommand == "stash" and _STASH_READING_ACTIONS.intersection(arguments[:1]):
            yield "name", "stash"
        if subcommand in _STATE_FILES and {"--continue", "--abort"}.intersection(arguments):
            yield "name", _STATE_FILES[subcommand]
    if subcommand == "bisect" or (subcommand == "revert" and "commit" not in created_names):
        yield "ancestors", f"git {subcommand}"
    # A verifier may search these only to check that they are empty.
    if (
        _is_solution_path(location)
        and _IS_REVISION_COMMAND(subcommand)
        and "expire" not in arguments
    ):
        yield from (
            ("name", _HISTORY_SEARCHES[argument])
            for argument in (subcommand, *arguments)
            if argument in _HISTORY_SEARCHES
        )


def _find_revision_requirements(
    subcommand: str, operand: str, created_names: set[str]
) -> Iterator[tuple[GitReferenceKind, str]]:
    has_moved_head = not created_names.isdisjoint(_HEAD_MOVING_SUBCOMMANDS)
    for revision in re.split(r"\.{2,3}", operand.partition(":")[0]):
        name = re.split(r"[~^]|@\{", revision.lstrip("^"))[0]
        if not name or f"ref {name}" in created_names or (name == "ORIG_HEAD" and has_moved_head):
            continue
        if re.fullmatch(script_parser.OBJECT_ID_PATTERN, name):
            yield "id" if name.isdigit() else "revision", name
        else:
            yield "name", name
        if re.search(r"@\{[1-9]", revision) and not has_moved_head:
            yield "name", "logs"
        elif re.search(r"~(?!0)|.\^(?![{0])", revision) and "commit" not in created_names:
            yield "ancestors", f"git {subcommand} {revision}"


def _find_dropped_names(plan: SealPlan) -> set[str]:
    dropped_names = set(plan.remotes)
    retained_names = {"HEAD"}
    for repository in plan.repositories:
        for ref in repository.dropped_refs:
            dropped_names |= _list_ref_aliases(ref) | {_HISTORY_SEARCHES["--all"]}
        dropped_names |= {
            name
            for name in repository.dropped_files
            if name.endswith("HEAD") or name in (*_STATE_FILES.values(), "logs")
        }
        if repository.dropped_objects:
            dropped_names.add(_HISTORY_SEARCHES["fsck"])
        retained_names.update(repository.tags)
        if repository.branch:
            retained_names |= _list_ref_aliases(repository.branch)
    return dropped_names - retained_names


def _list_ref_aliases(ref: str) -> set[str]:
    """Return the names that resolve to `ref`. `git checkout x` also finds a remote's branch x."""
    ref_components = ref.split("/")
    alias_count = 4 if ref_components[1] == "remotes" else 3
    return {"/".join(ref_components[start:]) for start in range(alias_count)} - {""}


def _is_always_dropped(name: str) -> bool:
    is_remote = name.startswith(("origin/", "refs/remotes/"))
    return is_remote or name in ("stash", *_STATE_FILES.values(), *_HISTORY_SEARCHES.values())
