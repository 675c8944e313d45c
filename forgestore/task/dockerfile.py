"""Find and replace the image references in a Dockerfile."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby, takewhile
from operator import attrgetter
from typing import NamedTuple

from forgestore.base.encoding import to_bytes
from forgestore.task.interpolation import expand_variables

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(\S+)", re.IGNORECASE)
_DOCKER_FRONTEND = re.compile(r"(?:docker\.io/)?docker/dockerfile\b")
_FROM = re.compile(r"\s*FROM(?:\s+--\S+)*\s+(\S+)(?:\s+AS\s+(\S+))?\s*", re.IGNORECASE)
_INSTRUCTION_FLAGS = re.compile(r"""\s*(?:COPY|RUN)(?:\s+--\S+)+""", re.IGNORECASE)
_FROM_FLAG = re.compile(r"""(?:--|--mount=|,)from=["']?([^\s,"']+)""", re.IGNORECASE)
_ARG = re.compile(r"\s*ARG\s+(.*)", re.IGNORECASE)
_WORD = re.compile(r"""(?:<<\s++|\\.|"(?:\\.|[^"\\])*+"?|'[^']*+'?|\S)++""")
_HEREDOC_INSTRUCTION = re.compile(r"\s*(?:ONBUILD\s+)?(?:ADD|COPY|RUN)\s", re.IGNORECASE)
_HEREDOC = re.compile(r"\d*<<(-?)\s*+([^<]+)")
_MAX_NAME_LENGTH = 1000
# BuildKit's predefined arguments. They are fixed so that bases do not depend on the host.
_PLATFORM_ARGUMENTS = {
    prefix + key: value
    for prefix in ("BUILD", "TARGET")
    for key, value in {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64"}.items()
}


class _ImageReference(NamedTuple):
    """A reference to an image or a stage, at `span` in the instruction on `line_range`."""

    root_image: str
    is_stage: bool
    is_base: bool
    instruction: str
    span: tuple[int, int]
    line_range: range


def find_base_images(data: bytes, arguments: Mapping[str, str], target: str = "") -> list[str]:
    """Return the root image of each stage up to `target`. `arguments` override ARG defaults."""
    references = _find_references(_split_lines(data), arguments, target)
    return [reference.root_image for reference in references if reference.is_base]


def find_images(data: bytes, arguments: Mapping[str, str], target: str = "") -> list[str]:
    """Return the base images, and the images that instructions copy from or mount."""
    references = _find_references(_split_lines(data), arguments, target)
    return [reference.root_image for reference in references if not reference.is_stage]


def replace_images(
    data: bytes, arguments: Mapping[str, str], replacements: Mapping[str, str]
) -> bytes:
    """Return `data` with image names mapped through `replacements`, preserving line numbers."""
    lines = _split_lines(data)
    matches = [
        reference
        for reference in _find_references(lines, arguments, "")
        if not reference.is_stage and reference.root_image in replacements
    ]
    groups = groupby(matches, attrgetter("line_range", "instruction"))
    for (line_range, instruction), references in groups:
        text_segments = list[str]()
        offset = 0
        for reference in references:
            start, end = reference.span
            text_segments += instruction[offset:start], replacements[reference.root_image]
            offset = end
        text_segments.append(instruction[offset:])
        # The padding goes first, because a heredoc must directly follow its instruction.
        padding = [""] * (len(line_range) - 1)
        lines[line_range.start : line_range.stop] = [*padding, "".join(text_segments)]
    return to_bytes("\n".join(lines))


def remove_frontend_directive(data: bytes) -> bytes:
    """Remove a `syntax` directive for Docker's frontend, so the engine does not pull it."""
    lines = _split_lines(data)
    line_index, frontend = _parse_directives(lines).get("syntax", (0, ""))
    if _DOCKER_FRONTEND.match(frontend):
        del lines[line_index]  # a blank line would turn the directives after it into comments
    return to_bytes("\n".join(lines))


def _split_lines(data: bytes) -> list[str]:
    return data.decode("utf-8-sig", "surrogateescape").split("\n")


def _parse_directives(lines: list[str]) -> dict[str, tuple[int, str]]:
    """Return the line index and value of each parser directive at the start of the file."""
    matches = enumerate(takewhile(bool, map(_DIRECTIVE.match, lines)))
    return {match[1].lower(): (line_index, match[2]) for line_index, match in matches if match}


def _find_references(
    lines: list[str], arguments: Mapping[str, str], target: str
) -> Iterator[_ImageReference]:
    """Yield the image and stage references up to the end of the stage `target`."""
    variables = {name: arguments.get(name, value) for name, value in _PLATFORM_ARGUMENTS.items()}
    stages: dict[str, str] = {}
    has_seen_from = False
    instructions = list(_parse_instructions(lines))
    stage_names = {
        (match[2] or "").lower() for line, _ in instructions if (match := _FROM.fullmatch(line))
    }

    def expand_word(text: str) -> str:
        unquoted = re.sub("[\"']", "", text)[:_MAX_NAME_LENGTH]
        try:
            return expand_variables(unquoted, variables)[:_MAX_NAME_LENGTH]
        except ValueError:  # the builder will report the error
            return ""

    for line, line_range in instructions:
        if stage := _FROM.fullmatch(line):
            if target.lower() in stages:
                return
            base = expand_word(stage[1])
            has_seen_from = True
            root = stages.get(base.lower(), base)
            is_stage = base.lower() in stages
            yield _ImageReference(root, is_stage, True, line, stage.span(1), line_range)
            if stage[2]:
                stages[stage[2].lower()] = root
        elif flags := _INSTRUCTION_FLAGS.match(line):
            for source in _FROM_FLAG.finditer(flags[0]):
                is_stage = source[1].isdigit() or source[1].lower() in stage_names
                yield _ImageReference(source[1], is_stage, False, line, source.span(1), line_range)
        elif (arg_match := _ARG.match(line)) and not has_seen_from:  # FROM ignores later ARGs
            for word in _WORD.findall(arg_match[1]):
                name, is_set, default = word.partition("=")
                if name in arguments or is_set:
                    variables[name] = arguments[name] if name in arguments else expand_word(default)


def _parse_instructions(file_lines: list[str]) -> Iterator[tuple[str, range]]:
    """Yield each instruction as one line without comments or heredocs, and its line range."""
    escape = _parse_directives(file_lines).get("escape", (0, "\\"))[1]
    numbered_lines = enumerate(file_lines)
    text_segments = list[str]()
    first_index = 0
    last_index_by_line = {
        line.lstrip("\t").rstrip("\r"): line_index for line_index, line in enumerate(file_lines)
    }
    for line_index, line in numbered_lines:
        if line.lstrip()[:1] in ("", "#"):
            continue
        first_index = first_index if text_segments else line_index
        text = line.rstrip()
        is_continued = text.endswith(escape) and not text.endswith(2 * escape)
        text_segments.append(text[:-1] if is_continued else text)
        if not is_continued:
            instruction = "".join(text_segments)
            text_segments = []
            yield instruction, range(first_index, line_index + 1)
            for indent, delimiter in _find_heredocs(instruction):
                # Builders treat an unterminated heredoc as a shift, as in $((1 << 3)).
                if last_index_by_line.get(delimiter, 0) > line_index:
                    for _, body_line in numbered_lines:
                        if body_line.lstrip(indent).rstrip("\r") == delimiter:
                            break


def _find_heredocs(instruction: str) -> Iterator[tuple[str, str]]:
    """Yield the strippable indent characters and the delimiter of each heredoc."""
    if "<<" in instruction and _HEREDOC_INSTRUCTION.match(instruction):
        for match in filter(None, map(_HEREDOC.fullmatch, _WORD.findall(instruction))):
            yield "\t" * len(match[1]), re.sub(r"""["'\\]""", "", match[2])
