"""Locale-independent text and JSON encoding that preserves non-UTF-8 file names.

An invalid byte becomes a lone surrogate, as in `os.fsdecode`, and `\\udcXX` in JSON. msgspec
rejects surrogates, so the rare document that contains one uses the standard library's `json`.
"""

import json

import msgspec


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def replace_unprintable(text: str) -> str:
    """Replace line breaks, terminal controls and other unprintable characters with spaces."""
    return "".join(char if char.isprintable() else " " for char in text)


def to_json(value: object) -> bytes:
    """Encode `value` as one line of JSON, without a trailing newline."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


def from_json[T](data: bytes, value_type: type[T]) -> T:
    """Decode a JSON document and validate it against `value_type`, or raise ValueError."""
    try:
        if b"\\" in data and b"\\ud" in data:  # a one-byte search is ten times faster
            return msgspec.convert(json.loads(data), value_type)
        return msgspec.json.decode(data, type=value_type)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def from_json_lines[T](data: bytes, list_type: type[list[T]]) -> list[T]:
    """Decode JSON Lines and validate them against `list_type`, or raise ValueError."""
    return from_json(b"[%s]" % data.rstrip(b"\n").replace(b"\n", b","), list_type)
