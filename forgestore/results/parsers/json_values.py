"""Decode the JSON that other tools write, and parse its rewards and counts."""

import json
import math
import os
import stat
from contextlib import suppress

import msgspec

from forgestore.base.encoding import to_json

_MAX_FILE_BYTES = 1 << 30
_MAX_STEP_COUNT = 1 << 31


def read_file(path: str) -> bytes:
    """Read a regular file of at most 1 GiB. Raise `OSError` or `ValueError` otherwise."""
    stat_result = os.stat(path)
    if not stat.S_ISREG(stat_result.st_mode):
        raise ValueError("it is not a regular file")
    if stat_result.st_size > _MAX_FILE_BYTES:
        raise ValueError("it is larger than 1 GiB, the limit for one file of results")
    with open(path, "rb") as file:
        return file.read()


def decode_json[T](data: bytes | str, target_type: type[T]) -> T:
    """Decode `data` as `target_type`. Raise `ValueError` if it is invalid.

    Python writes NaN and lone surrogates, and Windows tools write a BOM, all of which msgspec
    rejects. NaN and Infinity become null, and lone surrogates become `?`.
    """
    try:
        try:
            return msgspec.json.decode(data, type=target_type)
        except msgspec.ValidationError:
            raise
        except ValueError:
            text = json.dumps(json.loads(data, parse_constant=lambda _: None), ensure_ascii=False)
            return msgspec.json.decode(text.encode(errors="replace"), type=target_type)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def parse_number(value: object) -> float | None:
    """Convert a number, boolean or numeric string to a finite float, or return None."""
    if isinstance(value, int | float | str):
        with suppress(ValueError, OverflowError):
            number = float(value)
            return number if math.isfinite(number) else None
    return None


def format_reason(value: object) -> str | None:
    """Return a string unchanged, any other value as JSON, and None for an empty value."""
    return (value if isinstance(value, str) else to_json(value).decode()) if value else None


def parse_count(value: object) -> int | None:
    """Return the length of a list or the value of a number, or None if it is out of range."""
    parsed_count = len(value) if isinstance(value, list) else parse_number(value)
    if parsed_count is None or not 0 <= parsed_count < _MAX_STEP_COUNT:
        return None
    return int(parsed_count)


def parse_reward(value: object) -> float | None:
    """Parse a reward. In a mapping, use the key `reward` at any depth, or else the minimum."""
    while isinstance(value, dict) and "reward" in value:
        value = value["reward"]
    if not isinstance(value, dict):
        return parse_number(value)
    rewards = [reward for reward in map(parse_number, value.values()) if reward is not None]
    return min(rewards) if rewards and len(rewards) == len(value) else None
