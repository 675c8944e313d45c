"""Verify a package against its own SHA256SUMS."""

from typing import NamedTuple

from forgestore.base import checksums
from forgestore.base.encoding import to_text
from forgestore.task.listing import Listing, get_file_entries
from forgestore.task.tree import TaskTree

_MAX_REPORTED_LINES = 10


class ChecksumReport(NamedTuple):
    """The `errors` in a SHA256SUMS file, and the paths that it does not cover."""

    errors: list[str]
    uncovered_paths: list[bytes]


def verify_checksums(tree: TaskTree) -> ChecksumReport:
    """Return the errors in a package's SHA256SUMS, and the files that it does not cover."""
    try:
        text = tree.read_file(checksums.CHECKSUMS_FILENAME)
    except ValueError as error:
        return ChecksumReport([str(error)], [])
    if text is None:
        exists = checksums.CHECKSUMS_FILENAME in tree.entries
        return ChecksumReport(["is not a file of the package"] if exists else [], [])
    if text == generate_checksums(tree.listing):
        return ChecksumReport([], [])
    if 0 in text:
        reason = "is not plain text; if it was saved as UTF-16, save it as UTF-8"
        return ChecksumReport([reason], [])
    lines, malformed_lines = checksums.parse_checksums(text)
    errors = [
        f"line {line_number} is not a checksum and a name"
        for line_number in malformed_lines[:_MAX_REPORTED_LINES]
    ]
    covered_paths = {checksums.CHECKSUMS_FILENAME}
    for name, digest in dict.fromkeys(lines):
        entry = tree.entries.get(name)
        if entry is None or entry.target:
            path = tree.resolve_path(name)
            if path is None:
                errors.append(f"names {to_text(name)}, which is outside the package")
                continue
            # An editor may have left trailing whitespace after the name.
            entry = tree.entries.get(path) or tree.entries.get(path.rstrip(b" \t"))
        if entry is None or not entry.digest:
            errors.append(f"names {to_text(name)}, which is missing")
        elif entry.digest != digest and entry.path != checksums.CHECKSUMS_FILENAME:
            errors.append(f"does not match {to_text(name)}")
        else:
            covered_paths.add(entry.path)
    files = get_file_entries(tree.listing)
    return ChecksumReport(errors, [file.path for file in files if file.path not in covered_paths])


def generate_checksums(listing: Listing) -> bytes:
    """Return a SHA256SUMS file that covers every other file in `listing`."""
    return checksums.format_checksums(
        (entry.path, entry.digest)
        for entry in get_file_entries(listing)
        if entry.path != checksums.CHECKSUMS_FILENAME
    )
