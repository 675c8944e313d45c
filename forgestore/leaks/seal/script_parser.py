"""Statically extract the git commands and their arguments from a task's scripts."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

OBJECT_ID_PATTERN = "[0-9a-f]{7,64}"

type NumberedLines = list[tuple[int, str]]
"""Pairs of a line number and the line's text."""

_SEPARATOR = r"""[\s"',]++"""  # between shell words or Python list items
_OPTION_VALUE = r"""[^\s,=]*+(?:=(?:"[^"]*"|'[^']*'|[^\s,]*))?"""
_GIT_COMMAND = re.compile(
    rf"(?<![\w.-])git{_SEPARATOR}"
    rf"(?:(?:(?:-[Cc]|--git-dir|--work-tree){_SEPARATOR}|(?=-))"
    rf"{_OPTION_VALUE}{_SEPARATOR}){{0,16}}+"
    r"([a-z-]++)(?![\w.])((?:\$\([^()]*\)|[^|;&<>#])*+)(?=([^|;]{0,40}\|\|)?)"
)
_GIT_VARIABLE = re.compile(r'"?\$\{?(?:GIT|git)(?:_?(?:CMD|BIN|cmd))?\}?"?(?= )')
_NON_CODE_LINE = re.compile(r"\s*(#|//)|[-+]|(index|From|commit|diff|@@) ")  # comments and patches
_PRINTED_TEXT = re.compile(r"""\b(?:echo|printf|print)[ (]+(?:"[^"$`]*"|'[^']*')(?! *[|>])""")
_MESSAGE_OPTION = re.compile(r"""\s(?:-m|--message|--grep|-S)[\s=]+("[^"]*"|'[^']*'|\S+)""")
_ARGUMENT_TOKEN = re.compile(r"""(?:\[["'])?[^\s"',()\[\]`]+""")  # a subscript keeps its bracket
_OBJECT_ID = re.compile(rf"(?<![0-9A-Za-z]){OBJECT_ID_PATTERN}(?![0-9A-Za-z])")
_ABSOLUTE_PATH = re.compile(r"(?<![\w$})./])/[\w.@+-]+(?:/[\w.@+-]+)*")
_RM_COMMAND = re.compile(r"\brm\s[^|;&]*")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_FIND_SHELL_NAMES = re.compile(r"""(?:\$\{?|\.|[(\[]\\?["'])(\w+)""").findall  # variables and keys
_FIND_PYTHON_NAMES = re.compile(r"\w+").findall
_POSITIONAL_PARAMETER = re.compile(r'^"?\$\{?([1-9])')
_ASSIGNMENT = re.compile(r"""\b(\w++)(?:["']?(?:: \w+)? *(?:=(?!=)|:)| in )\s*(?=([^;]{1,400}))""")
_LITERAL_ASSIGNMENT = re.compile(r"""(?<![\w$-])(\w++)=["']?([\w./@~^-]+)["']?(?![^\s;])""")
_IS_COMMAND_KEY = re.compile("cmd|command|(?<!de)script", re.IGNORECASE).search
_NON_CODE_SUFFIXES = (".patch", ".diff", ".md", ".rst")
_ASSIGNMENT_FILE_SUFFIXES = (
    "",
    ".sh",
    ".bash",
    ".py",
    ".json",
    ".env",
    ".toml",
    ".yaml",
    ".yml",
    ".txt",
)
_FULL_ID_LENGTH = 40
_MAX_LINE_LENGTH = 4096


class GitCommand(NamedTuple):
    """One invocation of git. `may_fail` is true if it is followed by `||`."""

    location: str
    subcommand: str
    arguments: list[str]
    may_fail: bool


def extract_code_lines(path: str, data: bytes) -> NumberedLines:
    """Return the lines of a file that may be executed, with continuation lines joined."""
    if path.endswith(_NON_CODE_SUFFIXES) or (0 in data and not data.startswith(b"#!")):
        return []
    text = data.decode("utf-8-sig", errors="replace")
    if path.endswith(".json"):
        with suppress(ValueError, RecursionError):
            return list(_extract_json_lines(json.loads(text), ""))
    return _split_code_lines(text)


def parse_git_commands(path: str, lines: NumberedLines) -> list[GitCommand]:
    """Return the git commands in `lines`, expanding variables that are set to a literal word."""
    if not any("git" in line for _, line in lines):
        return []
    commands = []
    literal_values = dict[str, str]()
    for line_number, line in lines:
        line = _GIT_VARIABLE.sub("git", line)
        literal_values.update(_LITERAL_ASSIGNMENT.findall(line) if "=" in line else ())
        if "git" not in line:
            continue
        location = _format_location(path, line_number)
        for subcommand, argument_text, fallback in _match_git_commands(_PRINTED_TEXT.sub("", line)):
            expanded_text = _VARIABLE.sub(
                lambda match: literal_values.get(match[1], match[0]),
                _MESSAGE_OPTION.sub("", argument_text),
            )
            arguments = _ARGUMENT_TOKEN.findall(expanded_text)
            commands.append(GitCommand(location, subcommand, arguments, bool(fallback)))
    return commands


def find_absolute_paths(path: str, lines: NumberedLines) -> Iterator[tuple[str, str]]:
    """Yield each absolute path that a shell script uses, except in `rm`, with its location."""
    if not path.endswith(".sh"):
        return
    for line_number, line in lines:
        for absolute_path in _ABSOLUTE_PATH.findall(_RM_COMMAND.sub("", line)):
            yield absolute_path, _format_location(path, line_number)


def find_variable_names(text: str) -> list[str]:
    return _VARIABLE.findall(text)


def find_object_ids(text: str) -> list[str]:
    return _OBJECT_ID.findall(text)


class ObjectIdResolver:
    """Resolves names to object ids by following assignments, keys and file contents."""

    def __init__(self, files: Mapping[str, NumberedLines]) -> None:
        self._files = files
        self._assignment_files = [
            path for path in files if posixpath.splitext(path)[1] in _ASSIGNMENT_FILE_SUFFIXES
        ]
        self._visited: set[str] = set()

    def resolve_ids(self, expression: str, location: str) -> Iterator[tuple[str, bool]]:
        """Yield each new object id that `expression` may use, and whether the use is certain."""
        pending_texts = [expression]
        find_names = _FIND_PYTHON_NAMES if ".py:" in location else _FIND_SHELL_NAMES
        while pending_texts:
            text = pending_texts.pop()
            new_names = sorted(set(find_names(_ABSOLUTE_PATH.sub("", text))) - self._visited)
            self._visited.update(new_names)
            assigned_values = [
                value for name in new_names for value in self._assignments.get(name, ())
            ]
            object_ids = [
                object_id for value in assigned_values for object_id in _OBJECT_ID.findall(value)
            ]
            yield from (
                (object_id, len(object_id) == _FULL_ID_LENGTH and len(object_ids) == 1)
                for object_id in object_ids
            )
            pending_texts += assigned_values
            if not object_ids:
                pattern = _VARIABLE if text is expression else _POSITIONAL_PARAMETER
                variables = set(pattern.findall(text)).intersection(new_names)
                is_unknown = any(name not in self._assignments for name in variables)
                paths = self._assignment_files if is_unknown else self._find_referenced_files(text)
                for path in paths:
                    yield from ((object_id, False) for object_id in self._read_file_ids(path))

    def _find_referenced_files(self, text: str) -> list[str]:
        """Return the files that `text` names, except JSON files, where only named keys are used."""
        names = set(re.findall(r"[\w.-]+", text))
        return [
            path
            for path in self._files
            if posixpath.basename(path) in names and ".json" not in path
        ]

    def _read_file_ids(self, path: str) -> list[str]:
        lines = self._files[path] if f"/{path}" not in self._visited else []
        self._visited.add(f"/{path}")
        return [object_id for _, line in lines for object_id in _OBJECT_ID.findall(line)]

    @cached_property
    def _assignments(self) -> dict[str, list[str]]:
        values_by_name = defaultdict(list)
        for path in self._assignment_files:
            for _, line in self._files[path]:
                for name, value in _ASSIGNMENT.findall(line):
                    values_by_name[name].append(value)
        return values_by_name


def _match_git_commands(line: str) -> Iterator[tuple[str, str, str]]:
    """Yield the git commands in `line`. A command in `$()` precedes its enclosing command."""
    for subcommand, argument_text, fallback in _GIT_COMMAND.findall(line):
        yield from _GIT_COMMAND.findall(argument_text)
        yield subcommand, argument_text, fallback


def _split_code_lines(text: str) -> NumberedLines:
    code_lines = []
    lines = enumerate(text.splitlines(), 1)
    in_hunk = False
    for line_number, line in lines:
        in_hunk = line.startswith("@@ ") or (in_hunk and line[:1] in " +-\\")
        if not (in_hunk or _NON_CODE_LINE.match(line)):
            while line.endswith(("\\", ",")) and len(line) < _MAX_LINE_LENGTH:
                line = line.removesuffix("\\") + " " + next(lines, (0, ""))[1]
            code_lines.append((line_number, line.partition(" # ")[0]))
    return code_lines


def _extract_json_lines(value: object, key: str) -> Iterator[tuple[int, str]]:
    """Yield the commands and object ids in a JSON value, ignoring prose that mentions git."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _extract_json_lines(child, name)
    elif isinstance(value, list):
        is_command = value[:1] == ["git"]
        for child in [" ".join(map(str, value))] if is_command else value:
            yield from _extract_json_lines(child, key)
    elif isinstance(value, str):
        if _OBJECT_ID.fullmatch(value):
            yield 0, f"{key}: {value}"
        elif _IS_COMMAND_KEY(key) or (value.startswith("git ") and "\n\n" not in value):
            yield from ((0, line) for _, line in _split_code_lines(value))


def _format_location(path: str, line_number: int) -> str:
    return f"{path}:{line_number}" if line_number else path
