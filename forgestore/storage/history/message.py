"""Format and parse commit and tag messages: a subject, a body and git trailers."""

import json
from collections.abc import Mapping

from forgestore.base.encoding import replace_unprintable
from forgestore.errors import check_format_version

FORMAT_VERSION = 1
_MAX_SUBJECT_LENGTH = 100


def format_message(subject: str, body: str, trailers: Mapping[str, object]) -> bytes:
    """Return an encoded message. Trailers whose value is None are omitted."""
    subject = replace_unprintable(subject[:_MAX_SUBJECT_LENGTH]).strip()
    fields = {**trailers, "Format": FORMAT_VERSION}
    lines = "".join(
        f"{key}: {quote_value(str(fields[key]))}\n" for key in fields if fields[key] is not None
    )
    return "\n\n".join(filter(None, [subject, body, lines])).encode()


def parse_message(message: bytes) -> tuple[str, dict[str, str]]:
    """Return the body and the trailers, or raise ValueError or KeyError."""
    _, *body, trailer_block = message.decode().rstrip("\n").split("\n\n")
    trailer_fields = (line.split(": ", 1) for line in trailer_block.split("\n"))
    trailers = {key: unquote_value(value) for key, value in trailer_fields}
    check_format_version("the history", int(trailers["Format"]), FORMAT_VERSION)
    return "\n\n".join(body), trailers


def quote_value(text: str) -> str:
    """Return `text`, JSON-quoted if it could otherwise be parsed as message syntax or a trailer."""
    is_safe_unquoted = text and text.isprintable() and text == text.strip() and text[0] not in '"-#'
    return text if is_safe_unquoted else json.dumps(text)


def unquote_value(text: str) -> str:
    return str(json.loads(text)) if text.startswith('"') else text
