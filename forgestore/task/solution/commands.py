"""Separate the distinctive commands of a solution script from boilerplate."""

import re
from collections.abc import Container
from typing import NamedTuple

_COMMAND = re.compile(rb"""(?:'[^']*+'?|"(?:[^"\\]|\\.?)*+"?|[<>]&|\|(?!\|)|[^'";&|])++""")
_COMMAND_PREFIX = rb"(?:(?:if|elif|then|else|do|sudo|exec|!)\s++)*+"
_INTERPRETER = rb"(?:python[0-9.]*+|node|ruby|(?:ba)?sh)\s++"
_NO_OP_COMMAND = re.compile(
    _COMMAND_PREFIX + rb"(?:#|set\s++[-+]|exit\b|(?:echo|printf)\b[^>|]*+(?:$|>&2))"
)
# Commands that set up, check, or apply, copy or run another file.
_BOILERPLATE_COMMAND = re.compile(
    _COMMAND_PREFIX + rb"(?:\w++=\S*+$|.*\bdirname\b|cat\s[^<]*+$|(?:" + _INTERPRETER + rb")?\S++$"
    rb"|(?:cd|pushd|\[\[?|test|command|export|source|\.|trap|sleep|mkdir|chmod|touch|ls|cp|patch"
    rb"|apt|apt-get|conda|uv|make|npm|yarn|go|cargo|(?:python\S*+ -m )?(?:pip3?|pytest))\s"
    rb"|git\s(?:.*\s)?(?:apply|am|add|config|status|diff)\b)"
)
_IN_PLACE_EDIT = re.compile(rb"\b(?:sed|perl)\s++(?:-\w++\s++){0,4}?-\w{0,3}i")
_COMMAND_WITH_LITERALS = re.compile(
    rb"(?:echo|printf|sed|perl)\s|\w++=[^/$]++$|" + _INTERPRETER + rb"[^\s-]\S*+\s++[^<>|]"
)


class ScriptCommands(NamedTuple):
    """The commands of a script, by category.

    `effective` excludes no-ops such as comments and logging. Of those, `distinctive` excludes
    boilerplate, and `with_literals` are the commands that contain literal values.
    """

    effective: list[bytes]
    distinctive: list[bytes]
    with_literals: list[bytes]
    edits_in_place: bool


def classify_commands(script: bytes, heredoc_lines: Container[bytes]) -> ScriptCommands:
    """Split `script` into commands and classify them, skipping `heredoc_lines`."""
    lines = (line.strip() for line in script.replace(b"\\\n", b" ").splitlines())
    code_lines = (line for line in lines if line not in heredoc_lines and not line.startswith(b"#"))
    commands = (command.strip() for line in code_lines for command in _COMMAND.findall(line))
    effective = [command for command in commands if command and not _NO_OP_COMMAND.match(command)]
    distinctive = [command for command in effective if not _BOILERPLATE_COMMAND.match(command)]
    with_literals = [command for command in effective if _COMMAND_WITH_LITERALS.match(command)]
    edits_in_place = any(map(_IN_PLACE_EDIT.search, distinctive))
    return ScriptCommands(effective, distinctive, with_literals, edits_in_place)
