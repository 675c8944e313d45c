"""Parse the unified diffs in arbitrary text, and apply them."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from forgestore.base.encoding import to_text

_HUNK_HEADER = re.compile(
    rb"@@ -([0-9]{1,9})(?:,([0-9]{1,9}))? \+([0-9]{1,9})(?:,([0-9]{1,9}))? @@"
)
_DEV_NULL = "/dev/null"


class Hunk(NamedTuple):
    """One hunk of a diff. Each line starts with its prefix: a space, `+` or `-`.

    Each line ends with a newline, except the last line of a file without a trailing newline.
    """

    lines: list[bytes]
    start_lines: tuple[int, ...]

    def select_lines(self, prefixes: bytes) -> list[bytes]:
        """Return the lines that start with one of `prefixes`, without the prefix."""
        return [line[1:] for line in self.lines if line[0] in prefixes]


class FileDiff(NamedTuple):
    """The hunks of a patch that apply to one file."""

    path: str
    creates_file: bool
    hunks: list[Hunk]

    def select_lines(self, prefixes: bytes) -> list[bytes]:
        return [line for hunk in self.hunks for line in hunk.select_lines(prefixes)]

    def to_reversed(self) -> FileDiff:
        swap_prefixes = bytes.maketrans(b"+-", b"-+")
        hunks = []
        for hunk in self.hunks:
            lines = [line[:1].translate(swap_prefixes) + line[1:] for line in hunk.lines]
            hunks.append(Hunk(lines, hunk.start_lines[::-1]))
        return FileDiff(self.path, not self.select_lines(b" +"), hunks)


def contains_diff(text: bytes) -> bool:
    return b"\n+++ " in text and b"\n@@" in text


def parse_diffs(text: bytes) -> Iterator[FileDiff]:
    """Yield the diff of each file in `text`.

    Added lines are kept even if a hunk header's count is too low, as after a manual edit.
    """
    lines = [line + b"\n" for line in re.split(rb"\r?\n", text)]
    index = 0
    while index < len(lines) - 1:
        old_header = lines[index]
        new_header = lines[index + 1]
        index += 1
        if not (old_header.startswith(b"--- ") and new_header.startswith(b"+++ ")):
            continue
        hunks = []
        index += 1
        while index < len(lines) and lines[index].startswith(b"@@"):
            hunk, index = _parse_hunk(lines, index)
            hunks.append(hunk)
        old_path = _parse_path(old_header)
        new_path = _parse_path(new_header)
        path = old_path if new_path == _DEV_NULL else new_path
        yield FileDiff(path, creates_file=old_path == _DEV_NULL, hunks=hunks)


def extract_added_lines(text: bytes) -> bytes:
    """Return the lines that a context diff, a normal diff or an `apply_patch` patch adds."""
    return b"\n".join(
        line[1:] for line in text.splitlines() if re.match(rb"\+(?!\+\+ )|[>!] ", line)
    )


def apply_hunks(hunks: Sequence[Hunk], text: bytes) -> bytes | None:
    """Return `text` with `hunks` applied, or None if they do not apply."""
    is_crlf = text.count(b"\r\n") == text.count(b"\n") > 0
    text = b"\n" + (text.replace(b"\r\n", b"\n") if is_crlf else text)
    chunks = list[bytes]()
    offset = 1
    line_offsets = [0, *accumulate(len(line) + 1 for line in text.split(b"\n"))]
    for hunk in hunks:
        old_text = b"".join(hunk.select_lines(b" -"))
        match_offset = line_offsets[min(hunk.start_lines[0], len(line_offsets) - 1)]
        if not old_text and len(text) > 1:  # without context, it applies only to an empty file
            return None
        # Search for the hunk if it is not at its declared line.
        if not (old_text and match_offset >= offset and text.startswith(old_text, match_offset)):
            match_offset = text.find(b"\n" + old_text, offset - 1) + 1
        if not match_offset:
            return None
        chunks += text[offset:match_offset], *hunk.select_lines(b" +")
        offset = match_offset + len(old_text)
    result = b"".join([*chunks, text[offset:]])
    return result.replace(b"\n", b"\r\n") if is_crlf else result


def _parse_hunk(lines: list[bytes], index: int) -> tuple[Hunk, int]:
    header = _HUNK_HEADER.match(lines[index])
    body = list[bytes]()
    remaining_lines = sum(int(header[group] or 1) for group in (2, 4)) if header else len(lines)
    end = len(lines) - 1 if lines[-1] == b"\n" else len(lines)  # skip the empty final element
    while (index := index + 1) < end:
        line = b" \n" if lines[index] == b"\n" else lines[index]  # editors strip the trailing space
        next_line = lines[index + 1] if index + 1 < len(lines) else b""
        starts_file = line.startswith(b"--- ") and next_line.startswith(b"+++ ")
        if line.startswith(b"\\") and body:
            body[-1] = body[-1].removesuffix(b"\n")
        elif line[0] in b" +-" and not starts_file and (remaining_lines > 0 or line[0] == ord("+")):
            body.append(line)
            remaining_lines -= 2 if line[0] == ord(" ") else 1
        else:
            break
    return Hunk(body, (int(header[1]), int(header[3])) if header else (0, 0)), index


def _parse_path(line: bytes) -> str:
    name = line[4:].partition(b"\t")[0].strip()
    if name.startswith(b'"'):
        name = re.sub(rb"\\([0-3][0-7]{2}|.)", _decode_escape, name[1:-1])
    return to_text(re.sub(rb"^[ab]/", b"", name))


def _decode_escape(match: re.Match[bytes]) -> bytes:
    escape = match[1]
    return bytes([int(escape, 8)]) if len(escape) == 3 else escape.replace(b"t", b"\t")
