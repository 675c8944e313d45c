"""Reduce a solution to digests that do not depend on how it is packaged or applied."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forgestore.base.digest import Digest, sha256
from forgestore.base.encoding import to_bytes
from forgestore.task.listing import ListingEntry
from forgestore.task.solution import commands, fragments, patch
from forgestore.task.solution.patch import FileDiff
from forgestore.task.tree import TaskTree

# Sizes are in non-whitespace characters.
_MIN_SOLUTION_CHARS = 30
_MIN_LARGE_CHANGE_CHARS = 100
_AUXILIARY_PATH = re.compile(
    r"(?i)(?:^|/)(?:(?:docs?|tests?|testdata|__tests__|\.github|\.changeset)/|test_[^/]*$"
    r"|(?:readme|changelog|changes|news|history)(?:\.txt)?$)|(?:[._](?:test|spec)\.\w+|\.md|\.rst)$"
)
_PROSE_SUFFIXES = (".txt", ".md", ".rst")
_SENTENCE_END = re.compile(rb"[a-z] [a-z]++\.\s")


class SolutionElement(NamedTuple):
    """The digest and size of what a solution writes to one file, or of its commands.

    `is_auxiliary` marks tests and documentation.
    """

    digest: Digest
    size: int
    is_change: bool = False
    is_auxiliary: bool = False
    is_prose: bool = False


class ParsedSolutionFile(NamedTuple):
    """One parsed file of a solution.

    For a script, `commands` covers its effective commands, and `value_commands` only those that
    write or pass values.
    """

    elements: Sequence[SolutionElement] = ()
    commands: SolutionElement | None = None
    value_commands: SolutionElement | None = None


class SolutionDigests(NamedTuple):
    """The digests by which solutions are compared.

    Each of `full_digests` identifies the entire solution. `change_digests` contains the large
    changes of a patch, largest first.
    """

    full_digests: Sequence[Digest] = ()
    change_digests: Sequence[Digest] = ()


def describe_opaque_file(digest: Digest, size: int) -> ParsedSolutionFile:
    """Represent a binary or oversized file by its digest, without parsing it."""
    return ParsedSolutionFile([SolutionElement(digest, size)])


def parse_solution_file(name: bytes, data: bytes) -> ParsedSolutionFile:
    """Parse `data`, the content of the file `solution/NAME`."""
    entry = ListingEntry(b"solution/" + name, "file", len(data), sha256(data))
    if name.lower().startswith(b"readme"):
        return ParsedSolutionFile()
    if 0 in data:
        return describe_opaque_file(entry.digest, entry.size)
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    is_script = name.endswith(b".sh")
    elements = []
    written_lines = set[bytes]()
    tree = TaskTree([ListingEntry(b"solution", "folder"), entry], lambda _: data)
    for fragment in fragments.extract_fragments(tree):
        if fragment.diff:
            elements.append(_hash_change(fragment.diff))
        elif fragment.kind == "file" or (fragment.kind == "lines" and not is_script):
            lines = _strip_lines(fragment.text.splitlines())
            is_text_file = fragment.target.endswith(_PROSE_SUFFIXES)
            is_prose = is_text_file and bool(_SENTENCE_END.search(fragment.text))
            is_auxiliary = bool(_AUXILIARY_PATH.search(fragment.target))
            elements.append(
                _hash_lines(lines)._replace(is_auxiliary=is_auxiliary, is_prose=is_prose)
            )
            written_lines.update(lines)
    if not elements:  # the audit skips lock files and vendored code; a patch may have only those
        elements += map(_hash_change, patch.parse_diffs(data))
    elements = [element for element in elements if element.size]
    if not is_script:
        return ParsedSolutionFile(elements)
    script = commands.classify_commands(data, written_lines)
    command_size = _hash_lines(script.distinctive).size
    if script.edits_in_place:  # an in-place edit is a solution, however short
        command_size = max(command_size, _MIN_SOLUTION_CHARS)
    commands_element = _hash_lines(script.effective)._replace(size=command_size)
    value_element = _hash_lines(script.with_literals) if script.with_literals else None
    return ParsedSolutionFile(elements, commands_element if command_size else None, value_element)


def compute_solution_digests(
    parsed_files: Sequence[ParsedSolutionFile], instruction_digests: Iterable[Digest]
) -> SolutionDigests:
    """Compute the digests of one task's solution.

    The result depends only on this task, so other tasks cannot change what it matches.
    """
    elements = {element for parsed_file in parsed_files for element in parsed_file.elements}
    if changes := _exclude_auxiliary([element for element in elements if element.is_change]):
        large_changes = [element for element in changes if element.size >= _MIN_LARGE_CHANGE_CHARS]
        large_changes.sort(key=lambda element: (-element.size, element.digest))
        return SolutionDigests(
            [_combine_digests(changes)], [element.digest for element in large_changes]
        )
    command_elements = [
        parsed_file.commands for parsed_file in parsed_files if parsed_file.commands
    ]
    file_elements = _exclude_auxiliary(list(elements))
    if not (file_elements or command_elements):
        return SolutionDigests()
    file_size = sum(element.size for element in file_elements)
    command_size = sum(element.size for element in command_elements)
    is_prose = file_size >= command_size and all(element.is_prose for element in file_elements)
    # Placeholders match only with equal instructions.
    if is_prose or file_size + command_size < _MIN_SOLUTION_CHARS:
        solution_digest = _combine_digests(file_elements + command_elements)
        return SolutionDigests([sha256(b"".join([solution_digest, *instruction_digests]))])
    full_digests = [_combine_digests([*elements, *command_elements])]
    if file_size >= max(command_size, _MIN_SOLUTION_CHARS):  # the script only installs the files
        value_elements = [file.value_commands for file in parsed_files if file.value_commands]
        full_digests.append(_combine_digests(file_elements + value_elements))
    return SolutionDigests(full_digests)


def _hash_change(diff: FileDiff) -> SolutionElement:
    """Hash a file's diff, ignoring context, offsets, direction and the diff algorithm."""
    old_lines, new_lines = (_strip_lines(diff.select_lines(sign)) for sign in (b"-", b"+"))
    if diff.creates_file:
        element = _hash_lines(new_lines)
    else:
        old_counts = Counter(old_lines)
        new_counts = Counter(new_lines)
        sides = [
            sorted(line_counts.elements())
            for line_counts in (old_counts - new_counts, new_counts - old_counts)
        ]
        if not any(sides):  # the diff only moves or indents lines
            sides = [[line.rstrip() for line in diff.select_lines(sign)] for sign in (b"-", b"+")]
        element = _hash_lines([*min(sides), b"", *max(sides)])
    # A small change could apply to any file, so add its name.
    if element.size < _MIN_LARGE_CHANGE_CHARS:
        element = element._replace(
            digest=sha256(element.digest + to_bytes(posixpath.basename(diff.path)))
        )
    return element._replace(is_change=True, is_auxiliary=bool(_AUXILIARY_PATH.search(diff.path)))


def _exclude_auxiliary(elements: list[SolutionElement]) -> list[SolutionElement]:
    """Return the elements that are not auxiliary, or all `elements` if all are auxiliary."""
    return [element for element in elements if not element.is_auxiliary] or elements


def _strip_lines(lines: Iterable[bytes]) -> list[bytes]:
    """Strip whitespace from each line, and drop blank lines."""
    return [line for raw_line in lines if (line := raw_line.strip())]


def _hash_lines(lines: Sequence[bytes]) -> SolutionElement:
    text = b"\n".join(lines)
    return SolutionElement(sha256(text), len(text.translate(None, b" \t\n")))


def _combine_digests(elements: Iterable[SolutionElement]) -> Digest:
    """Return one digest of `elements` that ignores their order and duplicates."""
    return sha256(b"".join(sorted({element.digest for element in elements})))
