"""Redact secrets, such as API keys in a task's variables, from logs before they are stored."""

import os
import re
from collections.abc import Mapping
from typing import IO

from forgestore.base.encoding import to_bytes

_MIN_SUBSTRING_LENGTH = 8
_TAIL_BYTES = 256 << 10
_URL_CREDENTIALS = re.compile(rb"://[^\s/]+@")


def redact_variables(text: bytes, variables: Mapping[str, str]) -> bytes:
    """Replace the value of each of `variables` in `text` with `${NAME}`.

    Short values, such as 1, match whole words only.
    """
    name_by_value = {to_bytes(value): to_bytes(name) for name, value in variables.items() if value}
    if not name_by_value:
        return text
    patterns = [
        re.escape(value)
        if len(value) >= _MIN_SUBSTRING_LENGTH
        else rb"(?<![^\W_])%s(?![^\W_])" % re.escape(value)
        for value in sorted(name_by_value, key=len, reverse=True)
    ]
    return re.sub(b"|".join(patterns), lambda match: b"${%s}" % name_by_value[match[0]], text)


def redact_url_credentials(text: bytes) -> bytes:
    """Replace the user name and password of each URL with `***`."""
    return _URL_CREDENTIALS.sub(b"://***@", text)


def read_redacted_tail(file: IO[bytes], variables: Mapping[str, str]) -> bytes:
    """Return the redacted end of `file`, omitting any partial value at the truncation point."""
    max_value_length = max((len(to_bytes(value)) for value in variables.values()), default=0)
    file_size = file.seek(0, os.SEEK_END)
    is_truncated = file.seek(max(file_size - _TAIL_BYTES - max_value_length, 0)) > 0
    text = redact_variables(file.read(), variables)
    return b"[...]" + text[max_value_length:] if is_truncated else text
