"""The definition of a fuzz harness: a check for one input, and a generator of valid seeds."""

from collections.abc import Callable
from typing import NamedTuple

FIELD_SEPARATOR = b"\xfe\xed\xfe"
"""The delimiter between the fields of a multi-field fuzz input."""


class Harness(NamedTuple):
    """A fuzz target. `check_input` returns whether the input parsed, and raises only on a bug."""

    check_input: Callable
    generate_seeds: Callable


def split_fields(data, field_count):
    return (data.split(FIELD_SEPARATOR, field_count - 1) + [b""] * field_count)[:field_count]


def try_parse(parse, *arguments, expected_error=ValueError):
    """Return the parser's result, or None if it raises `expected_error`."""
    try:
        return parse(*arguments)
    except expected_error:
        return None
