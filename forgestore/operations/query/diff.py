"""Compare the tasks of two REFs, optionally as a patch."""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from forgestore.base.encoding import to_bytes, to_text
from forgestore.operations.workspace import Workspace
from forgestore.task.listing import ListingEntry
from forgestore.task.tree import TaskTree

_MAX_TEXT_BYTES = 1 << 20
_GIT_MODES = {"file": 100644, "exec": 100755, "link": 120000}
_FileChangeKind = Literal["added", "removed", "changed", "mode"]
type _EntryPair = tuple[ListingEntry | None, ListingEntry | None]


class FileChange(msgspec.Struct, frozen=True):
    """A path that differs between two versions of a task."""

    path: str
    change: _FileChangeKind


class Diff(msgspec.Struct, frozen=True):
    """The tasks that were added, removed and changed between two REFs.

    `files` and `patch` cover the changed tasks. A changed task with no entry in its `files` list
    differs only in its labels or base images.
    """

    added: list[str]
    removed: list[str]
    changed: list[str]
    files: dict[str, list[FileChange]]
    patch: str | None


def diff_refs(workspace: Workspace, old_ref: str, new_ref: str, *, patch: bool) -> Diff:
    """Compare the tasks of `old_ref` and `new_ref`. If `patch` is true, also generate a patch."""
    old_tasks, new_tasks = (
        {task.task_id: task for task in workspace.resolve_ref(ref).list_tasks()}
        for ref in (old_ref, new_ref)
    )
    changed_ids = [
        task_id
        for task_id in new_tasks
        if task_id in old_tasks and not old_tasks[task_id].is_equivalent_to(new_tasks[task_id])
    ]
    old_trees, new_trees = (
        workspace.read_trees([tasks[task_id] for task_id in changed_ids])
        for tasks in (old_tasks, new_tasks)
    )
    changed_entries = map(_find_changed_entries, old_trees, new_trees, strict=True)
    pairs_by_task = dict(zip(changed_ids, changed_entries, strict=True))
    patch_lines: list[str] = []
    if patch:
        entries = (
            entry
            for pairs_by_path in pairs_by_task.values()
            for entry_pair in pairs_by_path.values()
            for entry in entry_pair
        )
        workspace.fetcher.fetch_files(
            entry.digest
            for entry in entries
            if entry and entry.digest and entry.size <= _MAX_TEXT_BYTES
        )
        for task_id, pairs_by_path in pairs_by_task.items():
            with workspace.translate_read_errors(new_tasks[task_id]):
                for path, entry_pair in pairs_by_path.items():
                    patch_lines += _generate_patch_lines(workspace, f"{task_id}/{path}", entry_pair)
    return Diff(
        added=[task_id for task_id in new_tasks if task_id not in old_tasks],
        removed=[task_id for task_id in old_tasks if task_id not in new_tasks],
        changed=changed_ids,
        files={
            task_id: [
                FileChange(path, _classify_change(*entry_pair))
                for path, entry_pair in pairs_by_task[task_id].items()
            ]
            for task_id in changed_ids
        },
        patch="".join(patch_lines) if patch else None,
    )


def _find_changed_entries(old_tree: TaskTree, new_tree: TaskTree) -> dict[str, _EntryPair]:
    """Return the old and the new entry of each path that differs.

    A directory that is added or removed together with its contents is omitted.
    """
    pairs_by_path = {}
    for path in sorted(old_tree.entries.keys() | new_tree.entries.keys()):
        entry_pair = old_tree.entries.get(path), new_tree.entries.get(path)
        if entry_pair[0] != entry_pair[1] and (
            all(entry_pair)
            or not (old_tree.list_descendants(path) or new_tree.list_descendants(path))
        ):
            pairs_by_path[to_text(path)] = entry_pair
    return pairs_by_path


def _classify_change(
    old_entry: ListingEntry | None, new_entry: ListingEntry | None
) -> _FileChangeKind:
    if old_entry is None or new_entry is None:
        return "removed" if old_entry else "added"
    return "mode" if old_entry.digest and old_entry.digest == new_entry.digest else "changed"


def _generate_patch_lines(workspace: Workspace, path: str, entry_pair: _EntryPair) -> Iterator[str]:
    """Yield the lines of a git patch for `path`. The format cannot represent directories."""
    import difflib

    old_entry, new_entry = (
        entry if entry and entry.kind != "folder" else None for entry in entry_pair
    )
    if old_entry and new_entry and bool(old_entry.target) != bool(new_entry.target):
        yield from _generate_patch_lines(workspace, path, (old_entry, None))
        old_entry = None
    old_name = _quote_path(f"a/{path}")
    new_name = _quote_path(f"b/{path}")
    if old_entry or new_entry:
        yield f"diff --git {old_name} {new_name}\n"
    if old_entry and not new_entry:
        yield f"deleted file mode {_GIT_MODES[old_entry.kind]}\n"
    elif new_entry and not old_entry:
        yield f"new file mode {_GIT_MODES[new_entry.kind]}\n"
    elif old_entry and new_entry and old_entry.kind != new_entry.kind:
        yield f"old mode {_GIT_MODES[old_entry.kind]}\nnew mode {_GIT_MODES[new_entry.kind]}\n"
    old_lines = _read_text_lines(workspace, old_entry)
    new_lines = _read_text_lines(workspace, new_entry)
    if old_lines is not None and new_lines is not None:
        names = old_name if old_entry else "/dev/null", new_name if new_entry else "/dev/null"
        for line in difflib.unified_diff(old_lines, new_lines, *names):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
    elif _classify_change(old_entry, new_entry) != "mode":
        yield f"Binary files {old_name} and {new_name} differ\n"


def _quote_path(name: str) -> str:
    """Quote `name` in git's C style if it has whitespace, control or other special characters."""
    if not re.search(r'[\0- "\\\x7f\udc80-\udcff]', name):
        return name
    return to_text(
        b'"%s"' % re.sub(rb"[^ !#-\[\]-~]", lambda match: b"\\%03o" % match[0][0], to_bytes(name))
    )


def _read_text_lines(workspace: Workspace, entry: ListingEntry | None) -> list[str] | None:
    """Return the lines of a file or of a symlink's target, or None if it is binary or too large."""
    if entry is None:
        return []
    if entry.size > _MAX_TEXT_BYTES:
        return None
    data = workspace.content.read_file(entry.digest, entry.size) if entry.digest else entry.target
    if 0 in data:
        return None
    *lines, last_line = to_text(data).split("\n")
    return [f"{line}\n" for line in lines] + ([last_line] if last_line else [])
