"""Detect syntax that TOML 1.1 added.

Harbor parses task.toml with `tomllib`, which reads only TOML 1.0 before Python 3.15, and it skips a
task that it cannot parse. tomli has no option to reject the newer syntax.
"""

import re
from typing import NoReturn

_CANDIDATE = re.compile(r"\{|\\[ex]|\d\d:\d\d")
_TOKEN = re.compile(
    r"""
    \#[^\n]*+ | '{3}.*?'{3,5} | '[^']*+'
    | (?P<string> "{3}(?:[^"\\]++|\\.|"(?!""))*+"{3,5} | "(?:[^"\\]++|\\.)*+" )
    | (?P<time> \d\d:\d\d(?P<seconds>:\d\d)?[\d.]*+(?:[+-]\d\d:\d\d)? )
    | (?P<trailing_comma> ,[ \t]*+\} )
    | (?P<punctuation> [\[\]{}\n] )
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\.", re.DOTALL)


def require_toml_1_0(text: str) -> None:
    """Raise ValueError if `text`, which must be valid TOML 1.1, is not valid TOML 1.0."""
    if not _CANDIDATE.search(text):
        return

    def reject(construct: str, offset: int) -> NoReturn:
        line_number = text.count("\n", 0, offset) + 1
        raise ValueError(
            f"has {construct} at line {line_number}; that is TOML 1.1, which Harbor cannot read "
            "before Python 3.15"
        )

    open_brackets = []
    for token in _TOKEN.finditer(text):
        if token["string"]:
            for escape in _ESCAPE.finditer(text, *token.span()):
                if escape[0] in (r"\e", r"\x"):
                    reject(f"the escape {escape[0]}", escape.start())
        elif token["time"] and not token["seconds"]:
            reject("a time without seconds", token.start())
        elif token["trailing_comma"]:
            reject("a trailing comma in an inline table", token.start())
        elif token["punctuation"] in ("[", "{"):
            open_brackets.append(token[0])
        elif token["punctuation"] in ("]", "}"):
            open_brackets.pop()
        elif token["punctuation"] and open_brackets[-1:] == ["{"]:
            reject("a line break in an inline table", token.start())
