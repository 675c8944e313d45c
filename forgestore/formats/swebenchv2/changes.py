"""Reconstruct each file's contents before and after a pull request from the extracted data."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forgestore.formats.swebenchv2.schema import PullRequestFile
from forgestore.task.solution import patch
from forgestore.task.solution.patch import FileDiff

_MAX_TEXT_BYTES = 16 << 20
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 1024
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


class FileChange(NamedTuple):
    """A change to one file. `before` or `after` is None if that version does not exist."""

    old_path: str
    path: str
    before: bytes | None
    after: bytes | None


class ChangeSet(NamedTuple):
    """A pull request's changes. `warnings` explains each file that was inferred or omitted."""

    files: list[FileChange]
    warnings: dict[str, str]

    def get_files_before(self) -> dict[str, bytes]:
        return {
            change.old_path: change.before for change in self.files if change.before is not None
        }

    def get_files_after(self) -> dict[str, bytes]:
        return {change.path: change.after for change in self.files if change.after is not None}


def reconstruct_changes(files: Sequence[PullRequestFile]) -> ChangeSet:
    """Return the change set for `files`. Raise `ValueError` if it is not valid for a task."""
    texts = (
        text for file in files for text in (file.before_edit, file.after_edit, file.patch) if text
    )
    if sum(len(text.encode()) for text in texts) > _MAX_TEXT_BYTES:
        raise ValueError(f"has more text than the limit of {_MAX_TEXT_BYTES >> 20} MiB")
    changes = ChangeSet([], {})
    for file in sorted(files, key=lambda file: file.filename):
        old_path = (file.status == "renamed" and file.previous_filename) or file.filename
        _check_path(old_path)
        _check_path(file.filename)
        before, after, warning = _reconstruct_contents(file)
        if b"\0" in (before or b"") or b"\0" in (after or b""):
            before = None
            after = None
            warning = "is binary, and was left out"
        if warning:
            changes.warnings[file.filename] = warning
        if before is not None or after is not None:
            changes.files.append(FileChange(old_path, file.filename, before, after))
    _check_path_conflicts(change.old_path for change in changes.files if change.before is not None)
    _check_path_conflicts(change.path for change in changes.files if change.after is not None)
    if changes.get_files_before() == changes.get_files_after():
        raise ValueError("changes no text that was extracted, so there is nothing to score")
    return changes


def _reconstruct_contents(file: PullRequestFile) -> tuple[bytes | None, bytes | None, str | None]:
    """Return a file's contents before and after the change, and an optional warning."""
    before, after = ((text or "").encode() for text in (file.before_edit, file.after_edit))
    diff = _parse_diff(file.patch or "")
    no_content = (None, None, "has no content, and was left out")
    if file.status in ("removed", "deleted"):
        return before or _join_diff_lines(diff, b"-"), None, None
    if file.status in ("added", "copied"):
        after = after or _join_diff_lines(diff, b"+")
        return (None, after, None) if after or not file.additions else no_content
    if diff and (contents := _reconstruct_from_patch(diff, before, after)):
        return contents
    if file.status in ("renamed", "unchanged") and after and not before:
        return after, after, None  # the extractor fetched the old version under the new name
    if (before and after) or _is_empty_on_one_side(file, before, after):
        return before, after, None
    if diff:
        warning = "has only the lines that its patch shows"
        return _join_diff_lines(diff, b" -"), _join_diff_lines(diff, b" +"), warning
    return no_content


def _reconstruct_from_patch(
    diff: FileDiff, before: bytes, after: bytes
) -> tuple[bytes, bytes, str | None] | None:
    """Derive `before` or `after` from the other, or return None if `diff` does not apply.

    `before` comes from the base branch, which may have advanced since the pull request forked.
    """
    patched_text = patch.apply_hunks(diff.hunks, before)
    if patched_text is not None and patched_text != before and after in (patched_text, b""):
        return before, patched_text, None
    original_text = patch.apply_hunks(diff.to_reversed().hunks, after) if after else None
    if original_text is None or original_text == after:
        return None
    warning = "starts from what its patch changed, as `before_edit` has other changes too"
    return original_text, after, warning if before and before != original_text else None


def _is_empty_on_one_side(file: PullRequestFile, before: bytes, after: bytes) -> bool:
    if file.additions is None or file.deletions is None:
        return before != after and None not in (file.before_edit, file.after_edit)
    line_counts = len(after.splitlines()), len(before.splitlines())
    return before != after and line_counts == (file.additions, file.deletions)


def _parse_diff(text: str) -> FileDiff | None:
    """Parse GitHub's patch for one file, which has no header and no trailing newline."""
    _, hunk_marker, hunks = f"\n{text}".encode().removesuffix(b"\n").partition(b"\n@@")
    diffs = list(patch.parse_diffs(b"--- a\n+++ b%s%s\n" % (hunk_marker, hunks)))
    return diffs[0] if len(diffs) == 1 and diffs[0].select_lines(b"+-") else None


def _join_diff_lines(diff: FileDiff | None, prefixes: bytes) -> bytes:
    return b"".join(diff.select_lines(prefixes)) if diff else b""


def _check_path(path: str) -> None:
    names = path.encode().split(b"/")
    if _CONTROL_CHARACTER.search(path) or {b"", b".", b"..", b".git"}.intersection(names):
        raise ValueError(f"has the unsafe file name {path[:_MAX_PATH_BYTES]!r}")
    if len(path.encode()) > _MAX_PATH_BYTES or max(map(len, names)) > _MAX_NAME_BYTES:
        limit_text = f"{_MAX_NAME_BYTES} bytes, or {_MAX_PATH_BYTES} for the full path"
        raise ValueError(f"has a file name longer than the limit of {limit_text}: {path[:60]!r}")


def _check_path_conflicts(paths: Iterable[str]) -> None:
    seen_paths = set[str]()
    for path in sorted(paths):
        if conflicts := seen_paths.intersection([path, *list_parent_directories(path)]):
            raise ValueError(f"has two entries named {min(conflicts)!r}")
        seen_paths.add(path)


def list_parent_directories(path: str) -> list[str]:
    return [path[: slash_match.start()] for slash_match in re.finditer("/", path)]
