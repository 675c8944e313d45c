"""Parse a shell script into the text that it writes and its distinctive commands."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from forgestore.base.encoding import to_text

_HEREDOC = re.compile(rb"""(?<!<)<<(-?)\s*+(?:['"]([^'"]{1,80})['"]|(\\?)([\w.-]++))""")
_REDIRECT_TARGET = re.compile(
    rb"""(?:(?<![0-9&>])>>?|\btee\s++(?:-a\s++)?)\s*+["']?([^\s"'<>|;&]+)"""
)
# An unclosed quote matches to the end of the text, which prevents rescanning.
_QUOTED_STRING = re.compile(
    rb"""'([^']*+)('?)|"((?:[^"\\]|\\.?)*+)("?)|\\.|(?<!\S)#[^\n]*""", re.DOTALL
)
_WRITING_COMMAND = re.compile(rb"\b(?:echo|printf|sed|perl|awk)\b|\s-[ce]\s")
_INLINE_PROGRAM = re.compile(rb"\b(?:python[0-9.]*+|node|ruby|(?:ba)?sh)\s++-[ce]\s")
_SED_SUBSTITUTION = re.compile(rb"s([/|#@,:~!])(?:\\.|(?!\1).)*+\1((?:\\.|(?!\1).)*+)\1", re.DOTALL)
_SED_INSERTION = re.compile(rb"(?:/(?:\\.|[^/\\])*+/|[0-9$]++|,)++\s*+[aic]\\?\s*", re.DOTALL)
_BOILERPLATE_COMMAND = re.compile(
    rb"\s*+(?:sudo\s++)?(?:$|#|(?:set|cd|pushd|popd|echo|printf|exit|export|source|\.|if|then|elif|else"
    rb"|fi|done|trap|cp|mv|rm|mkdir|chmod|chown|touch|cat|ls|patch|git|apt|apt-get|pip3?|uv|conda"
    rb"|npm|yarn|make)(?:\s|$)|\w+=\S*$|(?:sed|perl)\b.*\s-[a-z0-9]{0,3}i"
    rb"|.*(?:/solution\b|-m pip|dirname))"
)
_COPY_COMMAND = re.compile(rb"^\s*+(?:sudo\s+)?(?:cp|mv|install|cat)\s")
_FILE_WRITE_CALL = re.compile(rb"\.write(?:_text|lines|FileSync)?\(")
_SOURCE_FILE_NAME = re.compile(
    rb"""\w\.(?:py|[jt]sx?|go|rs|rb|java|[ch](?:pp)?|cc|php|sh)\\?["']"""
)
_STRING_LITERAL = re.compile(rb"""(?s)#[^\n]*|(r?)('''|\"""|["'`])((?:\\.?|(?!\2).)*+)\2?""")
_ESCAPES = {b"n": b"\n", b"t": b"\t"}
_MAX_COMMAND_LINES = 400


class ParsedScript(NamedTuple):
    """The heredocs, written lines, commands and copy targets of a shell script.

    `heredocs` has the target file (or "") and the body of each heredoc and inline program.
    `written_lines` maps a target file to the lines written to it. `copy_targets` maps the name of a
    copied file to its destination.
    """

    heredocs: list[tuple[str, bytes]]
    written_lines: dict[bytes, list[bytes]]
    commands: list[bytes]
    copy_targets: dict[str, str]


def parse_script(text: bytes) -> ParsedScript:
    script = ParsedScript([], defaultdict(list), [], {})
    lines = iter(text.splitlines())
    # If its delimiter never appears on a line of its own, `<<` is a shift operator.
    possible_delimiters = {line.strip() for line in text.splitlines()}
    for line in lines:
        if line.lstrip().startswith(b"#"):
            continue
        matches = _HEREDOC.findall(line)
        heredocs = [groups for groups in matches if (groups[1] or groups[3]) in possible_delimiters]
        if heredocs:
            target = _REDIRECT_TARGET.search(_HEREDOC.sub(b"", line))
            name = to_text(target[1]) if target and target[1] != b"/dev/null" else ""
            for tab_flag, quoted_word, escape_flag, bare_word in heredocs:
                body_lines = _read_until(lines, quoted_word or bare_word)
                indent = b"\t" if tab_flag else b""
                body = b"".join([body_line.lstrip(indent) + b"\n" for body_line in body_lines])
                is_literal = quoted_word or escape_flag
                script.heredocs.append((name, body if is_literal else _remove_shell_escapes(body)))
        else:
            _add_command(_read_full_command(line, lines), script)
    return script


def extract_written_strings(program: bytes) -> bytes | None:
    """Return the string literals of `program` if it writes to source files, or else None."""
    if not (_FILE_WRITE_CALL.search(program) and _SOURCE_FILE_NAME.search(program)):
        return None
    literals = _STRING_LITERAL.findall(program)
    return b"\n".join(text if is_raw else _unescape_literal(text) for is_raw, _, text in literals)


def _unescape_literal(text: bytes) -> bytes:
    return re.sub(rb"(?s)\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)


def _add_command(command: bytes, script: ParsedScript) -> None:
    words = re.sub(rb"""["']""", b"", command).split() or [b""]
    if _INLINE_PROGRAM.search(command):
        program = max(_extract_quoted_strings(command), key=len, default=b"")
        script.heredocs.append(("", program))
        if extract_written_strings(program) is not None:
            return
    elif _WRITING_COMMAND.search(command) and re.search(rb"[>|]|\b(?:sed|perl|awk)\b", command):
        script.written_lines[words[-1]] += _extract_written_lines(command)
    elif _COPY_COMMAND.match(command):
        paths = [to_text(word) for word in words[1:] if not re.match(rb"-|>$|[0-9]+$", word)]
        if len(paths) == 2:
            name = posixpath.basename(paths[0])
            is_file = re.search(r"\w\.\w+$", paths[1])
            script.copy_targets[name] = paths[1] if is_file else posixpath.join(paths[1], name)
    if not _BOILERPLATE_COMMAND.match(command):
        script.commands.extend(command.splitlines())


def _read_until(lines: Iterator[bytes], delimiter: bytes) -> Iterator[bytes]:
    for line in lines:
        if line.strip() == delimiter:
            return
        yield line


def _read_full_command(line: bytes, lines: Iterator[bytes]) -> bytes:
    """Return `line`, joined with its quoted or escaped continuation lines if it writes text."""
    command_lines = [line]
    open_quote = _find_open_quote(line)
    if _WRITING_COMMAND.search(line) and open_quote is not None:
        for next_line in islice(lines, _MAX_COMMAND_LINES):
            command_lines.append(next_line)
            if (open_quote := _find_open_quote(open_quote + next_line)) is None:
                break
    return b"\n".join(command_lines)


def _find_open_quote(line: bytes) -> bytes | None:
    """Return the quote that is open at the end of `line`, or None if the command ends there.

    The result is empty if the line ends with a backslash outside quotes.
    """
    for match in _QUOTED_STRING.finditer(line):
        if b"" in (match[2], match[4]):
            return match[0][:1]
    return b"" if line.endswith(b"\\") else None


def _extract_quoted_strings(command: bytes) -> Iterator[bytes]:
    for single_quoted, _, double_quoted, _ in _QUOTED_STRING.findall(command):
        yield single_quoted or _remove_shell_escapes(double_quoted).replace(b'\\"', b'"')


def _extract_written_lines(command: bytes) -> Iterator[bytes]:
    is_edit = re.search(rb"\b(sed|perl)\b", command)
    for text in _extract_quoted_strings(command):
        if is_edit:
            if insertion := _SED_INSERTION.match(text):
                text = text[insertion.end() :]
            elif replacements := [match[2] for match in _SED_SUBSTITUTION.finditer(text)]:
                text = re.sub(rb"(?<!\\)&", b"\n", b"\n".join(replacements))
            text = re.sub(rb"\\[0-9nt\n]", b"\n", text).replace(b"\\", b"")
        yield from re.split(rb"\n|\\n|\\t", text)


def _remove_shell_escapes(text: bytes) -> bytes:
    return re.sub(rb"\\([$`\\])", rb"\1", text)
