"""Parse and write a repository's config file (git-config).

dulwich rejects some lines that git accepts, and writes `;` unquoted, which git reads as a comment.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from forgestore.base.encoding import to_bytes, to_text
from forgestore.fs.protocol import FileSystem, join_path, read_file

type GitSettings = dict[str, str]
"""The last value of each key, with keys formatted as in `git config --list`."""

type IncludeContext = Mapping[str, Sequence[str]]
"""The values that each type of `includeIf` condition, such as `gitdir`, is matched against."""

_MAX_INCLUDE_DEPTH = 10  # the same limit as git's
_MAX_CONFIG_FILES = 100
_INCLUDE_CONDITION = re.compile(r"includeif\.(hasconfig:[^:]+|[a-z]+)(/i)?:(.+)\.path")
_TOKEN = re.compile(
    r"""
    [ \t\r\n]+ | [#;].*
    | \[(?!\]) (?P<section>[A-Za-z0-9.-]*) (?:[ \t\r]+ "(?P<subsection>(?:[^"\\\n]|\\.)*+)")? \]
    | (?P<name>[A-Za-z][A-Za-z0-9-]*) [ \t]*
      (?:= (?P<value>(?:[^"\\\n#;] | \\[\n"\\ntb] | "(?:[^"\\\n]|\\[\n"\\ntb])*+")*+) (?:[#;].*)?)?
      \n
    """,
    re.VERBOSE,
)
_VALUE_TOKEN = re.compile(r'([ \t\r]*+)(?:"((?:[^"\\]|\\.)*+)"|(\\.|[^ \t\r"\\]+)|\Z)', re.DOTALL)
_ESCAPE_SEQUENCE = re.compile(r"\\(.)", re.DOTALL)
_UNESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_is_safe_unquoted = re.compile(r"[\w./:@+-]*").fullmatch


def read_config_entries(file_system: FileSystem, path: str) -> Iterator[tuple[str, str]]:
    """Yield the keys and values of one config file, in file order."""
    text = to_text(read_file(file_system, path, 16 << 20) or b"").removeprefix("\ufeff")
    text = text.replace("\r\n", "\n") + "\n\n"
    section = ""
    offset = 0
    while offset < len(text):
        if not (token := _TOKEN.match(text, offset)):
            line_number = text.count("\n", 0, offset) + 1
            raise ValueError(f"{path} is malformed in line {line_number}")
        if token["section"] is not None:
            section = token["section"].lower() + "."
            if token["subsection"] is not None:
                section += _ESCAPE_SEQUENCE.sub(r"\1", token["subsection"]) + "."
        elif token["name"]:
            value = "true" if token["value"] is None else _unquote_value(token["value"])
            yield section + token["name"].lower(), value
        offset = token.end()


def _unquote_value(raw_value: str) -> str:
    """Return `raw_value` with quotes and escapes decoded, and unquoted outer whitespace removed."""
    value = ""
    for token in _VALUE_TOKEN.finditer(raw_value):
        if (text := token[2] if token[3] is None else token[3]) is not None:
            value += token[1] if value else ""
            value += _ESCAPE_SEQUENCE.sub(lambda escape: _UNESCAPES.get(escape[1], escape[1]), text)
    return value


def load_git_config(
    file_system: FileSystem, path: str, include_context: IncludeContext
) -> GitSettings:
    """Read a config file and the files that it includes."""
    file_budget = iter(range(_MAX_CONFIG_FILES))

    def read_with_includes(path: str, depth: int) -> Iterator[tuple[str, str]]:
        if depth > _MAX_INCLUDE_DEPTH or next(file_budget, None) is None:
            raise ValueError(f"{path} is included too deeply")
        directory = posixpath.dirname(path)
        for key, value in read_config_entries(file_system, path):
            yield key, value
            if key == "include.path" or _is_include_condition_met(key, directory, include_context):
                yield from read_with_includes(join_path(directory, value), depth + 1)

    return dict(read_with_includes(path, 0))


def _is_include_condition_met(key: str, directory: str, include_context: IncludeContext) -> bool:
    if not (condition := _INCLUDE_CONDITION.fullmatch(key)):
        return False
    condition_type, ignore_case, pattern = condition.groups()
    if condition_type in ("gitdir", "worktree") and not pattern.startswith("/"):
        pattern = directory + pattern[1:] if pattern.startswith("./") else f"**/{pattern}"
    pattern = re.sub(r"/(\*\*)?$", "/*/**", pattern)
    fold_case = str.lower if ignore_case else str
    return any(
        _matches_glob(fold_case(pattern), fold_case(value).split("/"))
        for value in include_context.get(condition_type, ())
    )


def _matches_glob(pattern: str, components: list[str]) -> bool:
    """Match path `components` against `pattern`. Only `**` matches across a slash."""
    end_indexes = {0}
    for pattern_component in pattern.split("/"):
        if pattern_component != "**":
            end_indexes = {
                index + 1
                for index in end_indexes
                if index < len(components) and fnmatchcase(components[index], pattern_component)
            }
        elif end_indexes:
            end_indexes = set(range(min(end_indexes), len(components) + 1))
    return len(components) in end_indexes


def encode_git_config(settings: Mapping[str, str]) -> bytes:
    lines = []
    for section_key, keys in groupby(sorted(settings), lambda key: key.rpartition(".")[0]):
        section, dot, subsection = section_key.partition(".")
        lines.append(f"[{section} {_quote_value(subsection)}]\n" if dot else f"[{section}]\n")
        for key in keys:
            raw_value = settings[key]
            value = raw_value if _is_safe_unquoted(raw_value) else _quote_value(raw_value)
            lines.append(f"\t{key.rpartition('.')[2]} = {value}\n")
    return to_bytes("".join(lines))


def _quote_value(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def is_true(value: str) -> bool:
    return value.lower() not in ("false", "no", "off", "0", "")
