"""Format values for messages, terminal output and HTML pages."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime

# Control characters, line separators, bidirectional controls and non-UTF-8 bytes.
_UNSAFE_CHARACTER = re.compile(r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(value: object) -> str:
    """Return `value` as one line, with control characters escaped, or `-` if it is None."""
    text = "-" if value is None else str(value)
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_text(text: str, max_length: int) -> str:
    return f"{text[:max_length]}…" if len(text) > max_length else text


def abbreviate_id(identifier: str | None) -> str:
    """Return the first 12 hex digits of a revision id or a digest."""
    return (identifier or "-").removeprefix("sha256:")[:12]


def format_count(item_count: int, noun: str, plural: str = "") -> str:
    return f"{item_count:,} {noun if item_count == 1 else plural or noun + 's'}"


def format_names(names: Sequence[object], max_count: int) -> str:
    """Join the first `max_count` of `names`, and append the number of omitted names."""
    shown_names = ", ".join(map(str, names[:max_count]))
    omitted_count = len(names) - max_count
    return f"{shown_names} and {omitted_count:,} more" if omitted_count > 0 else shown_names


def format_ratio(solved_count: int, attempt_count: int) -> str | None:
    return f"{solved_count:,}/{attempt_count:,}" if attempt_count else None


def format_counts(counts_by_name: Mapping[str, int]) -> str:
    return ", ".join(
        f"{item_count:,} {name}" for name, item_count in sorted(counts_by_name.items())
    )


def format_pairs(mapping: Mapping[str, object]) -> str | None:
    return ", ".join(f"{key}={value}" for key, value in mapping.items()) or None


def format_size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.{0 if unit == 'B' or size_bytes >= 99.95 else 1}f} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:,.1f} TB"


def format_time(time: datetime) -> str:
    """Format `time` to the minute, in its own time zone."""
    return f"{time:%Y-%m-%d %H:%M}"
