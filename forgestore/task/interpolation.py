"""Expand `${NAME}` variables in Dockerfiles, compose files, `.env` files and task.toml."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

TEMPLATE_PATTERN = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
"""Matches a variable reference in task.toml, which must be the entire value."""

_MAX_EXPANDED_LENGTH = 1 << 20
_TOKEN = re.compile(
    r"\$([A-Za-z_]\w*)|\$\{(\w+)(:?[-+?]|##?|%%?|//?|(?=\}))|\$\$|[^$}]+|.", re.ASCII
)
_ASSIGNMENT = re.compile(
    r"""^[ \t]*+(?:export[ \t]++)?([\w.-]++)[ \t]*+[=:][ \t]*+"""
    r"""(?:'((?:\\.|[^'\\])*+)'|"((?:\\.|[^"\\])*+)"|([^\n]*))""",
    re.MULTILINE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "$": "$$", '"': '"', "\\": "\\"}


class _OpenExpansion(NamedTuple):
    """An unclosed `${NAME`, with the `parts` of the word that follows its operator."""

    name: str
    operator: str
    value: str | None
    parts: list[str]
    is_needed: bool


def expand_variables(text: str, variables: Mapping[str, str]) -> str:
    """Expand `variables` in `text`. Raise `ValueError` if `text` is invalid.

    Compose and BuildKit expand their shared syntax identically.
    """
    stack = [_OpenExpansion("", "", None, [], True)]
    expanded_length = 0
    for token in _TOKEN.finditer(text):
        unbraced_name, name, operator = token.groups()
        if name:
            parent = stack[-1]
            value = variables.get(name)
            value = (value or None) if operator.startswith(":") else value
            is_unused = parent.operator == ("+" if parent.value is None else "-")
            is_needed = parent.is_needed and not is_unused
            stack.append(_OpenExpansion(name, operator.lstrip(":"), value, [], is_needed))
            continue
        if token[0] == "}" and len(stack) > 1:
            expanded_text = _evaluate_expansion(stack.pop())
        elif unbraced_name:
            expanded_text = variables.get(unbraced_name, "")
        else:
            expanded_text = token[0].replace("$$", "$")
        stack[-1].parts.append(expanded_text)
        expanded_length += len(expanded_text)
        _check_size_limit(expanded_length)
    if len(stack) > 1:
        raise ValueError(f"${{{stack[1].name} is not closed")
    return "".join(stack[0].parts)


def _evaluate_expansion(expansion: _OpenExpansion) -> str:
    name, operator, value, word_segments, is_needed = expansion
    word = "".join(word_segments)
    if value is None:
        if operator == "?" and is_needed:
            raise ValueError(f"the variable {name} is required, and the package gives it no value")
        return word if operator == "-" else ""
    if operator.startswith("/"):
        pattern, _, replacement = word.partition("/")
        _check_size_limit(value.count(pattern) * len(replacement))
        return value.replace(pattern, replacement, -1 if operator == "//" else 1)
    if operator.startswith(("#", "%")):
        return _strip_pattern(value, word, operator)
    return word if operator == "+" else value


def _strip_pattern(value: str, pattern: str, operator: str) -> str:
    """Remove the shortest matching prefix (`#`) or suffix (`%`), or the longest if doubled."""
    pattern = pattern.replace("[", "[[]")
    _check_size_limit(len(value) ** 2)
    for affix_length in sorted(range(len(value) + 1), reverse=len(operator) == 2):
        if operator[0] == "#":
            affix = value[:affix_length]
            remainder = value[affix_length:]
        else:
            remainder = value[: len(value) - affix_length]
            affix = value[len(value) - affix_length :]
        if fnmatchcase(affix, pattern):
            return remainder
    return value


def merge_dotenv(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Return `variables` merged with the `.env` file `text`. `variables` take precedence.

    Raise `ValueError` if a value cannot be expanded.
    """
    merged_variables = dict(variables)
    expanded_length = 0
    for match in _ASSIGNMENT.finditer(text):
        name, single_quoted, double_quoted, unquoted = match.groups()
        if name in variables:
            continue
        if single_quoted is not None:
            value = single_quoted.replace("\\'", "'")
        elif double_quoted is not None:
            value = expand_variables(_unescape_text(double_quoted), merged_variables)
        else:
            value = expand_variables(unquoted.partition(" #")[0].rstrip(), merged_variables)
        merged_variables[name] = value
        expanded_length += len(value)
        _check_size_limit(expanded_length)
    return merged_variables


def _unescape_text(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), text)


def resolve_template(text: str, variables: Mapping[str, str]) -> str | None:
    """Expand a task.toml value. Return None if it needs a variable that is not in `variables`."""
    match = TEMPLATE_PATTERN.fullmatch(text)
    return variables.get(match[1], match[2]) if match else text


def _check_size_limit(expanded_length: int) -> None:
    if expanded_length > _MAX_EXPANDED_LENGTH:
        raise ValueError(
            f"its variables expand beyond the limit of {_MAX_EXPANDED_LENGTH >> 20} MiB"
        )
