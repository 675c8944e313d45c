"""Extract the patches, heredocs, scripts and files that a package withholds from the agent."""

import binascii
import json
import posixpath
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from forgestore.base.digest import Digest, sha256
from forgestore.base.encoding import to_text
from forgestore.task import visibility
from forgestore.task.config import Waiver
from forgestore.task.solution import patch, script
from forgestore.task.solution.patch import FileDiff
from forgestore.task.tree import TaskTree

MIN_FILE_BYTES = 64
"""The minimum size of a file whose exact copy is reported as a leak."""

_MAX_FILE_TEXT_BYTES = 4 << 20
_MAX_TOTAL_TEXT_BYTES = 32 << 20
_MAX_NESTING_DEPTH = 3
_SHELL_SHEBANG = re.compile(rb"#!.*\b(?:ba|z|da)?sh\b")
_PATCH_COMMAND = re.compile(rb"(?<![\w./-])(?:patch|apply)\s")
_REVERSE_OPTION = re.compile(rb"\s(?:-[a-z0-9]*R|--reverse\b)")
_DRY_RUN_COMMAND = re.compile(rb"\s--(?:check|dry-run)\b|^\s*+(?:echo\b|#)")
_INTERPRETER_COMMAND = re.compile(rb"\b(?:python[0-9.]*+|node|ruby)\s++(\S++)")
_NON_INPUT_NAME = re.compile("test|spec|hidden|expected|golden|answer")
_MAX_EXPANSION_RATIO = 20
_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.?)*+"?')
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{60,}+(?:\r?\n[A-Za-z0-9+/]++)*+={0,2}")
# Third-party files are in every package cache, so a copy of one does not reveal the solution.
_THIRD_PARTY_PATH = re.compile(
    r"(?:^|/)(?:(?:vendor|node_modules|third_party)/|(?:go\.(?:sum|mod)|[^/]*[.-]lock(?:\.json|\.yaml)?"
    r"|requirements[^/]*\.txt|(?:LICEN[CS]E|COPYING|NOTICE|AUTHORS|\.gitignore)[^/]*)$)"
)


class SolutionFragment(NamedTuple):
    """The part of a solution or withheld test that affects one file.

    `origin` is its path in the package, and `target` the path that it is written to. The kind
    `file` is the complete target, `lines` are inserted into it, and `commands` are executed, not
    written.
    """

    origin: str
    kind: Literal["file", "diff", "lines", "commands"]
    target: str
    text: bytes = b""
    diff: FileDiff | None = None
    size_and_digest: tuple[int, Digest] | None = None

    @property
    def is_test(self) -> bool:
        return bool(re.match(r"(?:steps/[^/]+/)?tests/", self.origin))


class AuditInput(NamedTuple):
    """A task's fragments and waivers. `is_about_git` is true if it opted out of sealing."""

    fragments: Sequence[SolutionFragment] = ()
    waivers: Sequence[Waiver] = ()
    is_about_git: bool = False


def extract_fragments(tree: TaskTree) -> list[SolutionFragment]:
    """Return the fragments of the solution, then of the tests. Large files have only a digest."""
    files = [
        *visibility.iter_hidden_files(tree, b"solution"),
        *visibility.iter_hidden_files(tree, b"tests"),
    ]
    environment_digests = {entry.digest for entry in tree.list_descendants(b"environment")}
    texts = {}
    remaining_bytes = _MAX_TOTAL_TEXT_BYTES
    for path, entry in files:
        if entry.size <= min(_MAX_FILE_TEXT_BYTES, remaining_bytes):
            texts[path] = tree.read_file(path) or b""
            remaining_bytes -= entry.size
    solve_texts = [text for path, text in texts.items() if path.endswith(b"solution/solve.sh")]
    solve_script = _SolveScript.from_texts(solve_texts)
    fragments: list[SolutionFragment] = []
    for path, entry in files:
        origin = to_text(path)
        relative_path = re.sub(r"^(?:steps/[^/]+/)?(?:solution|tests)/", "", origin)
        size_and_digest = _get_size_and_digest(entry.size, entry.digest)
        file = SolutionFragment(origin, "file", relative_path, size_and_digest=size_and_digest)
        # Verifiers keep a copy of their inputs in case the agent modifies them.
        is_input_copy = file.is_test and entry.digest in environment_digests
        if is_input_copy and not _NON_INPUT_NAME.search(relative_path):
            continue
        if not file.is_test and "/" not in relative_path:
            file = file._replace(target=solve_script.copy_targets.get(relative_path, relative_path))
        file_fragments = _split_file(file, texts.get(path, b""), solve_script, _MAX_NESTING_DEPTH)
        name = posixpath.basename(path)
        is_reversed = not file.is_test and solve_script.is_applied_in_reverse(name)
        fragments += map(_reverse_fragment, file_fragments) if is_reversed else file_fragments
    return [fragment for fragment in fragments if not _THIRD_PARTY_PATH.search(fragment.target)]


class _SolveScript(NamedTuple):
    """The files that `solve.sh` copies, executes or applies as patches.

    `is_reversed_by_name` records, for each patch name, whether the patch is applied in reverse.
    """

    copy_targets: dict[str, str]
    executed_names: set[str]
    is_reversed_by_name: dict[bytes, bool]

    @classmethod
    def from_texts(cls, texts: Sequence[bytes]) -> _SolveScript:
        text = b"\n".join(texts).replace(b"\\\n", b" ")
        is_reversed_by_name = dict[bytes, bool]()
        for command in re.split(rb"[\n;&|]", text):
            if _PATCH_COMMAND.search(command) and not _DRY_RUN_COMMAND.search(command):
                is_reversed = bool(_REVERSE_OPTION.search(command))
                for name in (b"", *re.findall(rb"[\w.-]+", command)):
                    is_reversed_by_name[name] = is_reversed_by_name.get(name, True) and is_reversed
        copy_targets = {
            name: target
            for script_text in texts
            for name, target in script.parse_script(script_text).copy_targets.items()
        }
        executed_names = {
            posixpath.basename(to_text(path)).strip("\"';")
            for path in _INTERPRETER_COMMAND.findall(text)
        }
        return cls(copy_targets, executed_names, is_reversed_by_name)

    def is_applied_in_reverse(self, name: bytes) -> bool:
        """Return whether the patch `name` is applied in reverse.

        If no command names the patch, return whether all patch commands apply in reverse.
        """
        return self.is_reversed_by_name.get(name, self.is_reversed_by_name.get(b"", False))


def _split_file(
    file: SolutionFragment, text: bytes, solve_script: _SolveScript, remaining_depth: int
) -> Iterator[SolutionFragment]:
    """Yield `file` itself, or its digest and the fragments embedded in it."""
    text = b"" if 0 in text else text.removeprefix(b"\xef\xbb\xbf")
    is_executed = not file.is_test and (
        not file.target or posixpath.basename(file.target) in solve_script.executed_names
    )
    is_at_origin = not file.target or file.origin.endswith(f"/{file.target}")
    is_shell = is_at_origin and (file.target.endswith(".sh") or _SHELL_SHEBANG.match(text))
    if is_shell and remaining_depth:
        parsed_script = script.parse_script(text)
        if file.is_test:  # only the digest and the heredocs of a test script are used
            yield file._replace(kind="commands")
        else:
            yield file._replace(kind="commands", text=b"\n".join(parsed_script.commands))
            for lines in parsed_script.written_lines.values():
                yield SolutionFragment(file.origin, "lines", "", b"\n".join(lines))
        for target, body in parsed_script.heredocs:
            heredoc = _create_embedded_fragment(file, target, body)
            yield from _split_file(heredoc, body, solve_script, remaining_depth - 1)
    elif patches := _extract_patches(file.target, text):
        yield file._replace(kind="commands")
        for diff in (diff for patch_text in patches for diff in patch.parse_diffs(patch_text)):
            yield SolutionFragment(file.origin, "diff", diff.path, diff=diff)
    elif file.target.endswith((".patch", ".diff")) or text.startswith(b"*** "):
        yield file._replace(kind="commands")
        yield SolutionFragment(file.origin, "lines", "", patch.extract_added_lines(text))
    elif is_executed and (strings := script.extract_written_strings(text)) is not None:
        yield file._replace(kind="commands")
        yield SolutionFragment(file.origin, "lines", "", strings)
    elif not _BASE64.fullmatch(text.strip()):
        yield file._replace(text=text)
    else:
        yield file._replace(kind="commands", text=text if file.is_test else b"")
    if remaining_depth and not file.is_test:
        for decoded_data in _decode_base64_runs(text):
            child_fragment = _create_embedded_fragment(file, "", decoded_data)
            yield from _split_file(child_fragment, decoded_data, solve_script, remaining_depth - 1)


def _create_embedded_fragment(
    parent: SolutionFragment, target: str, text: bytes
) -> SolutionFragment:
    size_and_digest = _get_size_and_digest(len(text), sha256(text))
    return SolutionFragment(parent.origin, "file", target, size_and_digest=size_and_digest)


def _get_size_and_digest(file_size: int, digest: Digest) -> tuple[int, Digest] | None:
    return (file_size, digest) if file_size >= MIN_FILE_BYTES else None


def _reverse_fragment(fragment: SolutionFragment) -> SolutionFragment:
    return fragment._replace(diff=fragment.diff.to_reversed()) if fragment.diff else fragment


def _extract_patches(name: str, text: bytes) -> list[bytes]:
    """Return the patches in `text`. Datasets like SWE-bench store them in JSON strings."""
    if text.lstrip().startswith((b"{", b"[")) and b"\\n+++ " in text:
        with suppress(ValueError):
            literals = (literal for literal in _JSON_STRING.findall(text) if b"\\n+++ " in literal)
            strings = (json.loads(literal).encode(errors="replace") for literal in literals)
            return list(filter(patch.contains_diff, strings))
    is_source = re.search(r"\.(?!patch$|diff$|txt$|mbox$)\w+$", name)
    has_patch_header = text.lstrip().startswith((b"diff ", b"--- ", b"From ", b"Index: "))
    return [text] if patch.contains_diff(text) and (has_patch_header or not is_source) else []


def _decode_base64_runs(text: bytes) -> Iterator[bytes]:
    for run in _BASE64.findall(text):
        with suppress(ValueError, zlib.error):
            data = binascii.a2b_base64(run + b"==")
            if data.startswith(b"\x1f\x8b"):
                max_bytes = min(_MAX_EXPANSION_RATIO * len(data), _MAX_FILE_TEXT_BYTES)
                data = zlib.decompressobj(wbits=31).decompress(data, max_bytes)
            if "\n" in data.decode():
                yield data
