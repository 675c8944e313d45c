"""Build a solution's signature: patterns that match a copy of it but not the original files."""

import keyword
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forgestore.base.digest import Digest, sha256
from forgestore.base.encoding import to_bytes
from forgestore.leaks.audit.agent_view import AgentView
from forgestore.task.solution import patch
from forgestore.task.solution.fragments import MIN_FILE_BYTES, SolutionFragment
from forgestore.task.solution.patch import FileDiff

_MIN_LINE_BYTES = 20
_MAX_LINE_BYTES = 120
_MIN_CONTEXT_LINE_BYTES = 12
_MAX_LINES = 64
_MAX_TEST_LINES = 24
_MAX_STRINGS = 12
_MAX_CANDIDATES = 8
_MAX_COMPARED_BYTES = 16 << 20  # per source file, to bound the cost of many fragments
_BOILERPLATE_LINE = re.compile(
    rb"""(?:import|from \S+ import|export .* from|#\s*include|using|package|use|require)\b|#!"""
    rb"""|.*\brequire\(|(?:\w+ )?"[\w./-]+"$|if __name__ ==|# -\*-|[\W_]*$"""
    rb"""|(?:\w+ = )?(?:argparse\.ArgumentParser|\w+\.parse_args|logging\.getLogger)\("""
    rb"""|def __\w+__\(self(?:, other)?\)|super\(\)\.__init__\(|except \w+(?: as \w+)?:$"""
)
# Matches the comments at the start of a file.
_HEADER_COMMENTS = re.compile(rb"""(?i)\A(?:\s*(?:(?:#|//|--|;).*+|/\*[\s\S]*?\*/))*""")
_STRING_LITERAL = re.compile(rb""""([^"\n]*)"|'([^'\n]*)'""")
_IDENTIFIER = re.compile(rb"[A-Za-z_][A-Za-z0-9_]{3,}")
_DEFINITION = re.compile(rb"^[ \t]*+(?:async +)?(?:def|class) +(\w+)", re.MULTILINE)


class DigestPattern(NamedTuple):
    """Matches a file that has exactly this size and digest."""

    size: int
    digest: Digest


class BytecodePattern(NamedTuple):
    """Matches a `.pyc` file by the properties of its source that compilation preserves."""

    file_name: bytes
    source_size: int | None
    defined_names: frozenset[bytes]
    added_words: frozenset[bytes]


Pattern = bytes | DigestPattern | BytecodePattern


@dataclass(eq=False)
class FileSignature:
    """The patterns of one solution fragment.

    `context_lines` are the unchanged lines around `lines`. `original_path` is the file that the
    fragment modifies.
    """

    fragment: SolutionFragment
    original_path: str | None
    digest_pattern: DigestPattern | None
    lines: list[bytes] = field(default_factory=list)
    context_lines: list[bytes] = field(default_factory=list)
    strings: list[bytes] = field(default_factory=list)
    bytecode_pattern: BytecodePattern | None = None

    def list_patterns(self) -> list[Pattern]:
        return [
            *self.lines,
            *self.context_lines,
            *self.strings,
            *filter(None, [self.digest_pattern, self.bytecode_pattern]),
        ]


@dataclass
class SolutionSignature:
    """The patterns of all the fragments of a solution.

    `patch_roots` are the directories in which its patches apply. `patched_paths` are the files to
    which a patch has already been applied.
    """

    file_signatures: list[FileSignature] = field(default_factory=list)
    patch_roots: list[str] = field(default_factory=list)
    patched_paths: set[str] = field(default_factory=set)


class _SourceReader:
    """Reads source files for comparison with fragments, up to `_MAX_COMPARED_BYTES` in total."""

    def __init__(self, view: AgentView) -> None:
        self.view = view
        self._bytes_read = Counter[str]()

    def find_candidate_paths(self, target: str) -> list[str]:
        return [
            path
            for path in self.view.find_candidate_paths(target)
            if self._bytes_read[path] <= _MAX_COMPARED_BYTES
        ]

    def read_file(self, path: str) -> bytes:
        text = self.view.read_file(path) or b""
        self._bytes_read[path] += len(text)
        return text


def build_signature(fragments: Sequence[SolutionFragment], view: AgentView) -> SolutionSignature:
    """Build the signature of `fragments`, using the starting sources in `view`."""
    signature = SolutionSignature()
    sources = _SourceReader(view)
    # A line that a patch only moves, even to another file, is not distinctive.
    removed_lines = {
        line.strip()
        for fragment in fragments
        if fragment.diff
        for line in fragment.diff.select_lines(b"-")
    }
    for fragment in fragments:
        if fragment.diff:
            file_signature = _build_diff_signature(
                fragment, fragment.diff, removed_lines, sources, signature
            )
        else:
            original_path = _find_replaced_file(fragment, sources)
            before = sources.read_file(original_path) if original_path else b""
            size_and_digest = fragment.size_and_digest
            digest_pattern = DigestPattern(*size_and_digest) if size_and_digest else None
            file_signature = FileSignature(fragment, original_path, digest_pattern)
            after = fragment.text if fragment.kind == "file" else None
            _extract_patterns(file_signature, fragment.text, before, after)
        if file_signature.list_patterns():
            signature.file_signatures.append(file_signature)
    signature.patch_roots = sorted(set(signature.patch_roots))
    return signature


def _find_replaced_file(fragment: SolutionFragment, sources: _SourceReader) -> str | None:
    """Return the path of the file that `fragment` replaces, or None.

    Among the candidates, an earlier version of the file is preferred to a copy of the solution.
    """
    if fragment.kind != "file":
        return None
    view = sources.view
    paths = sources.find_candidate_paths(fragment.target)
    lines = set(fragment.text.splitlines())
    if fragment.target in paths:
        return fragment.target
    path_suffix = "/" + posixpath.normpath(fragment.target)
    workdir = view.workdir.rstrip("/")
    # A file at exactly the target path is a source, even in `.github` or `build`.
    likely_paths = [
        path
        for path in paths
        if view.is_source(path) or path_suffix.endswith(path.removeprefix(workdir))
    ]
    candidates = [path for path in likely_paths if path.endswith(path_suffix)]
    if not view.has_sources:
        candidates = [path for path in paths if view.is_source(path, [""])]
    for path in candidates[:_MAX_CANDIDATES]:
        existing_lines = set(sources.read_file(path).replace(b"\r", b"").splitlines())
        if lines - existing_lines and 2 * len(lines & existing_lines) >= len(existing_lines):
            return path
    return next(iter(likely_paths), None)


def _build_diff_signature(
    fragment: SolutionFragment,
    diff: FileDiff,
    removed_lines: set[bytes],
    sources: _SourceReader,
    signature: SolutionSignature,
) -> FileSignature:
    original_path = None
    before = b""
    reversed_hunks = diff.to_reversed().hunks
    after = patch.apply_hunks(diff.hunks, b"") if diff.creates_file else None
    # The first path component may be a prefix that only the patch uses.
    path_suffix = "/" + (diff.path.partition("/")[2] or diff.path)
    paths = [path for path in sources.find_candidate_paths(diff.path) if path.endswith(path_suffix)]
    for path in paths[:_MAX_CANDIDATES]:
        text = sources.read_file(path)
        is_exact = path.endswith(f"/{diff.path}")
        if diff.creates_file:
            if is_exact and text == after:
                signature.patched_paths.add(path)
            continue
        patched_text = patch.apply_hunks(diff.hunks, text)
        # A patch that only prepends or appends lines still applies to the patched file.
        only_adds = diff.select_lines(b"+") and not diff.select_lines(b"-")
        if (patched_text is None or only_adds) and patch.apply_hunks(reversed_hunks, text):
            signature.patched_paths.add(path)
            after = text if len(b"".join(diff.select_lines(b" +"))) >= MIN_FILE_BYTES else after
        elif patched_text is not None:
            original_path = path
            before = text
            after = patched_text
            if is_exact and sources.view.is_source(path, [""]):
                signature.patch_roots.append(path.removesuffix(f"/{diff.path}"))
            break
    digest_pattern = None
    if after and len(after) >= MIN_FILE_BYTES and after != before:
        digest_pattern = DigestPattern(len(after), sha256(after))
    file_signature = FileSignature(fragment, original_path, digest_pattern)
    added_lines = [line for line in diff.select_lines(b"+") if line.strip() not in removed_lines]
    original_text = before or b"".join(diff.select_lines(b" -"))
    _extract_patterns(file_signature, b"".join(added_lines), original_text, after)
    if len(file_signature.lines) < 3:
        matching_hunks = [
            hunk
            for hunk in diff.hunks
            if any(line in hunk_line for line in file_signature.lines for hunk_line in hunk.lines)
        ]
        hunk_context = (line.strip() for hunk in matching_hunks for line in hunk.select_lines(b" "))
        long_lines = [line for line in hunk_context if len(line) >= _MIN_CONTEXT_LINE_BYTES]
        file_signature.context_lines = [line[:_MAX_LINE_BYTES] for line in long_lines[:4]]
    return file_signature


def _extract_patterns(
    file_signature: FileSignature, added_text: bytes, before: bytes, after: bytes | None
) -> None:
    """Set the line, string and bytecode patterns of `file_signature` from `added_text`.

    `before` is the original file, and `after` the complete file with the solution, if available.
    """
    fragment = file_signature.fragment
    header = _HEADER_COMMENTS.match(added_text)
    if header and re.search(rb"(?i)licen[cs]e|copyright|canary", header[0]):
        added_text = added_text[header.end() :]
    original_lines = {line.strip() for line in before.splitlines()}
    added_lines = [
        line
        for raw_line in added_text.splitlines()
        if (line := raw_line.strip()) not in original_lines
    ]
    distinctive_lines = [
        line[:_MAX_LINE_BYTES]
        for line in added_lines
        if len(line) >= _MIN_LINE_BYTES and not _BOILERPLATE_LINE.match(line)
    ]
    max_line_count = _MAX_TEST_LINES if fragment.is_test else _MAX_LINES
    file_signature.lines = _sample_evenly(distinctive_lines, max_line_count)
    if fragment.is_test or fragment.kind == "commands":
        return
    literals = [
        double_quoted or single_quoted
        for line in added_lines
        for double_quoted, single_quoted in _STRING_LITERAL.findall(line)
    ]
    substrings = [
        substring for text in literals for substring in re.split(rb"\\.|\{[^{}]*\}|%.", text)
    ]
    phrases = (
        substring[:_MAX_LINE_BYTES]
        for substring in substrings
        if len(substring) >= _MIN_LINE_BYTES and b" " in substring.strip()
    )
    file_signature.strings = _sample_evenly(phrases, _MAX_STRINGS)
    if not fragment.target.endswith(".py"):
        return
    # Without the original file, words that it already contained would be treated as added.
    if file_signature.original_path or after or _DEFINITION.search(b"\n".join(added_lines)):
        code = b"\n".join(_STRING_LITERAL.sub(b"", line).partition(b"#")[0] for line in added_lines)
        words = [word for word in _IDENTIFIER.findall(code) if not keyword.iskeyword(word.decode())]
        words += [substring for substring in substrings if len(substring) >= 4]
        sampled_words = _sample_evenly(words, 4 * _MAX_LINES)
        source_size = None
        if after and file_signature.original_path and len(after) != len(before):
            source_size = len(after)
        file_signature.bytecode_pattern = BytecodePattern(
            to_bytes(posixpath.basename(fragment.target)),
            source_size,
            frozenset(_DEFINITION.findall(after or before + added_text)),
            frozenset(word for word in sampled_words if word not in before),
        )


def _sample_evenly(lines: Iterable[bytes], max_count: int) -> list[bytes]:
    """Return at most `max_count` unique lines, sampled at even intervals."""
    unique_lines = list(dict.fromkeys(lines))
    sample_size = min(len(unique_lines), max_count)
    return [unique_lines[index * len(unique_lines) // sample_size] for index in range(sample_size)]
